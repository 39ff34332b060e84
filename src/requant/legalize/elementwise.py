"""Cures for clamps, fused activations and other layers that work value by value."""

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import DType, Node, Quantization, Rewriter, TensorType, Value


def real_range(x: Value) -> tuple[float, float]:
    """What the lowest and the highest code mean."""
    low, high = x.quantization.dequantize(np.array([x.dtype.lowest, x.dtype.highest])).tolist()
    return low, high


def separate_activation(node: Node[ops.Activated], b: Rewriter) -> Value:
    unclamped = replace(node.op, activation=ops.UNCLAMPED)
    return b.add(node.op.activation, b.add(unclamped, *node.inputs, like=node.output.type))


def subtract_and_square(node: Node, b: Rewriter) -> Value:
    """The difference is rounded too, on the finest grid that reaches every result."""
    y = node.output
    (a_low, a_high), (b_low, b_high) = map(real_range, node.inputs)
    widest = min(max(a_high - b_low, b_high - a_low), math.sqrt(real_range(y)[1]))
    half = 2 ** (y.dtype.bits - 1)
    grid = Quantization.per_tensor(max(widest, y.scale) / (half - 1), y.dtype.lowest + half)
    difference = b.add(ops.Sub(), *node.inputs, like=replace(y.type, quantization=grid))
    return b.add(ops.Square(), difference, like=y.type)


def scalar_like(b: Rewriter, real: float, like: Value) -> Value:
    """A scalar on the grid of `like`."""
    grid, data = like.type.quantization, np.array(real, np.float64)
    if grid:
        data = grid.quantize(data, like.dtype)
    elif like.dtype.is_integer:
        data = np.array(min(max(int(real), like.dtype.lowest), like.dtype.highest))
    return b.constant(data, like.dtype, grid)


def _bounded(b: Rewriter, x: Value, clamp: ops.Clamp) -> Value:
    """`x` clamped by a maximum and a minimum, less those that its integer type implies."""
    for extreme, bound, side in ((ops.Maximum(), clamp.low, 0), (ops.Minimum(), clamp.high, 1)):
        if np.isfinite(bound):
            limit = scalar_like(b, bound, x)
            if x.dtype.is_float or limit.array != (x.dtype.lowest, x.dtype.highest)[side]:
                x = b.add(extreme, x, limit)
    return x


def activation_by_extremes(node: Node[ops.Activated], b: Rewriter) -> Value:
    unclamped = replace(node.op, activation=ops.UNCLAMPED)
    return _bounded(b, b.add(unclamped, *node.inputs, like=node.output.type), node.op.activation)


def clamp_by_extremes(node: Node[ops.Clamp], b: Rewriter) -> Value:
    x = node.input
    if x.type != node.output.type:  # the ReLUs rescale just as a requantize does
        x = b.add(ops.Quantize(), x, like=node.output.type)
    return _bounded(b, x, node.op)


def quantize_and_dequantize(node: Node[ops.FakeQuant], b: Rewriter) -> Value:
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
