"""A convolution's window as runs of data that lie side by side, and are read a word at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from requant.ir import Array
from requant.plan.factors import Factors
from requant.plan.kernels import I32, Axis
from requant.plan.views import View, merge


@dataclass(frozen=True)
class Im2col:
    first: View
    """The corner of the window, for each pixel of the result."""
    loops: tuple[Axis, ...]
    """From run to run, and last from word to word."""
    weights: Array
    """[sets, channels, runs, length]. Zeros fill the last word of a run."""

    @classmethod
    def of(cls, factors: Factors, first: View, window: Sequence[Axis], filters: Array) -> Self:
        """`filters` are [out, height, width, in], or a stack with a set for each of the batch."""
        *outer, run = merge([*window, Axis(filters.shape[-1], 1)]) or [Axis(1, 1)]
        if run.stride != 1:
            outer, run = [*outer, run], Axis(1, 1)
        words = Axis(math.ceil(run.length / factors.per_word), factors.per_word)
        sets, channels = math.prod(filters.shape[:-4]), filters.shape[-4]
        given = filters.reshape(sets, channels, -1, run.length)
        if lacking := -run.length % factors.per_word:
            given = np.pad(given, ((0, 0), (0, 0), (0, 0), (0, lacking)))
        return cls(first, (*outer, words), np.ascontiguousarray(given, factors.weights))

    @property
    def words(self) -> Array:
        """The weights, a word to an element."""
        return self.weights.view(I32)

    @property
    def taps(self) -> list[Axis]:
        """All that a window reads, which may end a little beyond its last run."""
        return [*self.loops, Axis(self.loops[-1].stride, 1)]

    def data(self, channels: int) -> View:
        """The corners, alike for each of so many channels of a result."""
        return self.first.with_axes((*self.first.axes[:3], Axis(channels, 0)))
