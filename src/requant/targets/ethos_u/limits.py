"""What keeps an operator off an Ethos-U, after the limits of Arm's compiler, Vela 5.2.

What the NPU leaves runs on TFLite Micro.
"""

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.formats.tflite.limits import FORMAT_LIMITS
from requant.ir import DType, Node, Op, Rewriter, Shape, Value, rewrite
from requant.ir.rewrite import Replacement
from requant.legalize import (
    Limit,
    Limits,
    Phase,
    always,
    close_batch,
    during,
    has_computed_parameters,
)
from requant.legalize.arithmetic import prelu_by_parts
from requant.legalize.movement import pad_by_concat
from requant.legalize.ranks import merge_broadcast_axes
from requant.legalize.windows import is_dilated, pad_before_convolution, padding_mode, picture_size
from requant.numerics.windows import NO_PADDING
from requant.passes.matching import made_by
from requant.targets.tflite.limits import (
    FIRMWARE_KERNELS,
    LITERT_KERNELS,
    MICRO_LIMITS,
    MICRO_SCALE_LIMITS,
    PADDED_AVERAGE,
    WIDE_SOFTMAX,
)

# fmt: off
_ON_EVERY_NPU = (
    ops.Abs, ops.Add, ops.ArgMax, ops.BatchMatMul, ops.Clamp, ops.Concat, ops.Elu, ops.Exp,
    ops.Gelu, ops.HardSwish, ops.LeakyRelu, ops.Log, ops.Logistic, ops.Maximum, ops.Minimum,
    ops.Mul, ops.Neg, ops.Padding, ops.Pool, ops.Prelu, ops.Quantize, ops.Reduction, ops.Reshape,
    ops.Resize, ops.Rsqrt, ops.Slice, ops.Softmax, ops.Split, ops.SquaredDifference, ops.Sub,
    ops.Tanh, ops.Tile, ops.Transpose, ops.Weighted, ops.Lstm,
)
_ON_THE_U85 = (ops.Cast, ops.Compare, ops.Div, ops.Gather, ops.Select)
_WITHOUT_SCALES = (ops.ArgMax, ops.Padding, ops.Quantize, ops.Transpose)
_ALSO_IN_32_BITS = (
    ops.Add, ops.BatchMatMul, ops.FullyConnected, ops.MirrorPad, ops.Mul, ops.Neg, ops.Reshape,
    ops.Sub, ops.Sum, ops.Transpose,
)
# fmt: on
_MOST_WEIGHT = 127 * 2**16


def _feature_maps(node: Node) -> tuple[Value, ...]:
    """The operands that are data, and the results."""
    only_first = isinstance(node.op, ops.Weighted | ops.Gather | ops.Pad | ops.Lstm)
    return (*node.inputs[: 1 if only_first else None], *node.outputs)


def _as_picture(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape


def _is_unknown(node: Node) -> bool:
    return not isinstance(node.op, _ON_EVERY_NPU + _ON_THE_U85)


def _has_channel_scales(node: Node) -> bool:
    return any(v.is_quantized and len(v.quantization.scales) > 1 for v in _feature_maps(node))


def _has_long_stride(node: Node[ops.Windowed]) -> bool:
    window = node.op.window
    return max(window.stride) > 3 and (window.padding != NO_PADDING or is_dilated(node))


def _averages_channels(node: Node[ops.Mean]) -> bool:
    return node.input.rank - 1 in node.op.axes and min(_as_picture(node.input.shape)[-3:]) > 1


def _has_odd_factor(node: Node[ops.ResizeBilinear]) -> bool:
    return not _enlargements(node) <= {2**power for power in range(11 + node.op.align_corners)}


def _is_wide(node: Node) -> bool:
    most = 32 if isinstance(node.op, _ALSO_IN_32_BITS) else 16
    if isinstance(node.op, ops.ArgMax):
        most = 64  # of its indices
    return any(v.dtype.bits > most or v.dtype is DType.BOOL for v in _feature_maps(node))


def _lacks_scales(node: Node) -> bool:
    scaled = all(value.is_quantized for value in _feature_maps(node))
    return not (scaled or isinstance(node.op, _WITHOUT_SCALES))


def _weight_sum(node: Node[ops.Weighted]) -> int:
    weights = node.inputs[1]
    if not weights.is_constant:
        return 0
    sizes = np.abs(weights.array - weights.quantization.broadcast(weights.rank)[1])
    others = tuple(axis for axis in range(weights.rank) if axis != node.op.channel_axis)
    return int(sizes.sum(others).max())


def _has_odd_stride(node: Node[ops.TransposeConv2D]) -> bool:
    axes = zip(node.op.window.stride, node.op.window.kernel, picture_size(node.input), strict=True)
    return node.op.window.stride != (1, 1) and any(
        stride != 2 and (stride, kernel, length) != (1, 1, 1) for stride, kernel, length in axes
    )


def _has_odd_size(node: Node[ops.TransposeConv2D]) -> bool:
    window, valid = node.op.window, padding_mode(node) == "VALID"
    axes = zip(picture_size(node.input), window.stride, window.kernel, strict=True)
    return node.op.size != tuple(n * s + valid * max(k - s, 0) for n, s, k in axes)


def _multiplies_wide_tensors(node: Node) -> bool:
    computed = isinstance(node.op, ops.BatchMatMul) or not node.inputs[1].is_constant
    return computed and node.input.dtype is not DType.INT8


def _is_long_mean(node: Node[ops.Mean]) -> bool:
    lengths = [node.input.shape[axis] for axis in node.op.axes]
    most = 2**31 // max(-node.input.dtype.lowest, node.input.dtype.highest)
    return max(lengths, default=1) > 4096 or math.prod(lengths) > most


def _has_odd_steps(node: Node[ops.Slice]) -> bool:
    axes = zip(node.op.spans, node.output.shape, strict=True)
    steps = _as_picture(tuple(span.step if length > 1 else 1 for span, length in axes))
    return min(steps) < 0 or max(*steps[:-3], steps[-1]) > 1


def _is_large_transpose(node: Node[ops.Transpose]) -> bool:
    shape, order = node.input.shape, node.op.order
    if list(order) == sorted(order):
        return False
    is_one_picture = math.prod(shape[:-3]) == 1 and order[:-3] == tuple(range(len(order) - 3))
    return (max(shape) if is_one_picture else math.prod(sorted(shape)[2:])) > 2**16


def _enlargements(node: Node[ops.Resize]) -> set[float]:
    """The factors of a resize, along the axes that are longer than 1 before or after it."""
    before, after, corners = picture_size(node.input), node.op.size, node.op.align_corners
    if before in ((1, 1), after):
        return set()
    axes = [(old, new) for old, new in zip(before, after, strict=True) if (old, new) != (1, 1)]
    return {(new - corners) / (old - corners) if old > corners else new for old, new in axes}


def _has_odd_half_pixel_factor(node: Node[ops.ResizeBilinear]) -> bool:
    height, width = picture_size(node.input)
    return (
        node.op.half_pixel and (height, width) != (1, 1) and node.op.size != (2 * height, 2 * width)
    )


@rewrite(ops.Mean)
def mean_along_the_width(node: Node[ops.Mean], b: Rewriter) -> Value | None:
    """A mean over neighbouring axes, as one over the width of a single picture."""
    axes, shape = sorted(node.op.axes), node.input.shape
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return None
    parts = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    picture = (1, *map(math.prod, parts))
    if picture == shape:
        return None
    rows = b.add(ops.Reshape(picture), node.input)
    means = b.add(ops.Mean((2,), keep_dims=True), rows, like=node.output.type)
    assert means.producer
    helps = not U55.declines(means.producer, DType.INT8)
    return b.add(ops.Reshape(node.output.shape), means) if helps else None


def broadcast_by_tile(node: Node, b: Rewriter) -> Replacement:
    if merged := merge_broadcast_axes.apply(node, b):
        return merged
    own = (1,) * (node.output.rank - node.input.rank) + node.input.shape
    repeats = tuple(new // old for old, new in zip(own, node.output.shape, strict=True))
    return b.add(ops.Tile(repeats), b.add(ops.Reshape(own), node.input))


def _constant_pad(value: Value) -> Node[ops.Pad] | None:
    pad = made_by(value, ops.Pad)
    return None if pad is None or has_computed_parameters(pad) else pad


def concatenate_padding(node: Node, b: Rewriter) -> Value | None:
    pad = _constant_pad(node.input)
    if pad is None:
        return None
    return b.add(node.op, pad_by_concat(b, pad), *node.inputs[1:], like=node.output.type)


def widen_int4_weights(node: Node[ops.Weighted], b: Rewriter) -> Value | None:
    x, weights, *bias = node.inputs
    if weights.dtype is not DType.INT4 or not weights.is_constant:
        return None
    widened = b.constant(weights.array, DType.INT8, weights.quantization)
    return b.add(node.op, x, widened, *bias, like=node.output.type)


_NO_OPERATOR = "the NPU has no such operator"
_LONG_STRIDE = "a stride over 3 needs VALID padding and no dilation"
_HEAVY = "the sizes of a channel's weights may add up to 127 * 65,536 at most"

_ON_ANY_NPU = (
    Limit(
        Op, lambda n: any(v.dtype.is_float for v in _feature_maps(n)), "it reads or writes floats"
    ),
    Limit(
        ops.Broadcast,
        lambda n: n.input.is_quantized and not _is_wide(n),
        _NO_OPERATOR,
        broadcast_by_tile,
    ),
    Limit(Op, _is_unknown, _NO_OPERATOR),
    Limit(Op, _has_channel_scales, "only weights may have a scale per channel"),
    Limit(
        ops.Weighted,
        lambda n: n.inputs[1].dtype.bits != 8,
        "its weights must have 8 bits",
        widen_int4_weights,
    ),
    Limit(
        ops.Weighted,
        lambda n: not all(bias.is_constant for bias in n.inputs[2:]),
        "its bias must be constant",
    ),
    Limit(
        ops.TransposeConv2D,
        _has_odd_size,
        "its output must be the input times the stride, plus the kernel's overhang if VALID",
    ),
    Limit(
        ops.Prelu,
        lambda n: n.input.dtype is not n.inputs[1].dtype,
        "Vela stops at slopes of another type than the data",
    ),
    Limit(
        ops.Pool,
        lambda n: n.op.window.kernel[0] > 256 or math.prod(n.op.window.kernel) > 2**16,
        "its window may be 256 high, and hold 65,536 values, at most",
    ),
    Limit(
        ops.AveragePool,
        lambda n: n.op.window.padding != NO_PADDING and max(n.op.window.kernel) > 8,
        "with padding, its window may be 8x8 at most",
    ),
    Limit(ops.Mean, lambda n: _as_picture(n.input.shape)[-4] > 1, "its batch must be 1"),
    Limit(ops.Mean, _averages_channels, "a mean over channels needs a height, width or depth of 1"),
    Limit(
        ops.Mean,
        _is_long_mean,
        "it may average 4,096 values along an axis, and 65,536 int16 values in all, at most",
    ),
    Limit(
        ops.Softmax,
        lambda n: math.prod(n.input.shape[-3:-1]) > 2**16,
        "its height times its width may be 65,536 at most",
    ),
    Limit(
        (ops.Minimum, ops.Maximum),
        lambda n: len({value.type.quantization for value in _feature_maps(n)}) > 1,
        "its operands must have the scale and zero point of its result",
    ),
    Limit((ops.Elu, ops.Gelu), lambda n: n.input.dtype.bits > 8, "it must be 8-bit"),
    Limit(
        ops.Slice,
        _has_odd_steps,
        "it may step only forwards, and by more than 1 only along height and width",
    ),
)

U55 = Limits(
    (
        *_ON_ANY_NPU,
        Limit(_ON_THE_U85, always, _NO_OPERATOR),
        Limit(Op, _is_wide, "its tensors must have at most 16 bits"),
        Limit(Op, _lacks_scales, "its tensors must have scales"),
        Limit(
            ops.Weighted,
            lambda n: any(bias.array.max() >= 2**40 for bias in n.inputs[2:]),
            "its bias must be under 2**40",
        ),
        Limit(ops.Weighted, lambda n: _weight_sum(n) > _MOST_WEIGHT, _HEAVY),
        Limit(ops.Conv2D, _has_long_stride, _LONG_STRIDE),
        Limit(ops.Pool, _has_long_stride, _LONG_STRIDE),
        Limit(
            ops.DepthwiseConv2D,
            lambda n: max(n.op.window.stride) > 3,
            "its strides must be at most 3",
        ),
        Limit(
            ops.TransposeConv2D,
            _has_odd_stride,
            "its strides must be 1x1 or 2x2, or 2 along the only axis of a line",
        ),
        Limit(
            (ops.BatchMatMul, ops.FullyConnected),
            _multiplies_wide_tensors,
            "a product of two computed tensors must be int8",
        ),
        Limit(
            ops.ArgMax,
            lambda n: n.op.axis != n.input.rank - 1 or n.input.shape[-1] > 127,
            "it must run along the last axis, over 127 values at most",
        ),
        Limit(
            ops.Transpose,
            _is_large_transpose,
            "it is too large: no axis, and beyond three axes no product of all but two, "
            "may pass 65,536",
        ),
        Limit(
            ops.Resize,
            lambda n: _enlargements(n) not in (set(), {2}, {4}, {8}),
            "it must enlarge both axes by 2, 4 or 8",
        ),
        Limit(
            ops.ResizeBilinear,
            _has_odd_half_pixel_factor,
            "with half-pixel centres, it must enlarge both axes by 2",
        ),
    )
)
"""The U65 takes the same operators."""

U85 = Limits(
    (
        *_ON_ANY_NPU,
        Limit(
            ops.Weighted,
            lambda n: n.input.dtype.bits == 8 and _weight_sum(n) > _MOST_WEIGHT,
            f"on 8-bit data, {_HEAVY}",
        ),
        Limit(
            ops.Gather,
            lambda n: n.op.axis != n.op.batch_dims,
            "its axis must be the first after the batch",
        ),
        Limit(ops.ResizeBilinear, _has_odd_factor, "it must enlarge by powers of two"),
    )
)

_IN_THE_FILE = (*FORMAT_LIMITS.rows, PADDED_AVERAGE)
_ON_THE_CPU = (
    *(limit.where(U55.why) for limit in FIRMWARE_KERNELS),
    # Where the NPU takes a layer, Micro need not. LiteRT's kernel then says what it means.
    *during(Phase.CHOOSING, *LITERT_KERNELS),
    *MICRO_SCALE_LIMITS,
    WIDE_SOFTMAX,
)
_AROUND_LONG_STRIDES = during(
    Phase.FINISHED,
    Limit(
        ops.Conv2D,
        lambda n: n.input.is_quantized and _has_long_stride(n) and not is_dilated(n),
        _LONG_STRIDE,
        pad_before_convolution,
    ),
    Limit(
        ops.Windowed,
        lambda n: max(n.op.window.stride) > 3 and _constant_pad(n.input),
        "Vela joins a pad to the layer after it, and then crashes at a stride over 3",
        concatenate_padding,
    ),
)

ETHOS_U_LIMITS = replace(
    MICRO_LIMITS,
    rows=(*_IN_THE_FILE, *_ON_THE_CPU),
    # Vela takes no computed shapes.
    prepare=lambda graph: MICRO_LIMITS.prepare(close_batch(graph)),
    accelerator=Limits(
        (*_IN_THE_FILE, *_AROUND_LONG_STRIDES, *U55.rows, *_ON_THE_CPU),
        decompositions=(*MICRO_LIMITS.decompositions, mean_along_the_width, prelu_by_parts),
    ),
)
