"""Cures for the windows of convolutions and pools. None changes an integer result."""

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Node, Rewriter, Value
from requant.legalize.elementwise import scalar_like
from requant.numerics.windows import NO_PADDING, Pair, Window
from requant.ops import Span


def picture_size(value: Value) -> Pair:
    return value.shape[1], value.shape[2]


def padding_mode(node: Node[ops.Windowed]) -> str | None:
    """VALID or SAME, if either gives the node's window."""
    window = node.op.window
    large, small = picture_size(node.input), picture_size(node.output)
    if isinstance(node.op, ops.TransposeConv2D):
        large, small = small, large
    for mode, named in (("VALID", window.valid()), ("SAME", window.same(large))):
        starts_alike = all(a[0] == b[0] for a, b in zip(named.padding, window.padding, strict=True))
        if starts_alike and named.output_size(large) == small:
            return mode
    return None


def has_odd_padding(node: Node[ops.Windowed]) -> bool:
    return padding_mode(node) is None


def is_dilated(node: Node[ops.Windowed]) -> bool:
    return node.op.window.dilation != (1, 1)


def unreached(node: Node[ops.TransposeConv2D]) -> Pair:
    """How many rows and columns of a transposed convolution's result lie beyond its kernel."""
    window = node.op.window
    axes = zip(
        node.input.shape[1:3],
        window.kernel,
        window.stride,
        window.padding,
        node.op.size,
        strict=True,
    )
    rows, columns = (
        max(cut + size - (length - 1) * stride - kernel, 0)
        for length, kernel, stride, (cut, _), size in axes
    )
    return rows, columns


def full_size(window: Window, x: Value) -> Pair:
    """The size that TensorFlow gives a transposed convolution of `x` with VALID padding."""
    axes = zip(picture_size(x), window.stride, window.reach, strict=True)
    rows, columns = ((n - 1) * stride + max(reach, stride) for n, stride, reach in axes)
    return rows, columns


def overhang(node: Node[ops.Windowed], axis: int) -> int:
    """How far the last window passes the end of the height (0) or width (1). It may stop short."""
    window, steps = node.op.window, picture_size(node.output)[axis] - 1
    end = steps * window.stride[axis] + window.reach[axis] - window.padding[axis][0]
    return end - picture_size(node.input)[axis]


def _pad_for(window: Window) -> ops.Pad:
    return ops.Pad(((0, 0), *window.padding, (0, 0)))


def pad_before_convolution(node: Node[ops.Windowed], b: Rewriter) -> Value:
    padded = b.add(_pad_for(node.op.window), node.input)
    op = replace(node.op, window=node.op.window.valid())
    return b.add(op, padded, *node.inputs[1:], like=node.output.type)


def fit_width_to_windows(node: Node[ops.Windowed], b: Rewriter) -> Value:
    """Pad the input, or crop it, so that the last window ends where it does."""
    if node.op.window.padding != NO_PADDING:
        return pad_before_convolution(node, b)
    cropped = b.add(ops.Slice((Span(), Span(), Span(stop=overhang(node, 1)), Span())), node.input)
    return b.add(node.op, cropped, *node.inputs[1:], like=node.output.type)


def pad_before_max_pool(node: Node[ops.MaxPool], b: Rewriter) -> Value:
    lowest = scalar_like(b, float(np.finfo(np.float32).min), node.input)
    padded = b.add(_pad_for(node.op.window), node.input, lowest)
    return b.add(replace(node.op, window=node.op.window.valid()), padded)


def pad_before_average_pool(node: Node[ops.AveragePool], b: Rewriter) -> Value | None:
    """Zeros then count in the average, and a factor for each position takes them out again."""
    if node.input.is_quantized:
        return None
    window = node.op.window
    pooled = b.add(ops.AveragePool(window.valid()), b.add(_pad_for(window), node.input))
    factors = np.prod(window.kernel) / window.counts(picture_size(node.input))
    return b.add(ops.Mul(node.op.activation), pooled, b.constant(factors))


def spread_dilated_kernel(node: Node[ops.TransposeConv2D], b: Rewriter) -> Value | None:
    """Zeros between the weights stand for the dilation."""
    window, (x, weights, *bias) = node.op.window, node.inputs
    if not weights.is_constant:
        return None
    grid = weights.type.quantization
    zeros = grid.broadcast(4)[1] if grid else 0
    spread = np.full(
        (weights.shape[0], *window.reach, weights.shape[3]), zeros, weights.dtype.numpy
    )
    spread[:, :: window.dilation[0], :: window.dilation[1]] = weights.array
    op = replace(node.op, window=replace(window, kernel=window.reach, dilation=(1, 1)))
    return b.add(op, x, b.constant(spread, weights.dtype, grid), *bias, like=node.output.type)


def crop_after_transposed_convolution(node: Node[ops.TransposeConv2D], b: Rewriter) -> Value:
    window, (x, *parameters) = node.op.window.valid(), node.inputs
    (top, _), (left, _) = node.op.window.padding
    ends = (top + node.op.size[0], left + node.op.size[1])
    # Optimized kernels want the input to be what a convolution of the output would give.
    axes = zip(ends, full_size(window, x), window.stride, strict=True)
    lacking = [max(math.ceil((end - size) / stride), 0) for end, size, stride in axes]
    if any(lacking):
        x = b.add(ops.Pad(((0, 0), (0, lacking[0]), (0, lacking[1]), (0, 0))), x)
    op = replace(node.op, window=window, size=full_size(window, x))
    whole = b.add(op, x, *parameters, like=node.output.type)
    return b.add(ops.Slice((Span(), Span(top, ends[0]), Span(left, ends[1]), Span())), whole)
