"""Inputs that are quantized already, as pixels are, lose nothing on their own grid."""

import numpy as np

from requant.ir import Array
from requant.solver import Candidate, Interval, Scheme

_MOST_VALUES = 2**17
_TOLERANCE = 0.02
_TIE_BREAK = 1 + 2.0**-12
"""Where zero lies midway between two levels, every value is a tie, and float error would decide
each. A step this much longer sends neighbouring levels the same way, which layers notice less."""


def range_for_levels(values: Array, seen: Interval, storage: Candidate) -> Interval | None:
    """The range whose codes are as far apart as the levels of `values`, if they have levels."""
    steps = storage.highest - storage.lowest
    levels = np.unique(values.ravel()[:: values.size // _MOST_VALUES | 1]).astype(np.float64)
    if storage.scheme is not Scheme.ASYMMETRIC or not 2 <= len(levels) <= steps + 1:
        return None
    offsets = levels - levels[0]
    step = offsets[-1] / round(offsets[-1] / np.diff(levels).min())
    low, high = min(seen.low, 0), max(seen.high, 0)
    needed = (high - low) / step
    # A few levels are no evidence of a limit, and much of the range would go unused.
    if _off_whole(offsets / step).max() > _TOLERANCE or not steps / 2 < needed < steps + _TOLERANCE:
        return None
    if _off_whole(levels[0] / step) > 0.5 - _TOLERANCE:
        step *= _TIE_BREAK
    spare = steps * step - (high - low)
    low -= spare / 2 if low < 0 else 0
    return Interval(low, low + steps * step)


def _off_whole(numbers: Array) -> Array:
    return np.asarray(np.abs(numbers - np.rint(numbers)))
