"""Convolutions and matrix products: an exact sum, then one rescale."""

import math
from dataclasses import replace

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Node, Shape, Value
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.registry import on_codes, require, require_codes, require_one_scale
from requant.lowering.scaling import checked, multiplier, rescale, scale, to_codes
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding, to_short_multiplier
from requant.numerics.windows import Window

SAFE_IN_INT32 = 2**31 - 2**17

_WEIGHT_TYPES = {
    DType.INT8: (DType.INT8, DType.INT4),
    DType.UINT8: (DType.UINT8,),
    DType.INT16: (DType.INT8, DType.INT4),
}


@on_codes.register(ops.Convolution)
def convolution(
    node: Node[ops.Convolution],
    arithmetic: Arithmetic,
    x: Term,
    weights: Term,
    bias: Term | None = None,
) -> Term:
    require(all(each.is_constant for each in node.inputs[1:]), "its weights must be constant")
    bias = _checked_bias(node, x, bias)
    # Only the old uint8 kernels heed a zero point of the weights.
    weight_zero = _weight_zero(node.inputs[1]) if x.dtype is DType.UINT8 else 0
    product = _with_operands(_convolution_primitive(node.op), node, weight_zero, bias.dtype)
    total = x.apply(product, weights, bias)
    codes = arithmetic.rescale(node, total, _reach(node, bias))
    return arithmetic.activate(codes, node.op.activation, node.output)


@on_codes.register(ops.FullyConnected)
def fully_connected(
    node: Node[ops.FullyConnected],
    arithmetic: Arithmetic,
    x: Term,
    weights: Term,
    bias: Term | None = None,
) -> Term:
    bias = _checked_bias(node, x, bias)
    total = _dense_sums(node, x, weights, bias)
    codes = arithmetic.rescale(node, total, _reach(node, bias))
    return arithmetic.activate(codes, node.op.activation, node.output).reshape(node.output.shape)


@on_codes.register(ops.BatchMatMul)
def batch_matmul(node: Node[ops.BatchMatMul], arithmetic: Arithmetic, a: Term, b: Term) -> Term:
    left, right = node.inputs
    require_codes(left, node.output, types=(DType.INT8, DType.INT16))
    require_codes(right, types=(DType.INT8, left.dtype))
    a = _transposed(a) if node.op.transpose_a else a
    b = _transposed(b) if node.op.transpose_b else b
    accumulator = DType.INT64 if left.dtype is DType.INT16 else DType.INT32
    product = _with_operands(prims.MatMul(), node, right.zero_point, accumulator)
    # Matrices that all meet the same right one are the rows of a single, taller matrix.
    if math.prod(b.shape[:-2]) == 1:
        tall = a.reshape((1, math.prod(a.shape[:-1]), a.shape[-1]))
        total = tall.apply(product, b.reshape((1, *b.shape[-2:])))
    else:
        batch = node.output.shape[:-2]
        total = _stacked(a, batch).apply(product, _stacked(b, batch))
    reach = a.shape[-1] * _span(left) * _span(right)
    return arithmetic.rescale(node, total, reach).reshape(node.output.shape)


def _convolution_primitive(op: ops.Convolution) -> prims.Product:
    if isinstance(op, ops.TransposeConv2D):
        return prims.TransposeConv(op.window, op.size)
    return prims.Conv(op.window) if isinstance(op, ops.Conv2D) else prims.DepthwiseConv(op.window)


def _with_operands(
    product: prims.Product, node: Node, weight_zero: int, accumulator: DType
) -> prims.Product:
    x_zero = node.input.zero_point
    return replace(product, x_zero=x_zero, weight_zero=weight_zero, accumulator=accumulator)


def _dense_sums(node: Node, x: Term, weights: Term, bias: Term) -> Term:
    channels, depth = weights.shape
    rows = node.input.type.size // depth
    weight_zero = 0 if _is_per_channel(node.inputs[1]) else node.inputs[1].zero_point
    if weights.data is None or bias.data is None:
        product = _with_operands(prims.MatMul(), node, weight_zero, bias.dtype)
        columns = _transposed(weights).reshape((1, depth, channels))
        return x.reshape((1, rows, depth)).apply(product, columns) + bias
    product = _with_operands(prims.Conv(Window((1, 1))), node, weight_zero, bias.dtype)
    filters = weights.reshape((channels, 1, 1, depth))
    return x.reshape((1, 1, rows, depth)).apply(product, filters, bias)


def _checked_bias(node: Node[ops.Weighted], x: Term, bias: Term | None) -> Term:
    """The bias, whose type is that of the sums, once all the operands have proved to fit."""
    weights = node.inputs[1]
    require_codes(node.input, node.output)
    fits = weights.dtype in _WEIGHT_TYPES[x.dtype]
    require(fits, f"no runtime has a kernel for {x.dtype} with {weights.dtype} weights")
    require(weights.is_quantized, "its weights have no scale")
    if _is_per_channel(weights):
        fits = weights.quantization.axis == node.op.channel_axis
        require(fits, "its weights' scales do not run along the output channels")
    allowed = (DType.INT64, DType.INT32) if x.dtype is DType.INT16 else (DType.INT32,)
    if bias is None:
        return x.constant(np.zeros(node.output.shape[-1]), allowed[0])
    require(bias.dtype in allowed, f"no runtime has a kernel for {x.dtype} with {bias.dtype} bias")
    return bias


def _is_per_channel(weights: Value) -> bool:
    return len(weights.quantization.scales) > 1


def _weight_zero(weights: Value) -> int:
    require_one_scale(weights)
    return weights.zero_point


def sum_ratio(node: Node) -> Array:
    """Input scale times weight scale over output scale, for each channel or for all."""
    products = node.input.scale * np.squeeze(node.inputs[1].quantization.scales)
    return checked(products / node.output.scale)


def _span(factor: Value) -> float:
    """The furthest that a code lies from a zero point."""
    return 2.0 ** (15 if factor.dtype is DType.INT16 else 8)


def _reach(node: Node[ops.Weighted], bias: Term) -> float:
    """A bound on the size of the sums."""
    x, weights = node.inputs[:2]
    depth = weights.type.size // weights.shape[node.op.channel_axis]
    largest_bias = math.inf if bias.data is None else np.abs(bias.data, dtype=np.float64).max()
    return float(depth * _span(x) * _span(weights) + largest_bias)


def rescale_in_fixed_point(
    node: Node, sums: Term, reach: float, *, wraps_wide_sums: bool = True
) -> Term:
    """TFLite's policy. 32-bit sums round twice; 64-bit ones take a 16-bit multiplier, and once."""
    ratio, output = sum_ratio(node), node.output
    if sums.dtype is DType.INT32:
        return scale(sums, multiplier(ratio), output, reach=reach)
    by = to_short_multiplier(checked(ratio, limit=2**14 - 1))
    if not wraps_wide_sums or reach * ratio.max() < SAFE_IN_INT32:
        return rescale(sums, by, prims.Rescale(Rounding.SINGLE, output.dtype))
    # The kernel drops the upper half of the result before it clamps.
    return to_codes((sums * by.factor).shift_ties_up(by.shift).to(DType.INT32), output)


def _transposed(x: Term) -> Term:
    rank = len(x.shape)
    return x.transpose((*range(rank - 2), rank - 1, rank - 2))


def _stacked(x: Term, batch: Shape) -> Term:
    matrix = x.shape[-2:]
    return x.broadcast((*batch, *matrix)).reshape((math.prod(batch), *matrix))
