"""Rewrites of a quantized layer that several targets need. Each target says when they apply."""

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Node, Quantization, Rewriter, Value
from requant.numerics.windows import Pair, Window


def real_range(x: Value) -> tuple[float, float]:
    """What the lowest and the highest code mean."""
    low, high = x.quantization.dequantize(np.array([x.dtype.lowest, x.dtype.highest])).tolist()
    return low, high


def unreached(node: Node) -> Pair:
    """How many rows and columns of a transposed convolution's result lie beyond its kernel."""
    window: Window = node.op.window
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


def separate_activation(node: Node, b: Rewriter) -> Value:
    unclamped = replace(node.op, activation=ops.UNCLAMPED)
    return b.add(node.op.activation, b.add(unclamped, *node.inputs, like=node.output.type))


def gather_pixels(node: Node, b: Rewriter) -> Value:
    """Nearest pixels by index, unless a resize without flags chooses the same ones."""
    op: ops.ResizeNearest = node.op
    plain, x, like = ops.ResizeNearest(op.size), node.input, node.output.type
    axes = list(zip(x.shape[1:3], op.size, strict=True))
    if all(np.array_equal(op.sources(*axis), plain.sources(*axis)) for axis in axes):
        return b.add(plain, x, like=like)
    rows, columns = (b.constant(op.sources(*axis)) for axis in axes)
    return b.add(ops.Gather(2), b.add(ops.Gather(1), x, rows), columns, like=like)


def subtract_and_square(node: Node, b: Rewriter) -> Value:
    """The difference is rounded too, on the finest grid that reaches every result."""
    y = node.output
    (a_low, a_high), (b_low, b_high) = map(real_range, node.inputs)
    widest = min(max(a_high - b_low, b_high - a_low), math.sqrt(real_range(y)[1]))
    half = 2 ** (y.dtype.bits - 1)
    grid = Quantization.per_tensor(max(widest, y.scale) / (half - 1), y.dtype.lowest + half)
    difference = b.add(ops.Sub(), *node.inputs, like=replace(y.type, quantization=grid))
    return b.add(ops.Square(), difference, like=y.type)
