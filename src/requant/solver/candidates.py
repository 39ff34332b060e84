"""Ranges, the types that a tensor may take, and how each turns a range into a scale."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from requant.numerics.dtypes import Array, DType
from requant.numerics.quantization import Quantization
from requant.numerics.rounding import round_half_away


class Interval(NamedTuple):
    """By default, the whole line."""

    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def of_codes(cls, quantization: Quantization, lowest: int, highest: int) -> "Interval":
        """The real values that a run of codes stands for, in any channel."""
        channels = list(zip(quantization.scales, quantization.zero_points, strict=True))
        low = min(scale * (lowest - zero_point) for scale, zero_point in channels)
        high = max(scale * (highest - zero_point) for scale, zero_point in channels)
        return cls(low, high)

    @classmethod
    def hull(cls, intervals: Iterable["Interval"]) -> "Interval":
        """The least interval that holds them all. With none, it is empty."""
        listed = list(intervals)
        low = min((each.low for each in listed), default=math.inf)
        return cls(low, max((each.high for each in listed), default=-math.inf))

    @property
    def is_empty(self) -> bool:
        return self.low > self.high

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def width(self) -> float:
        """Its length once it holds zero, as every quantized range must."""
        return max(self.high, 0) - min(self.low, 0)

    def clipped(self, cap: "Interval") -> "Interval":
        """Where its values go when they are clipped to `cap`."""
        if self.is_empty:
            return self
        return Interval(*(min(max(end, cap.low), cap.high) for end in self))

    def holds(self, other: "Interval", slack: float = 0) -> bool:
        return self.low - slack <= other.low and other.high <= self.high + slack

    def __str__(self) -> str:
        return f"{self.low:.6g} to {self.high:.6g}"


SMALLEST_SCALE = 2.0**-60
"""The product of two such scales, which a bias takes, is still a normal float32."""

_SCALE_OF_ZEROS = 2.0**-16
"""Any scale holds a tensor of zeros. A small one keeps the next layer's bias precise."""


class Scheme(Enum):
    ASYMMETRIC = "asymmetric"
    SYMMETRIC = "symmetric"
    """Solved from the range, with zero point 0."""
    EXPLICIT = "explicit"
    """It takes the scale that it is given, with zero point 0."""
    FLOAT = "float"


@dataclass(frozen=True)
class Candidate:
    """A storage type, and a scheme. `narrow` leaves the lowest code unused."""

    dtype: DType
    scheme: Scheme
    narrow: bool = False
    power_of_two: bool = False
    per_channel: bool = False

    @property
    def lowest(self) -> int:
        return self.dtype.lowest + self.narrow

    @property
    def highest(self) -> int:
        return self.dtype.highest

    @property
    def centre(self) -> int:
        """The zero point of a symmetric range: 0, or the middle code of an unsigned type."""
        return (self.dtype.lowest + self.highest + 1) // 2

    def admits(self, zero_point: int) -> bool:
        if self.scheme is Scheme.ASYMMETRIC:
            return self.lowest <= zero_point <= self.highest
        return zero_point == self.centre

    def fit(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Scales and zero points that span each range, and hold real zero exactly."""
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        if self.scheme is not Scheme.ASYMMETRIC:
            below, above = self.lowest - self.centre, self.highest - self.centre
            scales = self._sound(np.maximum(low / below, high / above))
            return scales, np.full(scales.shape, self.centre)
        scales = self._sound((high - low) / (self.highest - self.lowest))
        return scales, np.minimum(self.lowest + round_half_away(-low / scales), self.highest)

    def scale_for(self, values: Interval) -> float:
        """The scale that these values would get, were nothing else known."""
        scales, _ = self.fit(np.array([values.low]), np.array([values.high]))
        return float(scales[0])

    def round_up(self, scales: Array) -> Array:
        """The least scales of this type that are no smaller, to float32's precision."""
        scales = scales.astype(np.float32).astype(np.float64)
        return np.exp2(np.ceil(np.log2(scales))) if self.power_of_two else scales

    def _sound(self, scales: Array) -> Array:
        # A channel of zeros borrows the largest scale, so that its bias is as precise as the rest.
        filled = np.where(scales > 0, scales, scales.max() or _SCALE_OF_ZEROS)
        return self.round_up(np.maximum(filled, SMALLEST_SCALE))

    def __str__(self) -> str:
        symmetric = "symmetric " if self.scheme is Scheme.SYMMETRIC else ""
        return f"{symmetric}{self.dtype}"


FLOAT = Candidate(DType.FLOAT32, Scheme.FLOAT)
