"""Rewrites for what the IR says in one operator, and ONNX or the provider cannot.

They expect quantized layers with unsigned activations. Each fault that they avoid was seen on the
HTP emulator.
"""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import DType, Graph, Node, Quantization, Rewriter, TensorType, Value, rewrite
from requant.ir.rewrite import Replacement
from requant.legalize.movement import (
    batch_to_space_by_transpose,
    broadcast_before_prelu,
    mirror_pad_by_concat,
    space_to_batch_by_transpose,
)
from requant.legalize.quantized import (
    gather_pixels,
    real_range,
    separate_activation,
    subtract_and_square,
    unreached,
)
from requant.legalize.tflite import clamp_by_extremes, spread_dilated_kernel
from requant.numerics.windows import Window
from requant.ops.pointwise import is_implied
from requant.passes.layout import reshaped, transposed
from requant.support import diagnostics

_FIXED_AT_16_BITS = {
    ops.Logistic: Quantization.per_tensor(2**-16, 0),
    ops.Tanh: Quantization.per_tensor(2**-15, 2**15),
}
_LOG_MARGIN = 2.0


def _one(b: Rewriter, like: Value, scale: float = 1.0) -> Value:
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
    return b.add(ops.Mul(), result, _one(b, y), like=y.type)


@rewrite(ops.Weighted, ops.BinaryArithmetic, ops.Pool)
def unfuse_activation(node: Node, b: Rewriter) -> Value | None:
    return None if is_implied(node.op.activation, node.output) else separate_activation(node, b)


@rewrite(ops.FullyConnected)
def flatten_rows(node: Node, b: Rewriter) -> Value | None:
    x, weights, *bias = node.inputs
    if x.shape[1:] == weights.shape[1:]:
        return None
    rows = reshaped(b, x, (-1, weights.shape[1]))
    product = b.add(replace(node.op, keep_dims=False), rows, weights, *bias, like=node.output.type)
    return reshaped(b, product, node.output.shape)


@rewrite(ops.BatchMatMul)
def transpose_factors(node: Node, b: Rewriter) -> Value | None:
    flags = (node.op.transpose_a, node.op.transpose_b)
    if not any(flags):
        return None
    factors = [
        transposed(b, x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if flag else x
        for x, flag in zip(node.inputs, flags, strict=True)
    ]
    return b.add(ops.BatchMatMul(), *factors, like=node.output.type)


@rewrite(ops.BatchMatMul)
def narrow_constant_factor(node: Node, b: Rewriter) -> Value | None:
    x, factor = node.inputs
    if not factor.is_constant or factor.dtype.bits == 8:
        return None
    diagnostics.note(
        "The HTP multiplies by constant matrices only in 8 bits, so they were narrowed."
    )
    real = ops.real_values(factor)
    grid = _spanning(min(real.min(), -factor.scale), max(real.max(), 0), DType.UINT8)
    narrow = b.constant(grid.quantize(real, DType.UINT8), DType.UINT8, grid)
    return b.add(node.op, x, narrow, like=node.output.type)


@rewrite(ops.Softmax)
def multiply_by_beta(node: Node, b: Rewriter) -> Value | None:
    x, beta = node.input, node.op.beta
    if beta == 1:
        return None
    like = replace(x.type, quantization=Quantization.per_tensor(x.scale * beta, x.zero_point))
    scaled = b.add(ops.Mul(), x, _one(b, x, beta), like=like)
    return b.add(ops.Softmax(), scaled, like=node.output.type)


@rewrite(ops.Clamp)
def spell_clamp(node: Node, b: Rewriter) -> Replacement | None:
    """The provider drops a Clip that follows another layer, whether or not it clips anything."""
    op, y = node.op, node.output
    if is_implied(op, y):
        return b.add(ops.Quantize(), node.input, like=y.type)
    if op == ops.RELU:
        return None
    if op.low == 0 and is_implied(ops.Clamp(high=op.high), y):
        return b.add(ops.RELU, node.input, like=y.type)
    return clamp_by_extremes.apply(node, b)


@rewrite(ops.Logistic, ops.Tanh)
def keep_fixed_grid(node: Node, b: Rewriter) -> Value | None:
    """At 16 bits the HTP writes on its own grid, whatever the model says."""
    y, grid = node.output, _FIXED_AT_16_BITS[type(node.op)]
    return _by_way_of(node, b, grid) if y.dtype.bits == 16 and y.quantization != grid else None


@rewrite(ops.Log)
def widen_logarithm(node: Node, b: Rewriter) -> Value | None:
    """At 16 bits a logarithm wraps round where it should saturate, so it must never have to."""
    x, y = node.input, node.output
    ends = np.log([x.scale, max(real_range(x)[1], x.scale)])
    low, high = real_range(y)
    if y.dtype.bits != 16 or (low < ends[0] - _LOG_MARGIN / 2 and high > ends[1] + _LOG_MARGIN / 2):
        return None
    wide = _spanning(min(ends[0] - _LOG_MARGIN, 0), max(ends[1] + _LOG_MARGIN, 0), y.dtype)
    return _by_way_of(node, b, wide)


@rewrite(ops.Rsqrt)
def divide_by_root(node: Node, b: Rewriter) -> Value:
    x = node.input
    grid = _spanning(0, max(real_range(x)[1], x.scale) ** 0.5, x.dtype)
    root = b.add(ops.Sqrt(), x, like=replace(x.type, quantization=grid))
    return b.add(ops.Div(), _one(b, x), root, like=node.output.type)


@rewrite(ops.Movement, ops.Resize, ops.Select, ops.ReduceMin, ops.ReduceMax)
def requantize_first(node: Node, b: Rewriter) -> tuple[Value, ...] | None:
    """These copy codes."""
    y = node.outputs[0]

    def on_grid(x: Value) -> Value:
        if not x.is_quantized or (x.dtype, x.quantization) == (y.dtype, y.quantization):
            return x
        if x.is_constant:
            codes = y.quantization.quantize(ops.real_values(x), y.dtype)
            return b.constant(codes, y.dtype, y.quantization)
        return b.add(ops.Quantize(), x, like=y.type)

    operands = tuple(map(on_grid, node.inputs))
    like = [each.type for each in node.outputs]
    return None if operands == node.inputs else b.add_many(node.op, *operands, like=like)


@rewrite(ops.Pad)
def pad_last_axis_apart(node: Node, b: Rewriter) -> Value | None:
    """The HTP can fill with code 0 when it pads the last axis together with another.

    It would merge two plain pads again, so the second works on another shape.
    """
    (x, *fill), (*others, last) = node.inputs, node.op.amounts or ((0, 0),)
    if not any(last) or not any(map(any, others)) or not x.is_quantized:
        return None
    rows = reshaped(b, b.add(ops.Pad((*others, (0, 0))), x, *fill), (1, -1, x.shape[-1], 1))
    padded = b.add(ops.Pad(((0, 0), (0, 0), last, (0, 0))), rows, *fill)
    return reshaped(b, padded, node.output.shape)


@rewrite(ops.AveragePool)
def trim_window(node: Node, b: Rewriter) -> Value | None:
    """At 16 bits the HTP counts the padding along an axis of one pixel."""
    window: Window = node.op.window
    axes = zip(node.input.shape[1:3], window.kernel, window.padding, strict=True)
    rows, columns = ((1, (0, 0)) if n == 1 else (k, padding) for n, k, padding in axes)
    trimmed = replace(window, kernel=(rows[0], columns[0]), padding=(rows[1], columns[1]))
    op = replace(node.op, window=trimmed)
    if trimmed == window or op.shape(node.input.shape) != node.output.shape:
        return None
    return b.add(op, node.input, like=node.output.type)


@rewrite(ops.TransposeConv2D)
def reach_whole_result(node: Node, b: Rewriter) -> Value | None:
    """The HTP gets ONNX's output_padding wrong, so zeros carry the kernel to the end instead."""
    x, *parameters = node.inputs
    rows, columns = (
        -(-gap // stride)
        for gap, stride in zip(unreached(node), node.op.window.stride, strict=True)
    )
    if not rows and not columns:
        return None
    padded = b.add(ops.Pad(((0, 0), (0, rows), (0, columns), (0, 0))), x)
    return b.add(node.op, padded, *parameters, like=node.output.type)


@rewrite(ops.MirrorPad)
def spell_mirror_pad(node: Node, b: Rewriter) -> Replacement | None:
    """ONNX mirrors only without repeating the edge."""
    return mirror_pad_by_concat.apply(node, b) if node.op.repeat_edge else None


@rewrite(ops.ResizeNearest)
def spell_nearest(node: Node, b: Rewriter) -> Value | None:
    return gather_pixels(node, b) if node.op.half_pixel or node.op.align_corners else None


@rewrite(ops.ArgExtreme)
def narrow_indices(node: Node, b: Rewriter) -> Value | None:
    if node.op.index_type is DType.INT64:
        return None
    wide = b.add(replace(node.op, index_type=DType.INT64), node.input)
    return b.add(ops.Cast(node.op.index_type), wide)


def compute_every_output(graph: Graph) -> Graph:
    """The provider takes no Identity on codes, so an output that merely repeats is times one."""
    b = Rewriter(graph)
    b.inputs, b.nodes = dict(graph.inputs), list(graph.nodes)
    outputs, claimed = {}, set()
    for port, y in graph.outputs.items():
        b.begin(port)
        repeats = y.is_quantized and (y.producer is None or y in claimed)
        outputs[port] = b.add(ops.Mul(), y, _one(b, y)) if repeats else y
        claimed.add(y)
    return b.finish(outputs, name=graph.name)


SPELLING_RULES = (
    unfuse_activation,
    spell_clamp,
    spread_dilated_kernel,
    flatten_rows,
    transpose_factors,
    narrow_constant_factor,
    multiply_by_beta,
    keep_fixed_grid,
    widen_logarithm,
    divide_by_root,
    rewrite(ops.SquaredDifference)(subtract_and_square),
    broadcast_before_prelu,
    requantize_first,
    pad_last_axis_apart,
    trim_window,
    reach_whole_result,
    spell_mirror_pad,
    spell_nearest,
    space_to_batch_by_transpose,
    batch_to_space_by_transpose,
    narrow_indices,
)
