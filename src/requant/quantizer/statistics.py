"""What calibration learns of a tensor. Statistics of separate samples merge exactly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from requant.ir import Array
from requant.runtime.histogram import BINS
from requant.solver import Interval


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts by the top 16 bits of a float32, for the bins that are occupied.

    That is 128 bins to an octave, whatever the range, so no first pass has to find it.
    """

    bins: Array
    counts: Array

    @classmethod
    def of_counts(cls, all_counts: Array) -> Self:
        bins = np.flatnonzero(all_counts != 0)
        return cls(bins.astype(np.uint16), all_counts[bins].astype(np.int64))

    @property
    def centres(self) -> Array:
        """The value in the middle of each bin. The two bins at zero give zero."""
        bits = self.bins.astype(np.uint32) << 16
        return np.where(self.bins & 0x7FFF, (bits | 0x8000).view(np.float32), np.float32(0))

    def merge(self, other: Self) -> Self:
        all_counts = np.zeros(BINS, np.int64)
        all_counts[self.bins] = self.counts
        all_counts[other.bins] += other.counts
        return self.of_counts(all_counts)


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    low: float
    high: float
    histogram: Histogram | None = None
    origin: str = "seen in the samples"

    @property
    def range(self) -> Interval:
        return Interval(self.low, self.high)

    def merge(self, other: "TensorStatistics") -> "TensorStatistics":
        both = self.histogram and other.histogram and self.histogram.merge(other.histogram)
        return TensorStatistics(min(self.low, other.low), max(self.high, other.high), both)


Statistics = Mapping[str, TensorStatistics]
"""By tensor name."""
