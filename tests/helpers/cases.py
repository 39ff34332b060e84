"""The shared case list: small examples of every operator, one node each.

`float_graph(case)` and `float_samples(case)` give one in float. `cases_integer` quantizes it.
"""

from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Builder, DType, Op, Quantization, TensorType
from requant.numerics.windows import Window

INT8, UINT8, INT16 = DType.INT8, DType.UINT8, DType.INT16
EVERY_TYPE = (INT8, UINT8, INT16)
SIGNED = (INT8, INT16)
EIGHT_BITS = (INT8, UINT8)


@dataclass(frozen=True)
class Operand:
    """Values drawn evenly from `low` to `high`. One that is not float32 is never quantized."""

    shape: tuple[int, ...]
    low: float = -4.0
    high: float = 4.0
    constant: bool = False
    dtype: DType = DType.FLOAT32

    def draw(self, rng, *leading):
        shape = (*leading, *self.shape)
        if self.dtype.is_float:
            return rng.uniform(self.low, self.high, shape).astype(np.float32)
        return rng.integers(self.low, self.high, shape, endpoint=True).astype(self.dtype.numpy)


@dataclass(frozen=True)
class Case:
    """`types` are the activation types in which some runtime gives it an integer meaning."""

    name: str
    op: Op
    operands: tuple[Operand, ...]
    types: tuple[DType, ...]

    def __str__(self):
        return self.name


def case(name, op, *operands, types=EVERY_TYPE):
    return Case(name, op, operands, types)


def data(*shape, low=-4.0, high=4.0):
    return Operand(shape, low, high)


def constant(*shape, low=-1.0, high=1.0):
    return Operand(shape, low, high, constant=True)


def indices(*shape, below, constant=False):
    return Operand(shape, 0, below - 1, constant, DType.INT32)


def truths(*shape):
    return Operand(shape, 0, 1, dtype=DType.BOOL)


def _same(kernel, stride=(1, 1), dilation=(1, 1), size=(7, 6)):
    return Window(kernel, stride, dilation).same(size)


PICTURE = data(1, 7, 6, 5)
BLOCKS = data(1, 4, 6, 8)
ROWS = data(3, 11)
POSITIVE = data(3, 11, low=0.25)
CHANNELS = data(5, low=-1.0, high=2.0)

# fmt: off
WEIGHTED = [
    case("conv", ops.Conv2D(_same((3, 3))), PICTURE, constant(7, 3, 3, 5), constant(7)),
    case("conv_strided_relu6", ops.Conv2D(_same((3, 2), (2, 2)), activation=ops.RELU6),
         PICTURE, constant(4, 3, 2, 5), constant(4)),
    case("conv_pointwise_relu", ops.Conv2D(Window((1, 1)), activation=ops.RELU),
         PICTURE, constant(17, 1, 1, 5), constant(17)),
    case("conv_dilated", ops.Conv2D(Window((2, 3), dilation=(3, 2))),
         PICTURE, constant(3, 2, 3, 5), constant(3)),
    case("conv_grouped", ops.Conv2D(Window((2, 2))), BLOCKS, constant(6, 2, 2, 4), constant(6)),
    case("conv_without_bias", ops.Conv2D(Window((2, 2))), PICTURE, constant(3, 2, 2, 5)),
    case("depthwise", ops.DepthwiseConv2D(_same((3, 3)), activation=ops.RELU_N1_TO_1),
         PICTURE, constant(1, 3, 3, 5), constant(5)),
    case("depthwise_multiplied", ops.DepthwiseConv2D(_same((3, 3), (2, 2))),
         PICTURE, constant(1, 3, 3, 10), constant(10)),
    case("depthwise_dilated", ops.DepthwiseConv2D(_same((3, 3), dilation=(2, 2))),
         PICTURE, constant(1, 3, 3, 5), constant(5)),
    case("transposed", ops.TransposeConv2D(_same((3, 3), (2, 2), size=(14, 12)), (14, 12)),
         PICTURE, constant(3, 3, 3, 5), constant(3)),
    case("transposed_relu",
         ops.TransposeConv2D(Window((2, 2), (2, 2)), (14, 12), activation=ops.RELU),
         PICTURE, constant(4, 2, 2, 5), constant(4)),
    case("dense", ops.FullyConnected(), ROWS, constant(9, 11), constant(9)),
    case("dense_flattening", ops.FullyConnected(activation=ops.RELU),
         PICTURE, constant(4, 30), constant(4)),
    case("dense_keeping_axes", ops.FullyConnected(keep_dims=True), PICTURE, constant(6, 5)),
]

MATRIX_PRODUCTS = [
    case("matmul", ops.BatchMatMul(), data(2, 3, 7), data(2, 7, 5), types=SIGNED),
    case("matmul_transposed", ops.BatchMatMul(True, True), data(2, 1, 7, 3), data(3, 5, 7),
         types=SIGNED),
    case("matmul_by_constant", ops.BatchMatMul(), data(2, 3, 7), constant(7, 5), types=SIGNED),
]

BINARY = [
    case("add", ops.Add(), PICTURE, PICTURE),
    case("add_broadcast_relu", ops.Add(ops.RELU), PICTURE, CHANNELS),
    case("add_constant", ops.Add(), PICTURE, constant(5)),
    case("sub", ops.Sub(), PICTURE, PICTURE),
    case("sub_broadcast", ops.Sub(ops.RELU6), data(1, 7, 1, 5), data(6, 1)),
    case("mul", ops.Mul(), PICTURE, PICTURE),
    case("mul_broadcast_relu", ops.Mul(ops.RELU), PICTURE, data(1, 1, 1, 5)),
    case("mul_by_scalar", ops.Mul(), ROWS, constant(low=0.5)),
    case("div", ops.Div(), ROWS, POSITIVE),
    case("div_by_negative", ops.Div(), PICTURE, data(5, low=-3.0, high=-0.5)),
    case("squared_difference", ops.SquaredDifference(), PICTURE, CHANNELS, types=SIGNED),
    case("minimum", ops.Minimum(), PICTURE, PICTURE),
    case("maximum", ops.Maximum(), PICTURE, constant(5)),
    case("prelu", ops.Prelu(), PICTURE, constant(1, 1, 5)),
    *(case(relation.name.lower(), ops.Compare(relation), PICTURE, CHANNELS)
      for relation in ops.Relation),
    case("select", ops.Select(), ROWS, ROWS, truths(3, 11)),
    case("select_broadcast", ops.Select(), ROWS, constant(), truths(11)),
]

POINTWISE = [
    case("relu", ops.RELU, ROWS),
    case("relu6", ops.RELU6, data(3, 11, high=8.0)),
    case("relu_n1_to_1", ops.RELU_N1_TO_1, ROWS),
    case("leaky_relu", ops.LeakyRelu(0.125), ROWS),
    case("leaky_relu_negative", ops.LeakyRelu(-0.75), ROWS),
    case("hard_swish", ops.HardSwish(), ROWS, types=EIGHT_BITS),
    case("logistic", ops.Logistic(), data(3, 11, low=-9.0, high=9.0)),
    case("tanh", ops.Tanh(), ROWS),
    case("gelu", ops.Gelu(), ROWS),
    case("gelu_approximate", ops.Gelu(approximate=True), ROWS),
    case("elu", ops.Elu(), ROWS, types=(INT8,)),
    case("exp", ops.Exp(), ROWS, types=SIGNED),
    case("log", ops.Log(), POSITIVE, types=SIGNED),
    case("sqrt", ops.Sqrt(), POSITIVE, types=SIGNED),
    case("rsqrt", ops.Rsqrt(), POSITIVE, types=SIGNED),
    case("sin", ops.Sin(), ROWS, types=SIGNED),
    case("cos", ops.Cos(), ROWS, types=SIGNED),
    case("neg", ops.Neg(), ROWS, types=SIGNED),
    case("abs", ops.Abs(), ROWS, types=SIGNED),
    case("square", ops.Square(), ROWS, types=()),
]

COLLAPSING = [
    case("softmax", ops.Softmax(), ROWS),
    case("softmax_beta", ops.Softmax(2.5), PICTURE),
    case("log_softmax", ops.LogSoftmax(), ROWS, types=EIGHT_BITS),
    case("l2_normalize", ops.L2Normalize(), ROWS, types=EIGHT_BITS),
    case("max_pool", ops.MaxPool(_same((3, 3), (2, 2))), PICTURE),
    case("max_pool_relu", ops.MaxPool(Window((2, 2), (2, 2)), ops.RELU), PICTURE),
    case("average_pool", ops.AveragePool(_same((3, 2), (2, 1))), PICTURE),
    case("average_pool_global", ops.AveragePool(Window((7, 6))), PICTURE),
    case("mean", ops.Mean((1, 2)), PICTURE),
    case("mean_of_channels", ops.Mean((3,), keep_dims=True), BLOCKS),
    case("sum", ops.Sum((1, 3), keep_dims=True), PICTURE),
    case("reduce_min", ops.ReduceMin((2,)), PICTURE),
    case("reduce_max", ops.ReduceMax((1, 2), keep_dims=True), PICTURE),
    case("top_k", ops.TopK(4), ROWS),
    case("arg_min", ops.ArgMin(1), PICTURE, types=EIGHT_BITS),
    case("arg_max", ops.ArgMax(1), ROWS, types=EIGHT_BITS),
    case("arg_max_int64", ops.ArgMax(3, DType.INT64), PICTURE, types=EIGHT_BITS),
]

_MODES = {"": {}, "_corners": {"align_corners": True}, "_half_pixel": {"half_pixel": True}}
RESIZES = [
    case(f"{name}{mode}", kind(size, **flags), PICTURE)
    for name, kind, size in [
        ("bilinear", ops.ResizeBilinear, (16, 12)),
        ("bilinear_down", ops.ResizeBilinear, (3, 5)),
        ("nearest", ops.ResizeNearest, (17, 4)),
    ]
    for mode, flags in _MODES.items()
]

_MARGINS = ((0, 0), (1, 2), (3, 0), (0, 1))
MOVEMENT = [
    case("reshape", ops.Reshape((1, 42, 5)), PICTURE),
    case("transpose", ops.Transpose((0, 3, 1, 2)), PICTURE),
    case("concat", ops.Concat(3), PICTURE, data(1, 7, 6, 2, low=0.0)),
    case("concat_constant", ops.Concat(0), ROWS, constant(2, 11)),
    case("split", ops.Split(2, (3, 3)), PICTURE),
    case("split_unevenly", ops.Split(1, (2, 8, 1)), ROWS),
    case("slice", ops.Slice((ops.Span(), ops.Span(1, 5), ops.Span(), ops.Span(2))), PICTURE),
    case("slice_strided", ops.Slice((ops.Span(step=2), ops.Span(9, 1, -3))), ROWS),
    case("pad", ops.Pad(_MARGINS), PICTURE),
    case("pad_with_value", ops.Pad(_MARGINS), PICTURE, constant()),
    case("mirror_pad", ops.MirrorPad(_MARGINS), PICTURE),
    case("mirror_pad_symmetric", ops.MirrorPad(_MARGINS, repeat_edge=True), PICTURE),
    case("gather", ops.Gather(1), PICTURE, indices(2, 3, below=7, constant=True)),
    case("gather_embedding", ops.Gather(0), constant(9, 4), indices(1, 5, below=9)),
    case("gather_batched", ops.Gather(1, batch_dims=1), ROWS, indices(3, 2, below=11)),
    case("tile", ops.Tile((2, 3)), ROWS),
    case("broadcast", ops.Broadcast((2, 3, 4, 5)), data(3, 1, 5)),
    case("space_to_depth", ops.SpaceToDepth(2), BLOCKS),
    case("depth_to_space", ops.DepthToSpace(2), BLOCKS),
    case("space_to_batch", ops.SpaceToBatch((2, 3), ((1, 0), (1, 2))), PICTURE),
    case("batch_to_space", ops.BatchToSpace((2, 2), ((0, 1), (1, 0))), data(4, 3, 2, 5)),
]

CONVERSIONS = [
    case("cast", ops.Cast(DType.FLOAT32), indices(3, 11, below=100), types=()),
    case("fake_quant", ops.FakeQuant(Quantization.per_tensor(1 / 32, 5)), ROWS, types=()),
]
# fmt: on

CASES = [
    *WEIGHTED,
    *MATRIX_PRODUCTS,
    *BINARY,
    *POINTWISE,
    *COLLAPSING,
    *RESIZES,
    *MOVEMENT,
    *CONVERSIONS,
]
BY_NAME = {each.name: each for each in CASES}


def float_graph(case, seed=0):
    """Operand i is named x<i>, and result i is y<i>."""
    rng = np.random.default_rng(seed)
    b = Builder()
    b.layer = case.name
    operands = [
        b.constant(operand.draw(rng), name=f"x{i}")
        if operand.constant
        else b.input(f"x{i}", TensorType(operand.dtype, operand.shape))
        for i, operand in enumerate(case.operands)
    ]
    count = len(case.op.shapes(*(operand.shape for operand in case.operands)))
    return b.finish(b.add_many(case.op, *operands, names=[f"y{i}" for i in range(count)]))


def float_samples(case, count=8, seed=1):
    """A batch for `float_graph(case)`, inside the operator's domain."""
    rng = np.random.default_rng(seed)
    computed = {f"x{i}": each for i, each in enumerate(case.operands) if not each.constant}
    return {port: operand.draw(rng, count) for port, operand in computed.items()}
