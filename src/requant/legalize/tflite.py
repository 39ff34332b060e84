"""Rewrites for what the IR can say in one operator and TFLite cannot.

They hold for float and integer graphs alike. None applies where it would change an integer result.
"""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.formats.tflite.builtins import FUSED_ACTIVATIONS
from requant.ir import DType, Node, Quantization, Rewriter, TensorType, Value, rewrite
from requant.ir.rewrite import Replacement
from requant.numerics.windows import Pair, Window
from requant.ops import Span


def picture_size(value: Value) -> Pair:
    return value.shape[1], value.shape[2]


def padding_mode(node: Node) -> str | None:
    """VALID or SAME, if either gives the node's window."""
    window: Window = node.op.window
    large, small = picture_size(node.input), picture_size(node.output)
    if isinstance(node.op, ops.TransposeConv2D):
        large, small = small, large
    for mode, spelled in (("VALID", window.valid()), ("SAME", window.same(large))):
        starts_alike = all(
            a[0] == b[0] for a, b in zip(spelled.padding, window.padding, strict=True)
        )
        if starts_alike and spelled.output_size(large) == small:
            return mode
    return None


def _filled(b: Rewriter, real: float, like: Value) -> Value:
    """A scalar on the grid of `like`."""
    grid, data = like.type.quantization, np.array(real, np.float64)
    if grid:
        data = grid.quantize(data, like.dtype)
    elif like.dtype.is_integer:
        data = np.array(min(max(int(real), like.dtype.lowest), like.dtype.highest))
    return b.constant(data, like.dtype, grid)


def _pad_for(window: Window) -> ops.Pad:
    return ops.Pad(((0, 0), *window.padding, (0, 0)))


def _bounded(b: Rewriter, x: Value, clamp: ops.Clamp) -> Value:
    """`x` clamped by a maximum and a minimum, less those that its integer type implies."""
    for extreme, bound, side in ((ops.Maximum(), clamp.low, 0), (ops.Minimum(), clamp.high, 1)):
        if np.isfinite(bound):
            limit = _filled(b, bound, x)
            if x.dtype.is_float or limit.array != (x.dtype.lowest, x.dtype.highest)[side]:
                x = b.add(extreme, x, limit)
    return x


@rewrite(ops.Weighted, ops.BinaryArithmetic, ops.Pool)
def unfuse_activation(node: Node, b: Rewriter) -> Value | None:
    """Some kernels for plain integers ignore even the activations that TFLite can spell."""
    clamp = node.op.activation
    if clamp in (FUSED_ACTIVATIONS if _holds_reals(node.output) else [ops.UNCLAMPED]):
        return None
    unclamped = replace(node.op, activation=ops.UNCLAMPED)
    return _bounded(b, b.add(unclamped, *node.inputs, like=node.output.type), clamp)


@rewrite(ops.Clamp)
def clamp_by_extremes(node: Node, b: Rewriter) -> Value:
    x = node.input
    if x.type != node.output.type:  # the ReLUs rescale just as a requantize does
        x = b.add(ops.Quantize(), x, like=node.output.type)
    return _bounded(b, x, node.op)


@rewrite(ops.Clamp)
def spell_clamp(node: Node, b: Rewriter) -> Replacement | None:
    """TFLite's other two ReLUs are missing from Micro, and from LiteRT in int16."""
    has_kernel = _holds_reals(node.input) and node.op in (ops.RELU, ops.RELU6)
    return None if has_kernel else clamp_by_extremes.apply(node, b)


def _holds_reals(value: Value) -> bool:
    return value.dtype.is_float or value.is_quantized


@rewrite(ops.Conv2D, ops.DepthwiseConv2D)
def pad_before_convolution(node: Node, b: Rewriter) -> Value | None:
    if padding_mode(node):
        return None
    padded = b.add(_pad_for(node.op.window), node.input)
    op = replace(node.op, window=node.op.window.valid())
    return b.add(op, padded, *node.inputs[1:], like=node.output.type)


@rewrite(ops.MaxPool)
def pad_before_max_pool(node: Node, b: Rewriter) -> Value | None:
    if padding_mode(node):
        return None
    lowest = _filled(b, float(np.finfo(np.float32).min), node.input)
    padded = b.add(_pad_for(node.op.window), node.input, lowest)
    return b.add(replace(node.op, window=node.op.window.valid()), padded)


@rewrite(ops.AveragePool)
def pad_before_average_pool(node: Node, b: Rewriter) -> Value | None:
    """Zeros then count in the average, and a factor for each position takes them out again."""
    if padding_mode(node) or node.input.is_quantized:
        return None
    window: Window = node.op.window
    pooled = b.add(ops.AveragePool(window.valid()), b.add(_pad_for(window), node.input))
    factors = np.prod(window.kernel) / window.counts(picture_size(node.input))
    return b.add(ops.Mul(node.op.activation), pooled, b.constant(factors))


@rewrite(ops.TransposeConv2D)
def spread_dilated_kernel(node: Node, b: Rewriter) -> Value | None:
    """TRANSPOSE_CONV has no dilation, so zeros go between the weights."""
    window, (x, weights, *bias) = node.op.window, node.inputs
    if window.dilation == (1, 1) or not weights.is_constant:
        return None
    grid = weights.type.quantization
    zeros = grid.broadcast(4)[1] if grid else 0
    spread = np.full(
        (weights.shape[0], *window.reach, weights.shape[3]), zeros, weights.dtype.numpy
    )
    spread[:, :: window.dilation[0], :: window.dilation[1]] = weights.array
    op = replace(node.op, window=replace(window, kernel=window.reach, dilation=(1, 1)))
    return b.add(op, x, b.constant(spread, weights.dtype, grid), *bias, like=node.output.type)


@rewrite(ops.TransposeConv2D)
def crop_after_transposed_convolution(node: Node, b: Rewriter) -> Value | None:
    if padding_mode(node):
        return None
    window, (x, *parameters) = node.op.window.valid(), node.inputs
    (top, _), (left, _) = node.op.window.padding
    ends = (top + node.op.size[0], left + node.op.size[1])
    # Optimized kernels want the input to be what a convolution of the output would give.
    lacking = [
        max(steps - n, 0)
        for steps, n in zip(window.output_size(ends), picture_size(x), strict=True)
    ]
    if any(lacking):
        x = b.add(ops.Pad(((0, 0), (0, lacking[0]), (0, lacking[1]), (0, 0))), x)
    axes = zip(picture_size(x), window.stride, window.reach, ends, strict=True)
    rows, columns = (max((n - 1) * stride + reach, end) for n, stride, reach, end in axes)
    op = replace(node.op, window=window, size=(rows, columns))
    whole = b.add(op, x, *parameters, like=node.output.type)
    return b.add(ops.Slice((Span(), Span(top, ends[0]), Span(left, ends[1]), Span())), whole)


@rewrite(ops.FakeQuant)
def quantize_and_dequantize(node: Node, b: Rewriter) -> Value:
    """LiteRT's FAKE_QUANT has neither channels nor narrow ranges."""
    op, x, grid = node.op, node.input, node.op.grid
    dtype = DType.INT8 if op.lowest >= -128 and op.highest <= 127 else DType.INT16
    # The int16 kernels take neither a zero point nor channels.
    is_direct = dtype is DType.INT8 or (grid.axis is None and not grid.zero_point)
    if x.is_constant and is_direct:
        return b.add(ops.Dequantize(), b.constant(op.codes(x.array), dtype, grid))
    for extreme, code in ((ops.Maximum(), op.lowest), (ops.Minimum(), op.highest)):
        if dtype.lowest < code < dtype.highest:
            x = b.add(extreme, x, b.constant(grid.dequantize(np.full((1,) * x.rank, code))))
    if is_direct:
        return _snapped(b, x, TensorType(dtype, (), grid))
    scales, zeros = (b.constant(each, DType.FLOAT32) for each in grid.broadcast(x.rank))
    steps = b.add(ops.Add(), b.add(ops.Div(), x, scales), zeros)
    codes = _snapped(b, steps, TensorType(dtype, (), Quantization.per_tensor(1)))
    return b.add(ops.Mul(), b.add(ops.Sub(), codes, zeros), scales)


def _snapped(b: Rewriter, x: Value, type: TensorType) -> Value:
    return b.add(ops.Dequantize(), b.add(ops.Quantize(), x, like=type))


SPELLING_RULES = (
    unfuse_activation,
    spell_clamp,
    pad_before_convolution,
    pad_before_max_pool,
    pad_before_average_pool,
    spread_dilated_kernel,
    crop_after_transposed_convolution,
)
