"""How a real ratio becomes a multiplier and a shift, and the ways to round their product."""

import math
from enum import Enum

import numpy as np

from requant.numerics.dtypes import Array


class Rounding(Enum):
    """How `value * multiplier / 2**shift` comes back to an integer."""

    SINGLE = "single"
    """Once, ties up. TOSA's SINGLE_ROUND, and TFLite's rescale of 64-bit accumulators."""

    DOUBLE = "double"
    """First to 31 bits below the product, ties up, then the rest of the shift, ties away.

    gemmlowp's doubling high multiply and rounding divide; TOSA's DOUBLE_ROUND.
    """

    FLOAT64 = "float64"
    """A float64 product, then ties away. The multiplier is the ratio's 53-bit significand."""


def round_half_away(x: Array) -> Array:
    """C's round(). Adding a half before truncating would misround the float just under it."""
    whole = np.trunc(x)
    with np.errstate(invalid="ignore"):
        return np.asarray(whole + np.copysign(np.abs(x - whole) >= 0.5, x).astype(whole.dtype))


def to_multiplier(ratio: float) -> tuple[int, int]:
    """`ratio` as multiplier / 2**shift, the multiplier in [2**30, 2**31).

    TFLite's QuantizeMultiplier, whose own shift is 31 minus this one. Like it, this flushes a
    ratio under 2**-32 to zero.
    """
    fraction, exponent = math.frexp(ratio)
    multiplier = int(math.copysign(math.floor(abs(fraction) * 2**31 + 0.5), fraction))
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    return (multiplier, 31 - exponent) if exponent >= -31 else (0, 31)


def to_short_multiplier(ratio: float) -> tuple[int, int]:
    """`ratio` with the 16-bit multiplier that TFLite applies to 64-bit accumulators."""
    multiplier, shift = to_multiplier(ratio)
    return min((multiplier + 2**15) >> 16, 2**15 - 1), shift - 16


def to_significand(ratio: float) -> tuple[int, int]:
    """`ratio` exactly, as the multiplier and shift of `Rounding.FLOAT64`."""
    fraction, exponent = math.frexp(ratio)
    return int(math.ldexp(fraction, 53)), 53 - exponent


def rescale(x: Array, multiplier: Array, shift: Array, rounding: Rounding) -> Array:
    """`x * multiplier / 2**shift` in int64. Integer roundings need a shift in 1..62.

    Double rounding folds into one addition. The first step adds 2**30 and the second half of the
    whole divisor, less one unit of the first step (2**31) where a negative tie must go down.
    """
    if rounding is Rounding.FLOAT64:
        ratio = np.ldexp(multiplier.astype(np.float64), -shift.astype(np.int32))
        rounded = round_half_away(x.astype(np.float64) * ratio)
        return np.asarray(np.clip(rounded, -(2.0**62), 2.0**62)).astype(np.int64)
    shift = shift.astype(np.int64)
    product = x.astype(np.int64) * multiplier.astype(np.int64)
    nudge = np.int64(1) << (shift - 1)
    if rounding is Rounding.DOUBLE:
        nudge = nudge + np.where(shift > 31, np.where(product < 0, -(2**30), 2**30), 0)
    return np.asarray((product + nudge) >> shift)
