"""Inputs and scales chosen to tell near-identical formulas apart, on the real runtimes."""

from itertools import product

import numpy as np
import pytest

from requant import ops
from requant.ir import Builder, DType, Quantization, TensorType
from requant.numerics.tables import all_codes
from requant.numerics.windows import Window
from requant.targets.tflite.runtimes import LITERT_LIBRARY, MICRO_LIBRARY
from tests.helpers.cases import BY_NAME
from tests.helpers.cases_integer import Scheme, code_samples, integer_graph
from tests.helpers.judging import assert_agrees, coded, each_judge, one_op, plain

INT8, UINT8, INT16, INT32 = DType.INT8, DType.UINT8, DType.INT16, DType.INT32
POINT = Window((1, 1))
CHANNELS = 64


def sums_near_a_tie(op, dtype, weight_shape):
    """The bias alone makes each sum, so large that a float32 multiplier would move the tie."""
    x_type, weight_type, result = coded(dtype, 0.0137), coded(dtype, 0.0113), coded(dtype, 1031.7)
    step = x_type.quantization.scale * weight_type.quantization.scale
    sums = round(100.5 * result.quantization.scale / step) + 3 * np.arange(-32, 32)
    b = Builder()
    x = b.input("x", TensorType(dtype, (1, 1, 1, weight_shape[-1]), x_type.quantization))
    weights = b.constant(np.zeros(weight_shape), dtype, weight_type.quantization)
    bias = b.constant(sums, INT32, Quantization.per_tensor(step))
    graph = b.finish([b.add(op, x, weights, bias, like=result)])
    return graph, {"x": np.zeros((1, *x.shape), dtype.numpy)}


@pytest.mark.parametrize(
    ("dtype", "judge"), [(INT8, LITERT_LIBRARY), (UINT8, LITERT_LIBRARY), (INT8, MICRO_LIBRARY)]
)
@pytest.mark.parametrize(
    ("op", "weight_shape"),
    [
        (ops.FullyConnected(), (CHANNELS, 1)),
        (ops.Conv2D(POINT), (CHANNELS, 1, 1, 1)),
        (ops.DepthwiseConv2D(POINT), (1, 1, 1, CHANNELS)),
        (ops.TransposeConv2D(POINT, (1, 1)), (CHANNELS, 1, 1, 1)),
    ],
)
def test_weighted_multipliers_are_worked_out_in_float64(op, weight_shape, dtype, judge):
    assert_agrees(*sums_near_a_tie(op, dtype, weight_shape), judge)


@each_judge
def test_a_matrix_products_multiplier_is_worked_out_in_float64(judge):
    depth = 8000
    row, columns = np.full((1, depth), 127), np.full((depth, 256), 127)
    row[0, -1], columns[-1] = 1, all_codes(INT8)
    result = coded(INT8, 0.0137 * 0.0113 * (depth - 1) * 127**2 / 100.5)
    operands = (coded(INT8, 0.0137), row), (coded(INT8, 0.0113), columns)
    assert_agrees(*one_op(ops.BatchMatMul(), result, *operands), judge)


@each_judge
def test_hard_swish_where_precision_decides_its_multiplier(judge):
    for scale in np.linspace(0.03, 0.06, 8, dtype=np.float32):
        result = coded(INT8, np.float64(scale) / (20000.5 / 2**13), -120)
        assert_agrees(
            *one_op(ops.HardSwish(), result, (coded(INT8, scale), all_codes(INT8))), judge
        )


@each_judge
def test_elu_near_zero(judge):
    operand = coded(INT8, 1e-7), all_codes(INT8)
    assert_agrees(*one_op(ops.Elu(), coded(INT8, 8e-8), operand), judge)


@each_judge
@pytest.mark.parametrize("op", [ops.Tanh(), ops.Logistic()], ids=lambda op: op.name)
@pytest.mark.parametrize("scale", [2**-12, 2**-11, 1.0005 * 2**-12, 2**-20, 3.0, 7.0])
def test_int16_sigmoids_at_their_special_scales(op, scale, judge):
    assert_agrees(*one_op(op, coded(INT16, 2**-15), (coded(INT16, scale), all_codes(INT16))), judge)


@each_judge
@pytest.mark.parametrize(
    "op",
    [ops.Add(), ops.Sub(), ops.Mul(), ops.Div(), ops.SquaredDifference()],
    ids=lambda op: op.name,
)
def test_every_pair_of_int8_codes(op, judge):
    """For Div that takes in the small quotients, at which the kernels' shift overflows."""
    left = coded(INT8, 0.05, 3), all_codes(INT8)[:, None]
    right = coded(INT8, 0.03, -7), np.setdiff1d(all_codes(INT8), -7)
    assert_agrees(*one_op(op, coded(INT8, 0.1, -20), left, right), judge)


@pytest.mark.parametrize(
    ("source", "target", "judge"),
    [
        *product((INT8, INT16, INT32), (INT8, INT16), (LITERT_LIBRARY, MICRO_LIBRARY)),
        *product([UINT8], (INT8, UINT8, INT16), [LITERT_LIBRARY]),
        *product([INT8], [UINT8], (LITERT_LIBRARY, MICRO_LIBRARY)),
    ],
)
def test_requantizing(source, target, judge):
    codes = all_codes(INT16 if source is INT32 else source)
    for scale, new_scale in [(0.1, 0.2), (0.1, 0.1), (0.03, 0.0007), (0.001, 0.07), (1, 1e-8)]:
        operand = coded(source, scale, 3 * (source.bits == 8)), codes
        result = coded(target, new_scale, 9 * (target.bits == 8))
        assert_agrees(*one_op(ops.Quantize(), result, operand), judge)


@each_judge
@pytest.mark.parametrize("codes", [coded(INT8, 0.1, -7), coded(INT8, 2**-4), coded(INT16, 0.003)])
def test_the_float_boundary(codes, judge):
    halves = np.arange(-70_000, 70_000) * codes.quantization.scale / 2
    assert_agrees(*one_op(ops.Quantize(), codes, (plain(DType.FLOAT32), halves)), judge)
    assert_agrees(*one_op(ops.Dequantize(), None, (codes, all_codes(codes.dtype))), judge)


@each_judge
@pytest.mark.parametrize("scale", [0.003, 0.1, 0.9, 40.0])
@pytest.mark.parametrize(
    ("op", "result"),
    [
        (ops.Softmax(), coded(INT8, 1 / 256, -128)),
        (ops.Softmax(), coded(INT16, 2**-16, -32768)),
        (ops.LogSoftmax(), coded(INT8, 1 / 16, 127)),
        (ops.L2Normalize(), coded(INT8, 1 / 128)),
    ],
)
def test_long_flat_and_peaked_rows(op, result, scale, judge):
    rng = np.random.default_rng(0)
    widths = np.repeat([0, 1, 2, 5, 30, 127], 20)[:, None]
    rows = rng.integers(-widths, widths, (len(widths), 500), endpoint=True)
    rows[::3, 0] = 127
    rows[1::3, 3:] = 0
    assert_agrees(*one_op(op, result, (coded(INT8, scale), rows)), judge)


def test_the_uint8_concatenation_rescales():
    parts = [(coded(UINT8, *each), all_codes(UINT8)) for each in [(0.1, 7), (0.3, 100), (0.2, 3)]]
    assert_agrees(*one_op(ops.Concat(0), coded(UINT8, 0.2, 3), *parts), LITERT_LIBRARY)


@each_judge
def test_a_dense_layer_with_computed_weights(judge):
    rng = np.random.default_rng(0)
    x = coded(INT8, 0.1, 5), rng.integers(-128, 128, (3, 7))
    weights = coded(INT8, 0.01), rng.integers(-127, 128, (4, 7))
    assert_agrees(*one_op(ops.FullyConnected(), coded(INT8, 0.2, -3), x, weights), judge)


@each_judge
@pytest.mark.parametrize("name", ["conv", "dense", "matmul", "mul", "prelu", "sum", "relu"])
@pytest.mark.parametrize("dtype", [INT8, INT16], ids=str)
def test_results_that_overflow_32_bits_wrap_as_on_the_device(name, dtype, judge):
    case = BY_NAME[name]
    graph = integer_graph(case, Scheme(dtype))
    (node,) = graph.nodes
    product = node.input.scale * max(node.inputs[1].quantization.scales if node.inputs[1:] else [1])
    has_wide_sums = dtype is INT16 and isinstance(case.op, ops.Weighted | ops.BatchMatMul)
    b = Builder()
    b.inputs = dict(graph.inputs)
    result = coded(dtype, product / (1e4 if has_wide_sums else 3e6))
    graph = b.finish([b.add(case.op, *node.inputs, like=result, name="y")])
    assert_agrees(graph, code_samples(case, graph), judge)


@pytest.mark.parametrize(
    ("op", "result"),
    [(ops.Exp(), 0.01), (ops.Log(), 1e-4), (ops.Sqrt(), 1e-10), (ops.Rsqrt(), 1e-3)],
)
@pytest.mark.parametrize("operand", [coded(INT8, 0.3), coded(INT16, 0.003)], ids=str)
def test_tables_that_overflow(op, result, operand):
    codes = np.arange(operand.dtype.highest + 1)
    assert_agrees(*one_op(op, coded(operand.dtype, result), (operand, codes)), LITERT_LIBRARY)


WHOLE = np.array([[-(2**20), -7, -1, 0], [1, 6, 7, 2**14]])


@pytest.mark.parametrize(
    "op",
    [
        *(ops.Add(ops.RELU6), ops.Sub(), ops.Mul(ops.RELU), ops.Div(), ops.SquaredDifference()),
        *(ops.Minimum(), ops.Maximum(), *map(ops.Compare, ops.Relation)),
    ],
    ids=str,
)
def test_functions_of_two_plain_integers(op):
    operands = (plain(INT32), WHOLE // 64), (plain(INT32), [-3, 1, 2, 7])
    assert_agrees(*one_op(op, None, *operands), LITERT_LIBRARY)


@pytest.mark.parametrize(
    "op",
    [
        *(ops.Neg(), ops.Abs(), ops.RELU6, ops.Pad(((1, 0), (0, 1))), ops.ArgMin(1), ops.ArgMax(0)),
        *(ops.Sum((1,)), ops.Mean((1,)), ops.ReduceMin((0,)), ops.ReduceMax((0, 1))),
        *map(ops.Cast, (DType.BOOL, INT8, UINT8, INT16, DType.INT64)),
    ],
    ids=str,
)
def test_functions_of_one_plain_integer(op):
    assert_agrees(*one_op(op, None, (plain(INT32), WHOLE)), LITERT_LIBRARY)


@pytest.mark.parametrize(
    "op", [ops.Cast(INT32), ops.ArgMax(1), ops.Compare(ops.Relation.NOT_EQUAL)]
)
def test_functions_of_truth_values(op):
    operands = [(plain(DType.BOOL), WHOLE > 0), (plain(DType.BOOL), WHOLE % 2)]
    assert_agrees(*one_op(op, None, *operands[: 1 + isinstance(op, ops.Binary)]), LITERT_LIBRARY)
