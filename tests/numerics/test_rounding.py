"""The folded roundings, against their definitions in exact integers."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from requant.numerics.rounding import (
    Rounding,
    multiply_add,
    rescale,
    round_half_away,
    to_multiplier,
    to_short_multiplier,
    to_significand,
)

values = st.integers(-(2**31), 2**31 - 1) | st.integers(-64, 64)
factors = st.integers(2**30, 2**31 - 1) | st.sampled_from([2**30, 3 * 2**29])


def ties_up(x):
    return (x + Fraction(1, 2)) // 1


def ties_away(x):
    return ties_up(x) if x >= 0 else -ties_up(-x)


@given(values, factors, st.integers(31, 36) | st.integers(31, 62))
def test_double_rounding_is_two_roundings(x, factor, shift):
    first = ties_up(Fraction(x * factor, 2**31))
    expected = ties_away(Fraction(first, 2 ** (shift - 31)))
    assert rescale(*map(np.array, (x, factor, shift)), Rounding.DOUBLE) == expected


@given(values, factors, st.integers(31, 36) | st.integers(31, 62))
def test_neon_rounds_ties_up_twice(x, factor, shift):
    expected = ties_up(Fraction(ties_up(Fraction(x * factor, 2**31)), 2 ** (shift - 31)))
    assert rescale(*map(np.array, (x, factor, shift)), Rounding.DOUBLE_UP) == expected


def test_float32_rounds_the_sum_first_and_ties_to_even():
    halved = rescale(np.array([-3, -1, 1, 3, 5]), *to_significand(0.5), Rounding.FLOAT32)
    assert halved.tolist() == [-2, 0, 0, 2, 2]
    assert rescale(np.array(2**24 + 1), *to_significand(2**-25), Rounding.FLOAT32) == 0


def test_a_fused_product_is_not_rounded():
    x, one = np.float32(1 + 2**-12), np.float32(1)
    assert multiply_add(x, x, -one, fused=False) == 2**-11
    assert multiply_add(x, x, -one, fused=True) == 2**-11 + 2**-24


@given(values, factors, st.integers(1, 62))
def test_single_rounding_is_one(x, factor, shift):
    expected = ties_up(Fraction(x * factor, 2**shift))
    assert rescale(*map(np.array, (x, factor, shift)), Rounding.SINGLE) == expected


@pytest.mark.parametrize(
    ("ratio", "long", "short"),
    [
        (0.75, (3 * 2**29, 31), (3 * 2**13, 15)),
        (1 - 2**-40, (2**30, 30), (2**14, 14)),
        (1 - 2**-20, (2**31 - 2**11, 31), (2**15 - 1, 15)),
        (2**-32, (2**30, 62), (2**14, 46)),
        (2**-33, (0, 31), (0, 15)),
        (0, (0, 31), (0, 15)),
    ],
)
def test_multipliers_carry_saturate_and_flush(ratio, long, short):
    assert to_multiplier(ratio) == long
    assert to_short_multiplier(ratio) == short


def test_a_significand_is_exact_for_each_channel():
    ratios = np.array([0.1, 1 / 3, 7e-12, 0])
    factor, shift = to_significand(ratios)
    assert (factor / 2.0**shift == ratios).all()


def test_the_float_just_under_a_half_rounds_down():
    x = np.array([np.nextafter(np.float32(0.5), 0), 0.5, -0.5, -2.5], np.float32)
    assert round_half_away(x).tolist() == [0, 1, -1, -3]
