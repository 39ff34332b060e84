"""Readers of convolutions, pools and the other operators that know where the channels are."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from requant import ops
from requant.formats.graphdef.operators import GraphDefCall, reads
from requant.formats.graphdef.parser import Attributes
from requant.formats.importer import DeclinedError
from requant.ir import DType, Value, expect
from requant.numerics.windows import Pair, Window
from requant.passes.layout import TO_NCHW, TO_NHWC, reshaped, stored_weights, transposed


def _is_channels_first(attributes: Attributes) -> bool:
    layout = attributes.text("data_format", "NHWC")
    if layout not in ("NHWC", "NCHW"):
        raise DeclinedError(f"the layout {layout} is not supported")
    return layout == "NCHW"


def _in_nhwc(call: GraphDefCall, x: Value, compute: Callable[[Value], Value]) -> Value:
    """The layout pass later removes the transposes that this puts round a layer."""
    if not _is_channels_first(call.attributes):
        return compute(x)
    return call.emit(ops.Transpose(TO_NCHW), compute(call.emit(ops.Transpose(TO_NHWC), x)))


def _spatial(attributes: Attributes, by_axis: Sequence[int]) -> Pair:
    """Height and width, from a list with an entry for each axis."""
    expect(len(by_axis) == 4, f"{list(by_axis)} must have four entries")
    return (by_axis[2], by_axis[3]) if _is_channels_first(attributes) else (by_axis[1], by_axis[2])


def _steps(attributes: Attributes, key: str) -> Pair:
    by_axis = attributes.integers(key, (1, 1, 1, 1))
    steps = _spatial(attributes, by_axis)
    if sorted(by_axis) != sorted((*steps, 1, 1)):
        raise DeclinedError(f"its {key} runs along the batch or the channels")
    return steps


def _window(attributes: Attributes, kernel: Sequence[int], size: Sequence[int]) -> Window:
    window = Window(
        (kernel[0], kernel[1]), _steps(attributes, "strides"), _steps(attributes, "dilations")
    )
    expect(window.is_sound, f"the window ({window}) is impossible")
    match attributes.text("padding"):
        case "VALID":
            return window
        case "SAME":
            return window.same((size[0], size[1]))
        case "EXPLICIT":
            amounts = attributes.integers("explicit_paddings")
            top, left = _spatial(attributes, amounts[::2])
            bottom, right = _spatial(attributes, amounts[1::2])
            return replace(window, padding=((top, bottom), (left, right)))
    raise DeclinedError("its padding is neither SAME, VALID nor EXPLICIT")


def _filter(call: GraphDefCall) -> Value:
    """TensorFlow keeps them as [height, width, in, out]."""
    expect(call.operand(1).rank == 4, "the filter must have four axes")
    return call.operand(1)


@reads("Conv2D")
def _convolution(call: GraphDefCall) -> Value:
    weights = transposed(call.b, _filter(call), (3, 0, 1, 2))

    def compute(x: Value) -> Value:
        window = _window(call.attributes, weights.shape[1:3], x.shape[1:3])
        return call.emit(ops.Conv2D(window), x, weights)

    return _in_nhwc(call, call.x, compute)


@reads("DepthwiseConv2dNative")
def _depthwise(call: GraphDefCall) -> Value:
    height, width, channels, multiplier = _filter(call).shape
    merged = (1, height, width, channels * multiplier)
    weights = reshaped(call.b, _grid_by_channel(call, call.operand(1)), merged)

    def compute(x: Value) -> Value:
        window = _window(call.attributes, (height, width), x.shape[1:3])
        return call.emit(ops.DepthwiseConv2D(window), x, weights)

    return _in_nhwc(call, call.x, compute)


def _grid_by_channel(call: GraphDefCall, weights: Value) -> Value:
    """Trained ranges on a depthwise filter's last axis are by multiplier: repeat them by input."""
    node = weights.producer
    if not (node and isinstance(node.op, ops.FakeQuant) and node.op.grid.axis == 3):
        return weights
    height, width, channels, multiplier = weights.shape
    grid = node.op.grid
    grid = replace(grid, scales=grid.scales * channels, zero_points=grid.zero_points * channels)
    merged = call.reshape(node.input, (1, height, width, channels * multiplier))
    return call.emit(replace(node.op, grid=grid), merged)


@reads("Conv2DBackpropInput")
def _transposed_convolution(call: GraphDefCall) -> Value:
    weights = transposed(call.b, _filter(call), (2, 0, 1, 3))
    size = _spatial(call.attributes, call.integers(0, "output size"))
    op = ops.TransposeConv2D(_window(call.attributes, weights.shape[1:3], size), size)
    return _in_nhwc(call, call.operand(2), lambda x: call.emit(op, x, weights))


@reads("MatMul")
def _dense(call: GraphDefCall) -> Value:
    x, weights = call.x, call.operand(1)
    expect(x.rank == weights.rank == 2, "both operands must be matrices")
    flip_x, flip_weights = call.attributes.flag("transpose_a"), call.attributes.flag("transpose_b")
    if not stored_weights(weights):
        return call.emit(ops.BatchMatMul(flip_x, flip_weights), x, weights)
    x = transposed(call.b, x, (1, 0)) if flip_x else x
    weights = weights if flip_weights else transposed(call.b, weights, (1, 0))
    expect(x.shape[1] == weights.shape[1], "the matrices do not fit each other")
    return call.emit(ops.FullyConnected(), x, weights)


@reads("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _batch_matmul(call: GraphDefCall) -> Value:
    op = ops.BatchMatMul(call.attributes.flag("adj_x"), call.attributes.flag("adj_y"))
    return call.emit(op, call.x, call.operand(1))


@reads("MaxPool", "AvgPool")
def _pool(call: GraphDefCall) -> Value:
    op = ops.MaxPool if call.kind == "MaxPool" else ops.AveragePool
    kernel = _steps(call.attributes, "ksize")

    def compute(x: Value) -> Value:
        return call.emit(op(_window(call.attributes, kernel, x.shape[1:3])), x)

    return _in_nhwc(call, call.x, compute)


@reads("BiasAdd")
def _bias_add(call: GraphDefCall) -> Value:
    x = call.x
    if x.rank == 4 or not _is_channels_first(call.attributes):
        return _in_nhwc(call, x, lambda nhwc: call.emit(ops.Add(), nhwc, call.operand(1)))
    return call.emit(ops.Add(), x, call.reshape(call.operand(1), (-1, *[1] * (x.rank - 2))))


@reads("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(call: GraphDefCall) -> Value:
    if call.attributes.flag("is_training", default=True):
        raise DeclinedError("it is in training mode; export the model for inference")
    gamma, beta, mean, variance = (call.constant(index, "statistics") for index in range(1, 5))
    gain = gamma / (variance.astype(float) + call.attributes.real("epsilon", 1e-4)) ** 0.5
    gains, offsets = call.b.constant(gain), call.b.constant(beta - mean * gain)

    def compute(x: Value) -> Value:
        return call.emit(ops.Add(), call.emit(ops.Mul(), x, gains), offsets)

    return _in_nhwc(call, call.x, compute)


@reads("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(call: GraphDefCall) -> Value:
    x, (height, width) = call.x, call.integers(1, "size")
    flags = call.attributes.flag("align_corners"), call.attributes.flag("half_pixel_centers")
    if call.kind == "ResizeNearestNeighbor":
        return call.emit(ops.ResizeNearest((height, width), *flags), x)
    x = x if x.dtype.is_float else call.emit(ops.Cast(DType.FLOAT32), x)
    return call.emit(ops.ResizeBilinear((height, width), *flags), x)


@reads("SpaceToDepth", "DepthToSpace")
def _depth_shuffle(call: GraphDefCall) -> Value:
    op = ops.SpaceToDepth if call.kind == "SpaceToDepth" else ops.DepthToSpace
    return _in_nhwc(call, call.x, lambda x: call.emit(op(call.attributes.integer("block_size")), x))
