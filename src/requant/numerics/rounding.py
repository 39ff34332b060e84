"""How a real ratio becomes a multiplier and a shift, and the ways to round their product."""

from enum import Enum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from requant.numerics.dtypes import Array


class Rounding(Enum):
    """How `value * multiplier / 2**shift` comes back to an integer."""

    SINGLE = "single"
    """Once, ties up. TOSA's SINGLE_ROUND, and TFLite's rescale of 64-bit accumulators."""

    DOUBLE = "double"
    """First to 31 bits below the product, ties up, then the rest of the shift, ties away.

    gemmlowp's doubling high multiply and rounding divide; TOSA's DOUBLE_ROUND.
    """

    DOUBLE_UP = "double, ties up"
    """The same two steps, with ties up in both. NEON's rounding multiply and rounding shift."""

    FLOAT32 = "float32"
    """A float32 product, then ties to even, as in XNNPACK. The ratio must be a float32."""

    FLOAT64 = "float64"
    """A float64 product, then ties away."""

    @property
    def is_float(self) -> bool:
        """Whether the multiplier is the ratio's 53-bit significand."""
        return self in (Rounding.FLOAT32, Rounding.FLOAT64)


def round_half_away(x: Array) -> Array:
    """C's round(). It adds just under a half, or the float just under a half would round up."""
    half = np.result_type(x, 0.5).type(0.5)
    with np.errstate(invalid="ignore"):
        nudged = np.asarray(x + np.copysign(np.nextafter(half, 0), x))
        np.trunc(nudged, out=nudged)
    return nudged


ROUNDING_BIAS = 1.5 * 2**23
"""Adding this to a float32 under 2**22 in size rounds it to an integer, ties to even."""


def multiply_add(a: npt.ArrayLike, b: npt.ArrayLike, c: npt.ArrayLike, *, fused: bool) -> Array:
    """a * b + c. Fused, the product of two float32s is not rounded, as float64 holds it.

    The sum is then rounded twice, which differs from a fused instruction once in 2**29 times.
    """
    a, b, c = map(np.asarray, (a, b, c))
    return np.asarray(a.astype(np.float64) * b + c if fused else a * b + c, a.dtype)


class Multiplier(NamedTuple):
    """A ratio as `factor / 2**shift`. Both are int64 arrays: scalars, or one entry per channel."""

    factor: Array
    shift: Array


def to_multiplier(ratio: npt.ArrayLike) -> Multiplier:
    """Finite ratios with factors in [2**30, 2**31).

    TFLite's QuantizeMultiplier, whose own shift is 31 minus this one. Like it, this flushes a
    ratio under 2**-32 to zero.
    """
    fraction, exponent = np.frexp(np.asarray(ratio, np.float64))
    factor = round_half_away(fraction * 2**31).astype(np.int64)
    carry = factor == 2**31
    factor, shift = factor >> carry, 31 - exponent.astype(np.int64) - carry
    return Multiplier(np.where(shift > 62, 0, factor), np.where(shift > 62, 31, shift))


def to_short_multiplier(ratio: npt.ArrayLike) -> Multiplier:
    """Ratios with the 16-bit factors that TFLite applies to 64-bit accumulators."""
    factor, shift = to_multiplier(ratio)
    return Multiplier(np.minimum((factor + 2**15) >> 16, 2**15 - 1), shift - 16)


def to_significand(ratio: npt.ArrayLike) -> Multiplier:
    """Ratios exactly, as the float roundings take them."""
    fraction, exponent = np.frexp(np.asarray(ratio, np.float64))
    return Multiplier(np.ldexp(fraction, 53).astype(np.int64), 53 - exponent.astype(np.int64))


def rescale(x: Array, multiplier: Array, shift: Array, rounding: Rounding) -> Array:
    """`x * multiplier / 2**shift` in int64. Integer roundings need a shift in 1..62.

    Double rounding folds into one addition. The first step adds 2**30 and the second half of the
    whole divisor, less one unit of the first step (2**31) where a negative tie must go down.
    """
    if rounding.is_float:
        ratio = np.ldexp(multiplier.astype(np.float64), -shift.astype(np.int32))
        if rounding is Rounding.FLOAT32:
            rounded = np.rint(x.astype(np.float32) * ratio.astype(np.float32))
        else:
            rounded = round_half_away(x.astype(np.float64) * ratio)
        return np.asarray(np.clip(rounded, -(2.0**62), 2.0**62)).astype(np.int64)
    shift = shift.astype(np.int64)
    product = x.astype(np.int64) * multiplier.astype(np.int64)
    nudge = np.int64(1) << (shift - 1)
    if rounding is Rounding.DOUBLE:
        nudge = nudge + np.where(shift > 31, np.where(product < 0, -(2**30), 2**30), 0)
    elif rounding is Rounding.DOUBLE_UP:
        nudge = nudge + np.where(shift > 31, 2**30, 0)
    return np.asarray((product + nudge) >> shift)
