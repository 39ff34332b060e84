"""What keeps an operator off an Ethos-U, after the limits of Arm's compiler, Vela 5.2.

Each limit is a test that holds when the operator falls to the CPU. Its docstring is the reason.
"""

import math
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import DType, Node, Op, Shape, Value
from requant.legalize.tflite import padding_mode, picture_size
from requant.numerics.windows import NO_PADDING, Window


class Npu(Enum):
    U55 = "Ethos-U55"
    """The U65 takes the same operators."""
    U85 = "Ethos-U85"


Test = Callable[[Node], object]


class Limit(NamedTuple):
    operators: tuple[type[Op], ...]
    npus: tuple[Npu, ...]
    is_broken: Test
    reason: str


LIMITS: list[Limit] = []
"""The more general come first, as only the first broken one is reported."""


def _limit(*operators: type[Op], on: Npu | None = None) -> Callable[[Test], Test]:
    def enter(test: Test) -> Test:
        assert test.__doc__
        LIMITS.append(Limit(operators, (on,) if on else tuple(Npu), test, test.__doc__))
        return test

    return enter


def broken_limit(node: Node, npu: Npu) -> str | None:
    """Why a node, as a .tflite spells it, falls to the CPU; None if the NPU takes it."""
    for limit in LIMITS:
        if npu in limit.npus and isinstance(node.op, limit.operators) and limit.is_broken(node):
            return limit.reason
    return None


# fmt: off
_ON_EVERY_NPU = (
    ops.Abs, ops.Add, ops.ArgMax, ops.BatchMatMul, ops.Clamp, ops.Concat, ops.Elu, ops.Exp,
    ops.Gelu, ops.HardSwish, ops.LeakyRelu, ops.Log, ops.Logistic, ops.Maximum, ops.Minimum,
    ops.Mul, ops.Neg, ops.Padding, ops.Pool, ops.Prelu, ops.Quantize, ops.Reduction, ops.Reshape,
    ops.Resize, ops.Rsqrt, ops.Slice, ops.Softmax, ops.Split, ops.SquaredDifference, ops.Sub,
    ops.Tanh, ops.Tile, ops.Transpose, ops.Weighted,
)
_ON_THE_U85 = (ops.Cast, ops.Compare, ops.Div, ops.Gather, ops.Select)
_WITHOUT_SCALES = (ops.ArgMax, ops.Padding, ops.Quantize, ops.Transpose)
_ALSO_IN_32_BITS = (
    ops.Add, ops.BatchMatMul, ops.FullyConnected, ops.MirrorPad, ops.Mul, ops.Neg, ops.Reshape,
    ops.Sub, ops.Sum, ops.Transpose,
)
# fmt: on
_MOST_WEIGHT = 127 * 2**16
_OPAQUE_ON_EVERY_NPU = ("UNIDIRECTIONAL_SEQUENCE_LSTM",)


def _feature_maps(node: Node) -> tuple[Value, ...]:
    """The operands that are data, and the results."""
    only_first = isinstance(node.op, ops.Weighted | ops.Gather | ops.Pad)
    return (*node.inputs[: 1 if only_first else None], *node.outputs)


def _as_picture(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape


@_limit(Op)
def _float(node: Node) -> bool:
    """it reads or writes floats"""
    return any(value.dtype.is_float for value in _feature_maps(node))


@_limit(Op)
def _unknown(node: Node) -> bool:
    """the NPU has no such operator"""
    known = isinstance(node.op, _ON_EVERY_NPU + _ON_THE_U85)
    return not (known or node.op.name in _OPAQUE_ON_EVERY_NPU)


@_limit(*_ON_THE_U85, on=Npu.U55)
def _newer(node: Node) -> bool:
    """the NPU has no such operator"""
    return True


@_limit(Op, on=Npu.U55)
def _wide(node: Node) -> bool:
    """its tensors must have at most 16 bits"""
    most = 32 if isinstance(node.op, _ALSO_IN_32_BITS) else 16
    if isinstance(node.op, ops.ArgMax):
        most = 64  # of its indices
    return any(v.dtype.bits > most or v.dtype is DType.BOOL for v in _feature_maps(node))


@_limit(Op, on=Npu.U55)
def _plain(node: Node) -> bool:
    """its tensors must have scales"""
    scaled = all(value.is_quantized for value in _feature_maps(node))
    return not (scaled or isinstance(node.op, _WITHOUT_SCALES))


@_limit(Op)
def _per_channel(node: Node) -> bool:
    """only weights may have a scale per channel"""
    return any(v.is_quantized and len(v.quantization.scales) > 1 for v in _feature_maps(node))


@_limit(ops.Weighted)
def _weight_width(node: Node) -> bool:
    """its weights must have 8 bits"""
    return node.inputs[1].dtype.bits != 8


@_limit(ops.Weighted)
def _computed_bias(node: Node) -> bool:
    """its bias must be constant"""
    return not all(bias.is_constant for bias in node.inputs[2:])


@_limit(ops.Weighted, on=Npu.U55)
def _large_bias(node: Node) -> bool:
    """its bias must be under 2**40"""
    return any(bias.array.max() >= 2**40 for bias in node.inputs[2:])


def _weight_sum(node: Node) -> int:
    weights = node.inputs[1]
    if not weights.is_constant:
        return 0
    sizes = np.abs(weights.array - weights.quantization.broadcast(weights.rank)[1])
    others = tuple(axis for axis in range(weights.rank) if axis != node.op.channel_axis)
    return int(sizes.sum(others).max())


@_limit(ops.Weighted, on=Npu.U55)
def _heavy_weights(node: Node) -> bool:
    """the sizes of a channel's weights may add up to 127 * 65,536 at most"""
    return _weight_sum(node) > _MOST_WEIGHT


@_limit(ops.Weighted, on=Npu.U85)
def _heavy_weights_on_8_bits(node: Node) -> bool:
    """on 8-bit data, the sizes of a channel's weights may add up to 127 * 65,536 at most"""
    return node.input.dtype.bits == 8 and _weight_sum(node) > _MOST_WEIGHT


@_limit(ops.Conv2D, ops.Pool, on=Npu.U55)
def _long_stride(node: Node) -> bool:
    """a stride over 3 needs VALID padding and no dilation"""
    window = node.op.window
    return max(window.stride) > 3 and (window.padding, window.dilation) != (NO_PADDING, (1, 1))


@_limit(ops.DepthwiseConv2D, on=Npu.U55)
def _depthwise_stride(node: Node) -> bool:
    """its strides must be at most 3"""
    return bool(max(node.op.window.stride) > 3)


@_limit(ops.TransposeConv2D, on=Npu.U55)
def _transposed_stride(node: Node) -> bool:
    """its strides must be 1x1 or 2x2, or 2 along the only axis of a line"""
    axes = zip(node.op.window.stride, node.op.window.kernel, picture_size(node.input), strict=True)
    return node.op.window.stride != (1, 1) and any(
        stride != 2 and (stride, kernel, length) != (1, 1, 1) for stride, kernel, length in axes
    )


@_limit(ops.TransposeConv2D)
def _transposed_size(node: Node) -> bool:
    """its output must be the input times the stride, plus the kernel's overhang if VALID"""
    window, valid = node.op.window, padding_mode(node) == "VALID"
    axes = zip(picture_size(node.input), window.stride, window.kernel, strict=True)
    return bool(node.op.size != tuple(n * s + valid * max(k - s, 0) for n, s, k in axes))


@_limit(ops.BatchMatMul, ops.FullyConnected, on=Npu.U55)
def _computed_factors(node: Node) -> bool:
    """a product of two computed tensors must be int8"""
    computed = isinstance(node.op, ops.BatchMatMul) or not node.inputs[1].is_constant
    return computed and node.input.dtype is not DType.INT8


@_limit(ops.Prelu)
def _mixed_slopes(node: Node) -> bool:
    """Vela stops at slopes of another type than the data"""
    return node.input.dtype is not node.inputs[1].dtype


@_limit(ops.Pool)
def _large_window(node: Node) -> bool:
    """its window may be 256 high, and hold 65,536 values, at most"""
    height, width = node.op.window.kernel
    return bool(height > 256 or height * width > 2**16)


@_limit(ops.AveragePool)
def _padded_average(node: Node) -> bool:
    """with padding, its window may be 8x8 at most"""
    window: Window = node.op.window
    return window.padding != NO_PADDING and max(window.kernel) > 8


@_limit(ops.Mean)
def _batched_mean(node: Node) -> bool:
    """its batch must be 1"""
    return _as_picture(node.input.shape)[-4] > 1


@_limit(ops.Mean)
def _mean_of_channels(node: Node) -> bool:
    """a mean over channels needs a height, width or depth of 1"""
    return node.input.rank - 1 in node.op.axes and min(_as_picture(node.input.shape)[-3:]) > 1


@_limit(ops.Mean)
def _long_mean(node: Node) -> bool:
    """it may average 4,096 values along an axis, and 65,536 int16 values in all, at most"""
    lengths = [node.input.shape[axis] for axis in node.op.axes]
    most = 2**31 // max(-node.input.dtype.lowest, node.input.dtype.highest)
    return bool(max(lengths, default=1) > 4096 or math.prod(lengths) > most)


@_limit(ops.ArgMax, on=Npu.U55)
def _argmax(node: Node) -> bool:
    """it must run along the last axis, over 127 values at most"""
    return node.op.axis != node.input.rank - 1 or node.input.shape[-1] > 127


@_limit(ops.Softmax)
def _many_rows(node: Node) -> bool:
    """its height times its width may be 65,536 at most"""
    return math.prod(node.input.shape[-3:-1]) > 2**16


@_limit(ops.Minimum, ops.Maximum)
def _unequal_scales(node: Node) -> bool:
    """its operands must have the scale and zero point of its result"""
    return len({value.type.quantization for value in _feature_maps(node)}) > 1


@_limit(ops.Elu, ops.Gelu)
def _int16_table(node: Node) -> bool:
    """it must be 8-bit"""
    return node.input.dtype.bits > 8


@_limit(ops.Gather)
def _gather_axis(node: Node) -> bool:
    """its axis must be the first after the batch"""
    return bool(node.op.axis != node.op.batch_dims)


@_limit(ops.Slice)
def _slice_steps(node: Node) -> bool:
    """it may step only forwards, and by more than 1 only along height and width"""
    axes = zip(node.op.spans, node.output.shape, strict=True)
    steps = _as_picture(tuple(span.step if length > 1 else 1 for span, length in axes))
    return min(steps) < 0 or max(*steps[:-3], steps[-1]) > 1


@_limit(ops.Transpose, on=Npu.U55)
def _large_transpose(node: Node) -> bool:
    """it is too large: no axis, and beyond three axes no product of all but two, may pass 65,536"""
    shape, order = node.input.shape, node.op.order
    if list(order) == sorted(order):
        return False
    is_one_picture = math.prod(shape[:-3]) == 1 and order[:-3] == tuple(range(len(order) - 3))
    return (max(shape) if is_one_picture else math.prod(sorted(shape)[2:])) > 2**16


def _enlargements(node: Node) -> set[float]:
    """The factors of a resize, along the axes that are longer than 1 before or after it."""
    before, after, corners = picture_size(node.input), node.op.size, node.op.align_corners
    if before in ((1, 1), after):
        return set()
    axes = [(old, new) for old, new in zip(before, after, strict=True) if (old, new) != (1, 1)]
    return {(new - corners) / (old - corners) if old > corners else new for old, new in axes}


@_limit(ops.Resize, on=Npu.U55)
def _resize_factor(node: Node) -> bool:
    """it must enlarge both axes by 2, 4 or 8"""
    return _enlargements(node) not in (set(), {2}, {4}, {8})


@_limit(ops.ResizeBilinear, on=Npu.U55)
def _half_pixel_factor(node: Node) -> bool:
    """with half-pixel centres, it must enlarge both axes by 2"""
    height, width = picture_size(node.input)
    return (
        node.op.half_pixel and (height, width) != (1, 1) and node.op.size != (2 * height, 2 * width)
    )


@_limit(ops.ResizeBilinear, on=Npu.U85)
def _bilinear_factor(node: Node) -> bool:
    """it must enlarge by powers of two"""
    return not _enlargements(node) <= {2**power for power in range(11 + node.op.align_corners)}
