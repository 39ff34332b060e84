"""Fusing float operators into the convolutions, pools and arithmetic beside them."""

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Node, Rewriter, ShapeError, Value, rewrite
from requant.numerics.windows import Pair
from requant.passes.layout.permutations import reshaped, stored_weights, transposed
from requant.passes.matching import fusable, is_float, made_by, scalar, variable_and_constant

_SENTINEL = -1e38  # at or below it, a pad's fill stands for minus infinity


def _in_turn(first: ops.Clamp, second: ops.Clamp) -> ops.Clamp:
    """One clamp that does what the two do in turn."""
    low, high = (min(max(bound, second.low), second.high) for bound in (first.low, first.high))
    return ops.Clamp(low, high)


@rewrite(ops.Minimum, ops.Maximum)
def extreme_to_clamp(node: Node, b: Rewriter) -> Value | None:
    if not is_float(node) or not (operands := variable_and_constant(node)):
        return None
    x, bound = operands[0], scalar(operands[1])
    if bound is None:
        return None
    clamp = ops.Clamp(low=bound) if isinstance(node.op, ops.Maximum) else ops.Clamp(high=bound)
    return b.add(clamp, x)


@rewrite(ops.Clamp)
def fuse_clamp(node: Node, b: Rewriter) -> Value | None:
    if node.op == ops.UNCLAMPED and is_float(node):
        return node.input
    if earlier := fusable(node.input, b, ops.Clamp):
        return b.add(_in_turn(earlier.op, node.op), earlier.input)
    if not (layer := fusable(node.input, b, ops.Activated)):
        return None
    b.layer = layer.layer
    activation = _in_turn(layer.op.activation, node.op)
    return b.add(replace(layer.op, activation=activation), *layer.inputs)


@rewrite(ops.Clamp, ops.BinaryArithmetic)
def move_above_reshape(node: Node, b: Rewriter) -> Value | None:
    """A one-dimensional convolution has a reshape between it and its bias and activation."""
    x, *constants = sorted(node.inputs, key=lambda value: value.is_constant)
    reshape = fusable(x, b, ops.Reshape)
    if not reshape or not fusable(reshape.input, b, ops.Weighted) or x.shape != node.output.shape:
        return None
    channels = reshape.input.shape[-1:]
    moved = {x: reshape.input}
    for constant in constants:
        is_per_channel = (constant.type.size,) == constant.shape[-1:] == x.shape[-1:] == channels
        if not constant.is_constant or not (is_per_channel or constant.type.size == 1):
            return None
        moved[constant] = b.constant(constant.array.ravel())
    if len(moved) < len(node.inputs):
        return None
    return b.add(reshape.op, b.add(node.op, *(moved[value] for value in node.inputs)))


@rewrite(ops.Conv2D, ops.DepthwiseConv2D, ops.MaxPool)
def fuse_pad(node: Node[ops.Windowed], b: Rewriter) -> Value | None:
    if not (pad := fusable(node.input, b, ops.Pad)) or not is_float(node):
        return None
    fill = scalar(pad.inputs[1]) if len(pad.inputs) == 2 else 0
    if fill is None:
        return None
    is_neutral = fill <= _SENTINEL if isinstance(node.op, ops.Pool) else fill == 0
    batch, rows, columns, channels = pad.op.amounts
    if not is_neutral or any(batch + channels):
        return None
    window = node.op.window
    padding = (_sum(window.padding[0], rows), _sum(window.padding[1], columns))
    op, inputs = replace(node.op, window=replace(window, padding=padding)), node.inputs[1:]
    try:
        op.shapes(pad.input.shape, *(value.shape for value in inputs))
    except ShapeError:  # a pool's window would see nothing but padding
        return None
    return b.add(op, pad.input, *inputs)


def _sum(one: Pair, other: Pair) -> Pair:
    return one[0] + other[0], one[1] + other[1]


@rewrite(ops.BatchToSpace)
def fuse_dilation(node: Node, b: Rewriter) -> Value | None:
    """TensorFlow spells a dilated convolution as a plain one between two batch shuffles."""
    conv = fusable(node.input, b, ops.Conv2D, ops.DepthwiseConv2D)
    shuffle = made_by(conv.input, ops.SpaceToBatch) if conv else None
    if not conv or not shuffle or shuffle.op.block != node.op.block:
        return None
    window = conv.op.window
    block = np.array(node.op.block)
    padding = np.array(shuffle.op.margins) + block[:, None] * window.padding - node.op.margins
    if window.stride != (1, 1) or padding.min() < 0:
        return None
    rows, columns = (block * window.dilation).tolist()
    (top, bottom), (left, right) = padding.tolist()
    dilated = replace(window, dilation=(rows, columns), padding=((top, bottom), (left, right)))
    b.layer = conv.layer
    return b.add(replace(conv.op, window=dilated), shuffle.input, *conv.inputs[1:])


@rewrite(ops.BatchShuffle)
def shuffle_sequence_as_picture(node: Node, b: Rewriter) -> Value | None:
    """As one row, which is how the one-dimensional convolution beside it takes the sequence."""
    if node.input.rank != 3 or not is_float(node):
        return None
    batch, length, channels = node.input.shape
    row = b.add(ops.Reshape((batch, 1, length, channels)), node.input)
    op = replace(node.op, block=(1, *node.op.block), margins=((0, 0), *node.op.margins))
    return b.add(ops.Reshape(node.output.shape), b.add(op, row))


@rewrite(ops.BatchMatMul)
def matmul_to_fully_connected(node: Node, b: Rewriter) -> Value | None:
    """A constant matrix is weights: it can have a scale for each column, and a bias after it."""
    x, matrix = node.inputs
    is_one_matrix = math.prod(matrix.shape[:-2]) == 1 and matrix.rank <= x.rank and matrix.type.size
    if node.op.transpose_a or not (is_float(node) and stored_weights(matrix) and is_one_matrix):
        return None
    weights = reshaped(b, matrix, matrix.shape[-2:])
    weights = weights if node.op.transpose_b else transposed(b, weights, (1, 0))
    return b.add(ops.FullyConnected(keep_dims=x.rank > 2), x, weights)


FUSION_RULES = (
    extreme_to_clamp,
    fuse_clamp,
    move_above_reshape,
    fuse_pad,
    fuse_dilation,
    shuffle_sequence_as_picture,
    matmul_to_fully_connected,
)
