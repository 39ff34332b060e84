"""Closed intervals of real values."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from requant.numerics.quantization import Quantization


class Interval(NamedTuple):
    """By default, the whole line."""

    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def of_codes(cls, grid: Quantization, lowest: int, highest: int) -> "Interval":
        """The real values that a run of codes stands for, in any channel."""
        channels = list(zip(grid.scales, grid.zero_points, strict=True))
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
