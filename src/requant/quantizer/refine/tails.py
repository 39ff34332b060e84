"""The range of least expected error, on samples that calibration has not seen.

A narrow range clips the tail, and a wide one rounds coarsely. The histograms show both errors, and
an exponential fitted to each tail stands for the larger values that other samples will bring.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from requant.ir import Array
from requant.solver import Candidate, Interval, Scheme

_SHARES = np.geomspace(1 / 16, 1, 64, endpoint=False)
"""The ends that are tried within the furthest value seen, as shares of it."""
_MOST_DECAYS = 10
"""How far along a tail's exponential the ends that are tried beyond that value go."""
_TAIL_VALUES = 16
_LOUDER = 1.2
_WIDE_HEADROOM = 2.0
"""With 16 bits, one of them buys more as room than as resolution."""


@dataclass(frozen=True)
class Tail:
    """A tensor's values as seen from one end: signed to grow outwards, the furthest first."""

    values: Array
    counts: Array
    weight: float
    """What a unit of squared error costs in one value on this side of zero."""

    @property
    def furthest(self) -> float:
        return float(self.values[0])

    @cached_property
    def decay(self) -> float:
        """The scale of the exponential. It is 0 where values pile up against a limit."""
        ranks = np.cumsum(self.counts)
        rank = min(_TAIL_VALUES, max(ranks[-1] // 3, 2), ranks[-1])
        return (self.furthest - float(self.values[np.searchsorted(ranks, rank)])) / math.log1p(rank)

    @property
    def rounded(self) -> float:
        """What a unit of rounding noise costs. Zero has a code of its own, and no such noise."""
        return self.weight * float(self.counts[self.values > 0].sum())

    def clipping(self, ends: Array, samples: int) -> Array:
        """The cost of saturating at each of `ends`."""
        cost = self._seen_beyond(ends)
        if decay := self.decay:
            # One sample in so many will be louder throughout than any seen.
            cost += _LOUDER**2 * self._seen_beyond(ends / _LOUDER) / samples
            short = np.maximum(self.furthest - ends, 0)
            chance = np.exp(-np.maximum(ends - self.furthest, 0) / decay)
            cost += chance * ((short + decay) ** 2 + decay**2)
        return self.weight * cost

    def _seen_beyond(self, ends: Array) -> Array:
        beyond = np.searchsorted(-self.values, -ends)
        count, total, squares = (
            np.cumsum(np.append(0, self.counts * self.values**power))[beyond] for power in range(3)
        )
        return np.asarray(squares - 2 * ends * total + ends**2 * count)


def range_with_headroom(below: Sequence[Tail], above: Sequence[Tail]) -> Interval:
    def end(tails: Sequence[Tail]) -> float:
        doubled = (_WIDE_HEADROOM * tail.furthest for tail in tails if tail.decay)
        return max([_reach(tails, _MOST_DECAYS), *doubled])

    return Interval(-end(below), end(above))


def least_error_range(
    below: Sequence[Tail],
    above: Sequence[Tail],
    storage: Candidate,
    samples: int,
    *,
    may_clip: bool = True,
    caution: float = 1.0,
) -> Interval:
    """`caution` weighs clipping against rounding. Unless it `may_clip`, all seen values fit."""
    lows, highs = _trial_ends(below, may_clip), _trial_ends(above, may_clip)
    if storage.scheme is not Scheme.ASYMMETRIC:
        lows = highs = np.union1d(lows, highs)
        if not may_clip:
            lows = highs = lows[lows >= _reach([*below, *above], 0)]
    scales, _ = storage.fit(*np.meshgrid(-lows, highs, indexing="ij"))
    cost = sum(tail.rounded for tail in (*below, *above)) * scales**2 / 12
    for tail in below:
        cost += caution * tail.clipping(lows, samples)[:, None]
    for tail in above:
        cost += caution * tail.clipping(highs, samples)
    low, high = np.unravel_index(cost.argmin(), cost.shape)
    return Interval(-float(lows[low]), float(highs[high]))


def _trial_ends(tails: Sequence[Tail], may_clip: bool) -> Array:
    seen = _reach(tails, 0)
    beyond = np.linspace(seen, max(_reach(tails, _MOST_DECAYS), _LOUDER * seen), 32)
    return np.asarray(np.union1d(seen * _SHARES, beyond) if may_clip else np.unique(beyond))


def _reach(tails: Sequence[Tail], decays: float) -> float:
    return max(0, *(tail.furthest + decays * tail.decay for tail in tails))
