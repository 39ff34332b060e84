"""The fixed-point functions of gemmlowp and TFLite, step for step.

Numbers are int32. "Qn" has n integer bits and 31 - n fraction bits, so `times_fraction` takes Qm
and Qn to Q(m + n). Q0 cannot hold 1, and uses its highest value instead. The
exponential, logistic and tanh also take int16, with 15 - n fraction bits.
"""

import math

from requant.ir import DType
from requant.lowering.term import Term

HIGHEST = 2**31 - 1


def fixed(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 31 - integer_bits))


def _fixed_like(x: Term, real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, x.dtype.bits - 1 - integer_bits))


def shift_ties_away(x: Term, amount: Term | int) -> Term:
    """x / 2**amount, for amounts in 0..31. One less makes a negative tie go down."""
    if isinstance(amount, Term):
        return (x - ((x >> 31) & amount.minimum(1))).shift_ties_up(amount)
    return (x + (x >> (x.dtype.bits - 1))).shift_ties_up(amount) if amount else x


def saturating_shift(x: Term, amount: int) -> Term:
    """x * 2**amount."""
    limit = 2 ** (x.dtype.bits - 1 - amount)
    return (x.maximum(-limit) << amount).unless(x >= limit, x.dtype.highest)


def exp_of_negative(x: Term, integer_bits: int) -> Term:
    """exp(x) in Q0, for x <= 0. Below -32 it is 0.

    A series covers the last quarter before 0, and each higher bit of x contributes its own factor.
    """
    quarter = _fixed_like(x, 1 / 4, integer_bits)
    near = (x & (quarter - 1)) - quarter
    rest = near - x
    result = _exp_near_zero(near << integer_bits)
    for exponent in range(-2, min(integer_bits, 5)):
        bit = _fixed_like(x, 2.0**exponent, integer_bits)
        factor = _fixed_like(x, math.exp(-(2.0**exponent)))
        result = result.times_fraction(factor).where((rest & bit) > 0, result)
    if integer_bits > 5:
        result = result.where(x >= _fixed_like(x, -32, integer_bits), 0)
    return result.unless(x.equals(0), x.dtype.highest)


def _exp_near_zero(x: Term) -> Term:
    """exp(x) for x in [-1/4, 0), both in Q0: Taylor's series to the fourth power around -1/8."""
    x = x + _fixed_like(x, 1 / 8)
    square = x.times_fraction(x)
    cube, fourth = square.times_fraction(x), square.times_fraction(square)
    thirds = (shift_ties_away(fourth, 2) + cube).times_fraction(_fixed_like(x, 1 / 3))
    series = x + shift_ties_away(thirds + square, 1)
    centre = _fixed_like(x, math.exp(-1 / 8))
    rest = series.times_fraction(centre)
    return (rest.minimum(x.dtype.highest - centre) if x.dtype is DType.INT16 else rest) + centre


def _two_over_one_plus(x: Term) -> Term:
    """2 / (1 + x) in Q2, for x in [0, 1] in Q0: three of Newton's steps from the best line."""
    half = (x >> 1) + _fixed_like(x, 1 / 2)
    guess = half.times_fraction(_fixed_like(x, -32 / 17, 2)) + _fixed_like(x, 48 / 17, 2)
    for _ in range(3):
        error = _fixed_like(x, 1, 2) - half.times_fraction(guess)
        guess = guess + (guess.times_fraction(error) << 2)
    return guess


def _one_over_one_plus(x: Term) -> Term:
    return saturating_shift(_two_over_one_plus(x), 1)


def reciprocal(x: Term) -> tuple[Term, Term]:
    """For x > 0: the Q0 reciprocal of x scaled into [1, 2), and the leading zeros of x."""
    zeros = x.leading_zeros()
    return _one_over_one_plus((x << zeros) & HIGHEST), zeros


def logistic(x: Term, integer_bits: int = 4) -> Term:
    """To Q0."""
    positive = _one_over_one_plus(exp_of_negative(-abs(x), integer_bits))
    return positive.where(x > 0, x.dtype.highest - positive).unless(
        x.equals(0), _fixed_like(x, 1 / 2)
    )


def tanh(x: Term, integer_bits: int = 4) -> Term:
    """To Q0. Read with one more integer bit, the same bits are twice the value."""
    power = exp_of_negative(-abs(x), integer_bits + 1)
    positive = saturating_shift(_two_over_one_plus(power) - _fixed_like(x, 1, 2), 2)
    return positive.where(x > 0, -positive).unless(x.equals(0), 0)


def inverse_sqrt(x: Term) -> tuple[Term, Term]:
    """1 / sqrt(x) for an integer x, as a Q0 factor and a further shift to the right.

    x is scaled by a power of four into [2**27, 2**29), for five of Newton's steps in Q3.
    """
    pairs = ((x.maximum(2).leading_zeros() - 1) >> 1) - 1
    scaled = (x.maximum(2) << (pairs.maximum(0) << 1)) >> ((-pairs).maximum(0) << 1)
    half = (scaled >> 1).shift_ties_up(1)
    guess = x.like(fixed(1, 3))
    for _ in range(5):
        cube = saturating_shift(guess.times_fraction(guess).times_fraction(guess), 6)
        step = guess.times_fraction(fixed(3 / 2, 3)) - half.times_fraction(cube)
        guess = saturating_shift(step, 3)
    shift = 11 - pairs
    factor = guess.times_fraction(fixed(math.sqrt(1 / 2))) << (-shift).maximum(0)
    return factor.where(x > 1, HIGHEST), shift.maximum(0)


def log(x: Term) -> Term:
    """The natural logarithm, from Q12 to Q5, for x >= 1.

    x is r * 2**power, with the power an odd number of quarters and r within a quarter power of
    2**(-1/4). Two candidates for r are half a power apart, and the smaller one is in range.
    """
    root_half = fixed(math.sqrt(1 / 2))
    room = x.leading_zeros() - 1
    other_room = x.times_fraction(root_half).leading_zeros() - 1
    candidate = saturating_shift((x << room).times_fraction(root_half), 1)
    r = candidate.where(other_room > room, candidate.minimum(x << room))
    quarter = fixed(1 / 4, 6)
    power = (((11 - room) << 25) + quarter).maximum(((12 - other_room) << 25) - quarter)
    return saturating_shift(power.times_fraction(fixed(math.log(2))) + _log_near_one(r), 1)


def _log_near_one(r: Term) -> Term:
    """log(r * 2**(1/4)), from Q0 to Q6, as a ratio of cubics."""
    root = 2 ** (1 / 4)
    centre = fixed(1 / root)
    middle = (r >> 1) + (centre + 1) // 2
    q = (r - centre) << 1
    square = q.times_fraction(q)
    cubic = q.times_fraction(square).times_fraction(fixed(11 / 240 * root))
    numerator = q.times_fraction(r) + cubic
    inner = q + square.times_fraction(fixed(root / 20)) + fixed(2 / root - root)
    excess = middle.times_fraction(inner) + q.times_fraction(fixed(root / 4))
    return shift_ties_away(numerator, 6).times_fraction(_one_over_one_plus(excess))
