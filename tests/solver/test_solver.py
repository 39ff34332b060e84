"""The solver, one kind of constraint at a time."""

import math

import numpy as np
import pytest

from requant.ir import DType, Quantization
from requant.solver import (
    FLOAT,
    Allow,
    Anchor,
    Candidate,
    Cap,
    ChannelRatio,
    ConflictError,
    Couple,
    Fixed,
    Floor,
    Link,
    Range,
    Salience,
    ScaleProduct,
    Scheme,
    UnknownRangeError,
    solve,
)

INT8 = Candidate(DType.INT8, Scheme.ASYMMETRIC)
INT16 = Candidate(DType.INT16, Scheme.SYMMETRIC)
WEIGHTS = Candidate(DType.INT8, Scheme.SYMMETRIC, narrow=True, per_channel=True)
BIAS = Candidate(DType.INT32, Scheme.EXPLICIT, per_channel=True)
CANDIDATES = [INT8, INT16, FLOAT, WEIGHTS, BIAS]

A, B, C, D = map(Anchor, "abcd")
grid = Quantization.per_tensor


def seen(anchor, low, high, salience=Salience.STATISTICS):
    return Range(anchor, low, high, salience, why="seen")


def only(anchor, *candidates):
    return Allow(anchor, frozenset(candidates), why=f"a kernel wants it so at {anchor}")


def channels(anchor, *magnitudes):
    highs = np.array(magnitudes)
    return [only(anchor, WEIGHTS), Range(anchor, -highs, highs, axis=0, why="its values")]


def solved(*constraints):
    return solve(constraints, CANDIDATES)


@pytest.mark.parametrize(
    ("candidate", "low", "high", "expected"),
    [
        (INT8, -1, 1.55, grid(0.01, -28)),
        (INT8, 1, 2.55, grid(0.01, -128)),
        (INT8, -2.55, -1, grid(0.01, 127)),
        (INT16, -1, 3.2767, grid(1e-4)),
        (Candidate(DType.UINT8, Scheme.ASYMMETRIC), -1, 1.55, grid(0.01, 100)),
        (Candidate(DType.UINT8, Scheme.SYMMETRIC), -1, 1.27, grid(0.01, 128)),
        (Candidate(DType.INT8, Scheme.SYMMETRIC, power_of_two=True), -1, 1.27, grid(2**-6)),
        (Candidate(DType.INT8, Scheme.SYMMETRIC, power_of_two=True), -1, 0.5, grid(2**-7)),
    ],
)
def test_a_range_becomes_a_grid_that_holds_zero(candidate, low, high, expected):
    assert solve([seen(A, low, high)], [candidate])[A].quantization == expected


@pytest.mark.parametrize("high", [0, 1e-44])
def test_a_scale_is_never_zero_or_subnormal(high):
    assert solved(seen(A, 0, high))[A].quantization.scale ** 2 >= np.finfo(np.float32).tiny


def test_coupled_ranges_widen_each_other():
    solution = solved(seen(A, -1, 1), seen(B, 0, 1.55), Couple(A, B, why="concat"))
    assert solution[A] is solution[B]
    assert solution[A].quantization == grid(0.01, -28)


def test_each_salience_overrides_those_below():
    facts = [seen(A, 0, 255 / (1 + level), level) for level in Salience]
    for level in Salience:
        cluster = solved(*facts[: level + 1])[A]
        assert cluster.quantization == grid(1 / (1 + level), -128)
        assert cluster.deciders == (facts[level],)


def test_a_recipe_range_overrides_a_trained_scale():
    trained = Fixed(A, grid(0.5, 3), Salience.TRAINED, why="trained")
    assert solved(trained, seen(A, 0, 255, Salience.RECIPE))[A].quantization == grid(1, -128)


@pytest.mark.parametrize(("high", "expected"), [(100, 6), (3, 3)])
def test_a_cap_narrows_but_never_widens(high, expected):
    solution = solved(seen(A, -5, high), Cap(A, 0, 6, why="relu6"))
    assert solution[A].quantization == grid(expected / 255, -128)


def test_a_cluster_takes_the_first_candidate_that_no_member_disabled():
    solution = solved(seen(A, 0, 1), only(B, INT16, FLOAT), Couple(A, B, why="concat"))
    assert solution[A].candidate == INT16


def test_a_link_holds_where_it_can():
    solution = solved(seen(A, 0, 0.5), Fixed(B, grid(1 / 256, -128), why="f"), Link(B, A, why="r"))
    assert solution[A] is solution[B]
    assert not solution.conversions


def test_a_fixed_scale_does_not_clip_what_joins_it():
    scores, boxes, joined = A, B, C
    link = Link(joined, scores, why="concat")
    solution = solved(
        Fixed(scores, grid(1 / 256, -128), why="logistic"),
        seen(boxes, 0, 255),
        link,
        Link(joined, boxes, why="concat"),
    )
    assert solution[scores].quantization == grid(1 / 256, -128)
    assert solution[joined].quantization == grid(1, -128)
    assert list(solution.conversions) == [link]


def test_a_range_crosses_a_change_of_type():
    solution = solved(only(A, INT16), seen(A, 0, 255), only(B, INT8), Link(B, A, why="r"))
    assert solution[B].quantization == grid(1, -128)


def test_a_requantize_makes_no_steps_finer_than_could_matter():
    solution = solved(
        only(A, INT16),
        seen(A, 0, 32767),
        only(B, INT8),
        Link(B, A, why="r"),
        Cap(B, 0, 1e-9, why="a slice"),
    )
    assert solution[B].quantization.scale == 2**-16


def test_coupled_scales_of_equal_salience_conflict_by_name():
    with pytest.raises(ConflictError) as caught:
        solved(
            Fixed(A, grid(0.031), Salience.TRAINED, why="FakeQuant box"),
            Fixed(B, grid(0.004), Salience.TRAINED, why="FakeQuant score"),
            Couple(A, B, why="head/concat cannot rescale"),
        )
    for part in ("head/concat", "0.031", "FakeQuant box", "0.004", "FakeQuant score"):
        assert part in str(caught.value)


def test_no_viable_candidate_is_reported_at_the_layer():
    with pytest.raises(ConflictError, match=r"(?s)pool cannot rescale.*no type in common.*at b"):
        solved(only(A, INT8), only(B, INT16), Couple(A, B, why="pool cannot rescale"))


def test_mixed_element_types_are_reported_at_the_layer():
    half = Allow(B, frozenset([INT8]), DType.FLOAT16, why="read")
    with pytest.raises(ConflictError, match=r"(?s)pool cannot rescale.*element types.*float16"):
        solved(only(A, INT8), half, Couple(A, B, why="pool cannot rescale"))


def test_every_tensor_without_a_finite_range_is_listed():
    with pytest.raises(UnknownRangeError) as caught:
        solved(seen(A, 0, math.inf), Link(B, A, why="r"), only(C, INT8), seen(D, 0, 1))
    assert caught.value.tensors == ("a", "c")


def test_a_bias_takes_the_product_of_scales_after_floors_raised_them():
    fits = Floor(B, np.array([0, 0.25]), over=(A,), why="the bias must fit")
    solution = solved(
        only(C, BIAS),
        ScaleProduct(C, (A, B), why="bias"),
        fits,
        seen(A, 0, 127.5),
        *channels(B, 127, 1),
    )
    assert solution[B].quantization == Quantization.per_channel([1, 0.5], 0)
    assert solution[B].raised_by == (fits,)
    assert solution[C].quantization == Quantization.per_channel([0.5, 0.25], 0)


def test_a_spread_lifts_only_the_small_channels():
    solution = solved(*channels(A, 127, 63.5, 1e-6), ChannelRatio(A, 1 / 1024, why="floor"))
    assert solution[A].quantization.scales == (1, 0.5, 1 / 1024)


def test_a_scale_that_must_exceed_itself_is_a_conflict():
    with pytest.raises(ConflictError, match="exceed itself"):
        solved(seen(A, 0, 1), Floor(A, 1.01, (A,), why="gain"))


def test_a_floor_cannot_move_a_required_scale():
    with pytest.raises(ConflictError, match="fixed, but too small"):
        solved(Fixed(A, grid(0.01), why="kernel"), Floor(A, 1, why="gain"))


def test_a_zero_point_that_the_type_lacks_is_a_conflict():
    with pytest.raises(ConflictError, match="symmetric int16 cannot have this zero point"):
        solved(only(A, INT16), Fixed(A, grid(0.01, 5), Salience.RECIPE, why="recipe"))
