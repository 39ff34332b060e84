"""The types that a tensor may take, and how each turns a range into a scale and a zero point."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from requant.numerics.dtypes import Array, DType
from requant.numerics.rounding import round_half_away
from requant.solver.interval import Interval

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
