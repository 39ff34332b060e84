import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.ir import DType, Quantization, TensorType
from requant.numerics.quantization import nudged_grid
from requant.passes import simplify
from requant.support.diagnostics import collect_remarks
from tests.helpers.quantizing import Net
from tests.helpers.rewriting import names, rewritten
from tests.helpers.tflite_files import noise

GRID = Quantization.per_tensor(0.05, 3)


def pair(b, x, dtype=DType.INT8, grid=GRID, between=()):
    x = b.add(ops.Quantize(), x, like=TensorType(dtype, (), grid))
    for op in between:
        x = b.add(op, x)
    return b.add(ops.Dequantize(), x)


@pytest.mark.parametrize(
    ("low", "high", "bits", "narrow", "expected"),
    [
        (-0.1, 63.65, 8, False, (0.25, -128, -128, 127)),
        (-0.125, 63.625, 8, False, (0.25, -127, -128, 127)),  # the zero point lies on a tie
        (-63.75, -0.0, 8, False, (0.25, 127, -128, 127)),
        (-127.0, 127.0, 8, True, (1.0, 0, -127, 127)),
        (0.5, 8.0, 4, False, (0.5, -8, -8, 7)),
    ],
)
def test_a_range_is_nudged_until_zero_is_a_code(low, high, bits, narrow, expected):
    grid, lowest, highest = nudged_grid(low, high, bits, narrow)
    assert (grid.scale, grid.zero_point, lowest, highest) == pytest.approx(expected)


def test_an_unsigned_pair_becomes_a_signed_range_even_across_movement():
    b = Net()
    x = pair(b, b.real("x", 2, 3), DType.UINT8, between=[ops.Transpose((1, 0))])
    first, second = simplify(b.finish([x])).nodes
    assert first.op == ops.FakeQuant(Quantization.per_tensor(0.05, -125), -128, 127)
    assert second.op == ops.Transpose((1, 0))


def test_integer_constants_beside_trained_ranges_are_trained_weights():
    b = Net()
    codes = b.rng.integers(-127, 127, (4, 3))
    weights = b.constant(codes, DType.INT8, Quantization.per_channel([0.1, 0.2, 0.3], axis=1))
    bias = b.constant([10, 20, 30], DType.INT32, Quantization.per_tensor(0.5))
    x = b.add(ops.BatchMatMul(), pair(b, b.real("x", 2, 4)), b.add(ops.Dequantize(), weights))
    dense = simplify(b.finish([b.add(ops.Add(), x, b.add(ops.Dequantize(), bias))])).nodes[-1]
    snap = dense.inputs[1].producer
    assert snap.op == ops.FakeQuant(Quantization.per_channel([0.1, 0.2, 0.3], axis=0), -127, 127)
    assert_array_equal(snap.op.codes(snap.input.array), codes.T)
    assert_array_equal(dense.inputs[2].array, [5, 10, 15])


def scaled_dense(snap, gammas):
    b = Net()
    weights = b.add(snap, b.constant(noise(4, 9)))
    x = b.add(ops.FullyConnected(), b.real("x", 2, 9), weights)
    return rewritten(b, b.add(ops.Mul(), x, b.constant(gammas)), simplify)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("axis", [None, 0])
def test_batch_norm_goes_into_the_scales_and_the_trained_codes_stay(bits, axis):
    reach = 0.9 if axis is None else np.array([0.9, 0.8, 1.1, 0.7])
    snap, gammas = (
        ops.FakeQuant(*nudged_grid(-reach, reach, bits, True, axis)),
        [2.5, -0.3, 0, 1e-4],
    )
    weights, dense = scaled_dense(snap, gammas).nodes
    assert (dense.op.name, weights.op.highest) == ("FullyConnected", snap.highest)
    assert min(weights.op.grid.scales) > 0
    expected = snap.codes(noise(4, 9)) * np.sign(gammas)[:, None]
    assert_array_equal(weights.op.codes(weights.input.array), expected)


def test_asymmetric_codes_are_reflected_within_their_range():
    snap = ops.FakeQuant(*nudged_grid(-0.3, 0.8, 8, False))
    assert names(scaled_dense(snap, [1.0, -1, 2, -2])) == ["FakeQuant", "FullyConnected"]


def test_a_negative_factor_stays_apart_where_a_code_has_no_opposite():
    snap = ops.FakeQuant(Quantization.per_tensor(0.001))
    assert names(scaled_dense(snap, [-1.0, -1, -2, -2]))[-1] == "Mul"


def test_nothing_is_folded_across_a_trained_range():
    b = Net()
    x = b.add(ops.FakeQuant(GRID), b.dense(b.real("x", 1, 3), 3))
    graph = rewritten(b, b.add(ops.RELU, b.add(ops.Mul(), x, b.normal(3))), simplify)
    assert names(graph) == ["FullyConnected", "FakeQuant", "Mul"]


def test_ranges_back_to_back_merge_if_equal_and_else_get_a_warning():
    b = Net()
    x = pair(b, pair(b, b.real("x", 3)))
    b.layer = "second"
    with collect_remarks() as remarks:
        graph = simplify(b.finish([pair(b, x, grid=Quantization.per_tensor(0.3))]))
    assert names(graph) == ["FakeQuant"] * 2
    (warning,) = remarks.warnings
    assert warning.startswith("second directly follows")
