"""Readers of convolutions, pools and the other operators that know where the channels are."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from requant import ops
from requant.formats.graphdef.call import Call, reads
from requant.formats.graphdef.parser import DeclinedError, SourceNode
from requant.ir import DType, Value, expect
from requant.numerics.windows import Pair, Window
from requant.passes.layout import TO_NCHW, TO_NHWC, reshaped, stored_weights, transposed


def _is_channels_first(node: SourceNode) -> bool:
    layout = node.text("data_format", "NHWC")
    if layout not in ("NHWC", "NCHW"):
        raise DeclinedError(f"the layout {layout} is not supported")
    return layout == "NCHW"


def _in_nhwc(call: Call, x: Value, compute: Callable[[Value], Value]) -> Value:
    """The layout pass later removes the transposes that this puts round a layer."""
    if not _is_channels_first(call.node):
        return compute(x)
    return call.add(ops.Transpose(TO_NCHW), compute(call.add(ops.Transpose(TO_NHWC), x)))


def _spatial(node: SourceNode, by_axis: Sequence[int]) -> Pair:
    """Height and width, from a list with an entry for each axis."""
    expect(len(by_axis) == 4, f"{list(by_axis)} must have four entries")
    return (by_axis[2], by_axis[3]) if _is_channels_first(node) else (by_axis[1], by_axis[2])


def _steps(node: SourceNode, key: str) -> Pair:
    by_axis = node.integers(key, (1, 1, 1, 1))
    steps = _spatial(node, by_axis)
    if sorted(by_axis) != sorted((*steps, 1, 1)):
        raise DeclinedError(f"its {key} runs along the batch or the channels")
    return steps


def _window(node: SourceNode, kernel: Sequence[int], size: Sequence[int]) -> Window:
    window = Window((kernel[0], kernel[1]), _steps(node, "strides"), _steps(node, "dilations"))
    expect(window.is_sound, f"the window ({window}) is impossible")
    match node.text("padding"):
        case "VALID":
            return window
        case "SAME":
            return window.same((size[0], size[1]))
        case "EXPLICIT":
            amounts = node.integers("explicit_paddings")
            top, left = _spatial(node, amounts[::2])
            bottom, right = _spatial(node, amounts[1::2])
            return replace(window, padding=((top, bottom), (left, right)))
    raise DeclinedError("its padding is neither SAME, VALID nor EXPLICIT")


def _filter(call: Call) -> Value:
    """TensorFlow keeps them as [height, width, in, out]."""
    expect(call[1].rank == 4, "the filter must have four axes")
    return call[1]


@reads("Conv2D")
def _convolution(call: Call) -> Value:
    weights = transposed(call.b, _filter(call), (3, 0, 1, 2))

    def compute(x: Value) -> Value:
        window = _window(call.node, weights.shape[1:3], x.shape[1:3])
        return call.add(ops.Conv2D(window), x, weights)

    return _in_nhwc(call, call[0], compute)


@reads("DepthwiseConv2dNative")
def _depthwise(call: Call) -> Value:
    height, width, channels, multiplier = _filter(call).shape
    merged = (1, height, width, channels * multiplier)
    weights = reshaped(call.b, _grid_by_channel(call, call[1]), merged)

    def compute(x: Value) -> Value:
        window = _window(call.node, (height, width), x.shape[1:3])
        return call.add(ops.DepthwiseConv2D(window), x, weights)

    return _in_nhwc(call, call[0], compute)


def _grid_by_channel(call: Call, weights: Value) -> Value:
    """Trained ranges on a depthwise filter's last axis are by multiplier: repeat them by input."""
    node = weights.producer
    if not (node and isinstance(node.op, ops.FakeQuant) and node.op.grid.axis == 3):
        return weights
    height, width, channels, multiplier = weights.shape
    grid = node.op.grid
    grid = replace(grid, scales=grid.scales * channels, zero_points=grid.zero_points * channels)
    merged = call.reshape(node.input, (1, height, width, channels * multiplier))
    return call.add(replace(node.op, grid=grid), merged)


@reads("Conv2DBackpropInput")
def _transposed_convolution(call: Call) -> Value:
    weights = transposed(call.b, _filter(call), (2, 0, 1, 3))
    size = _spatial(call.node, call.integers(0, "output size"))
    op = ops.TransposeConv2D(_window(call.node, weights.shape[1:3], size), size)
    return _in_nhwc(call, call[2], lambda x: call.add(op, x, weights))


@reads("MatMul")
def _dense(call: Call) -> Value:
    x, weights = call[0], call[1]
    expect(x.rank == weights.rank == 2, "both operands must be matrices")
    flip_x, flip_weights = call.node.flag("transpose_a"), call.node.flag("transpose_b")
    if not stored_weights(weights):
        return call.add(ops.BatchMatMul(flip_x, flip_weights), x, weights)
    x = transposed(call.b, x, (1, 0)) if flip_x else x
    weights = weights if flip_weights else transposed(call.b, weights, (1, 0))
    expect(x.shape[1] == weights.shape[1], "the matrices do not fit each other")
    return call.add(ops.FullyConnected(), x, weights)


@reads("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _batch_matmul(call: Call) -> Value:
    op = ops.BatchMatMul(call.node.flag("adj_x"), call.node.flag("adj_y"))
    return call.add(op, call[0], call[1])


@reads("MaxPool", "AvgPool")
def _pool(call: Call) -> Value:
    op = ops.MaxPool if call.node.op == "MaxPool" else ops.AveragePool
    kernel = _steps(call.node, "ksize")

    def compute(x: Value) -> Value:
        return call.add(op(_window(call.node, kernel, x.shape[1:3])), x)

    return _in_nhwc(call, call[0], compute)


@reads("BiasAdd")
def _bias_add(call: Call) -> Value:
    x = call[0]
    if x.rank == 4 or not _is_channels_first(call.node):
        return _in_nhwc(call, x, lambda nhwc: call.add(ops.Add(), nhwc, call[1]))
    return call.add(ops.Add(), x, call.reshape(call[1], (-1, *[1] * (x.rank - 2))))


@reads("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(call: Call) -> Value:
    if call.node.flag("is_training", default=True):
        raise DeclinedError("it is in training mode; export the model for inference")
    gamma, beta, mean, variance = (call.constant(index, "statistics") for index in range(1, 5))
    gain = gamma / (variance.astype(float) + call.node.real("epsilon", 1e-4)) ** 0.5
    gains, offsets = call.b.constant(gain), call.b.constant(beta - mean * gain)

    def compute(x: Value) -> Value:
        return call.add(ops.Add(), call.add(ops.Mul(), x, gains), offsets)

    return _in_nhwc(call, call[0], compute)


@reads("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(call: Call) -> Value:
    x, (height, width) = call[0], call.integers(1, "size")
    flags = call.node.flag("align_corners"), call.node.flag("half_pixel_centers")
    if call.node.op == "ResizeNearestNeighbor":
        return call.add(ops.ResizeNearest((height, width), *flags), x)
    x = x if x.dtype.is_float else call.add(ops.Cast(DType.FLOAT32), x)
    return call.add(ops.ResizeBilinear((height, width), *flags), x)


@reads("SpaceToDepth", "DepthToSpace")
def _depth_shuffle(call: Call) -> Value:
    op = ops.SpaceToDepth if call.node.op == "SpaceToDepth" else ops.DepthToSpace
    return _in_nhwc(call, call[0], lambda x: call.add(op(call.node.integer("block_size")), x))
