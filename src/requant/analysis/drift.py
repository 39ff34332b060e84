"""The error of a model with state against time, which shows whether it builds up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from requant.data import Samples
from requant.ir import Array
from requant.runtime.fidelity import Energy

_MOST_PERIODS = 100


@dataclass(frozen=True)
class Drift:
    """An output's SQNR in each period of so many steps, counted from the start of each stream."""

    output: str
    steps: int
    sqnr_db: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class PeriodErrors:
    """For each period, the number of steps seen and the sum of their mean squared errors."""

    counts: Array
    squares: Array

    def merge(self, other: "PeriodErrors") -> "PeriodErrors":
        return PeriodErrors(self.counts + other.counts, self.squares + other.squares)


@dataclass(frozen=True)
class Periods:
    stream_starts: Sequence[int]
    steps: int
    count: int

    @staticmethod
    def of(samples: Samples) -> "Periods":
        longest = int(np.diff([*samples.stream_starts, len(samples)]).max())
        steps = -(-longest // _MOST_PERIODS)
        return Periods(samples.stream_starts, steps, -(-longest // steps))

    def errors(self, expected: Array, actual: Array, first: int) -> PeriodErrors:
        """From an output's values on consecutive samples."""
        numbers, starts = first + np.arange(len(actual)), np.asarray(self.stream_starts)
        periods = (numbers - starts[np.searchsorted(starts, numbers, "right") - 1]) // self.steps
        gaps = np.nan_to_num(actual - expected.astype(np.float64)).reshape(len(actual), -1)
        squares = np.square(gaps).sum(axis=1) / max(gaps.shape[1], 1)
        return PeriodErrors(*(np.bincount(periods, each, self.count) for each in (None, squares)))

    def drift(self, output: str, errors: PeriodErrors, variance: float) -> Drift:
        """Against the whole's variance, so that a quiet period does not look like a bad one."""
        noises = (errors.squares / errors.counts).tolist()
        return Drift(output, self.steps, tuple(Energy(variance, each).sqnr_db for each in noises))
