"""Rewrites that get round QNN's limits, for quantized layers with unsigned activations."""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import DType, Node, Op, Quantization, Rewriter, TensorType, Value
from requant.legalize.elementwise import (
    clamp_by_extremes,
    real_range,
)
from requant.legalize.windows import unreached
from requant.ops.pointwise import is_implied
from requant.passes.layout import reshaped, transposed
from requant.support import diagnostics

_FIXED_AT_16_BITS: dict[type[Op], Quantization] = {
    ops.Logistic: Quantization.per_tensor(2**-16, 0),
    ops.Tanh: Quantization.per_tensor(2**-15, 2**15),
}


_LOG_MARGIN = 2.0


def one(b: Rewriter, like: Value, scale: float = 1.0) -> Value:
    """The code 1, which means `scale`."""
    return b.constant([1] if like.rank else 1, like.dtype, Quantization.per_tensor(scale))


def _spanning(low: float, high: float, dtype: DType) -> Quantization:
    """For a range that holds zero."""
    scale = (high - low) / dtype.highest
    return Quantization.per_tensor(scale, round(-low / scale))


def _by_way_of(node: Node, b: Rewriter, grid: Quantization) -> Value:
    """The layer on `grid`, then times one. ONNX Runtime would merge a bare requantize into it."""
    y = node.output
    result = b.add(node.op, *node.inputs, like=TensorType(y.dtype, (), grid))
    return b.add(ops.Mul(), result, one(b, y), like=y.type)


def transpose_factors(node: Node[ops.BatchMatMul], b: Rewriter) -> Value:
    flags = (node.op.transpose_a, node.op.transpose_b)
    factors = [
        transposed(b, x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if flag else x
        for x, flag in zip(node.inputs, flags, strict=True)
    ]
    return b.add(ops.BatchMatMul(), *factors, like=node.output.type)


def narrow_constant_factor(node: Node[ops.BatchMatMul], b: Rewriter) -> Value:
    x, factor = node.inputs
    diagnostics.note(
        "The HTP multiplies by constant matrices only in 8 bits, so they were narrowed."
    )
    real = ops.real_values(factor)
    grid = _spanning(min(real.min(), -factor.scale), max(real.max(), 0), DType.UINT8)
    narrow = b.constant(grid.quantize(real, DType.UINT8), DType.UINT8, grid)
    return b.add(node.op, x, narrow, like=node.output.type)


def multiply_by_beta(node: Node[ops.Softmax], b: Rewriter) -> Value:
    x, beta = node.input, node.op.beta
    like = replace(x.type, quantization=Quantization.per_tensor(x.scale * beta, x.zero_point))
    scaled = b.add(ops.Mul(), x, one(b, x, beta), like=like)
    return b.add(ops.Softmax(), scaled, like=node.output.type)


def clamp_without_clip(node: Node[ops.Clamp], b: Rewriter) -> Value:
    op, y = node.op, node.output
    if is_implied(op, y):
        return b.add(ops.Quantize(), node.input, like=y.type)
    if op.low == 0 and is_implied(ops.Clamp(high=op.high), y):
        return b.add(ops.RELU, node.input, like=y.type)
    return clamp_by_extremes(node, b)


def leaves_fixed_grid(node: Node) -> bool:
    y = node.output
    return y.dtype.bits == 16 and y.quantization != _FIXED_AT_16_BITS[type(node.op)]


def keep_fixed_grid(node: Node, b: Rewriter) -> Value:
    return _by_way_of(node, b, _FIXED_AT_16_BITS[type(node.op)])


def _logarithms(x: Value) -> list[float]:
    """Those of the least and the greatest positive code."""
    return list(np.log([x.scale, max(real_range(x)[1], x.scale)]))


def might_saturate(node: Node) -> bool:
    (least, most), (low, high) = _logarithms(node.input), real_range(node.output)
    return low >= least - _LOG_MARGIN / 2 or high <= most + _LOG_MARGIN / 2


def widen_logarithm(node: Node, b: Rewriter) -> Value:
    (least, most), dtype = _logarithms(node.input), node.output.dtype
    wide = _spanning(min(least - _LOG_MARGIN, 0), max(most + _LOG_MARGIN, 0), dtype)
    return _by_way_of(node, b, wide)


def divide_by_root(node: Node, b: Rewriter) -> Value:
    x = node.input
    grid = _spanning(0, max(real_range(x)[1], x.scale) ** 0.5, x.dtype)
    root = b.add(ops.Sqrt(), x, like=replace(x.type, quantization=grid))
    return b.add(ops.Div(), one(b, x), root, like=node.output.type)


def is_off_grid(x: Value, y: Value) -> bool:
    return x.is_quantized and (x.dtype, x.quantization) != (y.dtype, y.quantization)


def requantize_first(node: Node, b: Rewriter) -> tuple[Value, ...]:
    y = node.outputs[0]

    def on_grid(x: Value) -> Value:
        if not is_off_grid(x, y):
            return x
        if x.is_constant:
            codes = y.quantization.quantize(ops.real_values(x), y.dtype)
            return b.constant(codes, y.dtype, y.quantization)
        return b.add(ops.Quantize(), x, like=y.type)

    like = [each.type for each in node.outputs]
    return b.add_many(node.op, *map(on_grid, node.inputs), like=like)


def pads_last_axis_and_another(node: Node[ops.Pad]) -> bool:
    *others, last = node.op.amounts or ((0, 0),)
    return node.input.is_quantized and any(last) and any(map(any, others))


def pad_last_axis_apart(node: Node[ops.Pad], b: Rewriter) -> Value:
    """The HTP would merge two plain pads again, so the second works on another shape."""
    (x, *fill), (*others, last) = node.inputs, node.op.amounts
    rows = reshaped(b, b.add(ops.Pad((*others, (0, 0))), x, *fill), (1, -1, x.shape[-1], 1))
    padded = b.add(ops.Pad(((0, 0), (0, 0), last, (0, 0))), rows, *fill)
    return reshaped(b, padded, node.output.shape)


def trimmed_pool(node: Node[ops.AveragePool]) -> ops.AveragePool:
    """The pool with no window along an axis of one pixel, if that gives the same shape."""
    window = node.op.window
    axes = zip(node.input.shape[1:3], window.kernel, window.padding, strict=True)
    rows, columns = ((1, (0, 0)) if n == 1 else (k, padding) for n, k, padding in axes)
    trimmed = replace(window, kernel=(rows[0], columns[0]), padding=(rows[1], columns[1]))
    op = replace(node.op, window=trimmed)
    return op if op.shape(node.input.shape) == node.output.shape else node.op


def reach_whole_result(node: Node[ops.TransposeConv2D], b: Rewriter) -> Value:
    """Zeros carry the kernel to the end of the result."""
    x, *parameters = node.inputs
    rows, columns = (
        -(-gap // stride)
        for gap, stride in zip(unreached(node), node.op.window.stride, strict=True)
    )
    padded = b.add(ops.Pad(((0, 0), (0, rows), (0, columns), (0, 0))), x)
    return b.add(node.op, padded, *parameters, like=node.output.type)


def cast_indices(node: Node[ops.ArgExtreme], b: Rewriter) -> Value:
    wide = b.add(replace(node.op, index_type=DType.INT64), node.input)
    return b.add(ops.Cast(node.op.index_type), wide)
