"""gemmlowp's logistic and tanh in 16-bit fixed point, as LiteRT's fused LSTM computes them.

Each is a table for all int16 codes, with results in Q0. "Qn" has n integer bits and 15 - n
fraction bits. Q0 cannot hold 1, and uses its highest value instead.
"""

import math

import numpy as np

from requant.numerics.dtypes import Array, DType
from requant.numerics.tables import all_codes

_ONE = 2**15 - 1


def logistic_table() -> Array:
    """From Q3."""
    x = all_codes(DType.INT16).astype(np.int64)
    upper = _saturated(_two_over_one_plus(_exp_of_negative(-abs(x), 3)) << 1)
    return np.select([x > 0, x < 0], [upper, _ONE - upper], _fixed(1 / 2)).astype(np.int16)


def tanh_table(integer_bits: int) -> Array:
    """With one integer bit more, the same code is twice the value."""
    x = all_codes(DType.INT16).astype(np.int64)
    power = _exp_of_negative(-abs(x), integer_bits + 1)
    upper = _saturated((_two_over_one_plus(power) - _fixed(1, 2)) << 2)
    return np.asarray(np.sign(x) * upper, np.int16)


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 15 - integer_bits))


def _saturated(x: Array) -> Array:
    return np.asarray(np.clip(x, -_ONE - 1, _ONE))


def _times(a: Array, b: Array | int) -> Array:
    """Qm times Qn is Q(m + n). Ties go up."""
    return _saturated((a * b + 2**14) >> 15)


def _halved(x: Array, times: int) -> Array:
    """Ties go away from zero."""
    return np.asarray((x - (x < 0) + 2 ** (times - 1)) >> times)


def _exp_of_negative(x: Array, integer_bits: int) -> Array:
    """A series covers the last quarter before 0, and each higher bit has its own factor."""
    quarter = _fixed(1 / 4, integer_bits)
    near = (x & (quarter - 1)) - quarter
    result, rest = _exp_near_zero(near << integer_bits), near - x
    for exponent in range(-2, min(integer_bits, 5)):
        factor = _fixed(math.exp(-(2.0**exponent)))
        result = np.where(
            rest & _fixed(2.0**exponent, integer_bits), _times(result, factor), result
        )
    return np.select([x == 0, x < _fixed(-32, integer_bits)], [_ONE, 0], result)


def _exp_near_zero(x: Array) -> Array:
    """Taylor's series to the fourth power, around -1/8."""
    x = x + _fixed(1 / 8)
    square = _times(x, x)
    thirds = _times(_halved(_times(square, square), 2) + _times(square, x), _fixed(1 / 3))
    centre = _fixed(math.exp(-1 / 8))
    return _saturated(centre + _times(x + _halved(thirds + square, 1), centre))


def _two_over_one_plus(x: Array) -> Array:
    """From Q0 to Q2, by three of Newton's steps from the best line."""
    half = _halved(x + _ONE, 1)
    guess = _fixed(48 / 17, 2) + _times(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        guess = guess + _saturated(_times(guess, _fixed(1, 2) - _times(half, guess)) << 2)
    return guess
