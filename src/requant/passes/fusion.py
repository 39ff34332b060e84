"""Fusing clamps, pads and arithmetic with constants into the float layers beside them."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import Array, Node, Rewriter, ShapeError, Value, rewrite
from requant.numerics.windows import Pair
from requant.passes.fake_quant import scale_trained_weights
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
def fuse_clamp(node: Node[ops.Clamp], b: Rewriter) -> Value | None:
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
def fuse_dilation(node: Node[ops.BatchToSpace], b: Rewriter) -> Value | None:
    """TensorFlow writes a dilated convolution as a plain one between two batch shuffles."""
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
def shuffle_sequence_as_picture(node: Node[ops.BatchShuffle], b: Rewriter) -> Value | None:
    """As one row, which is how the one-dimensional convolution beside it takes the sequence."""
    if node.input.rank != 3 or not is_float(node):
        return None
    batch, length, channels = node.input.shape
    row = b.add(ops.Reshape((batch, 1, length, channels)), node.input)
    op = replace(node.op, block=(1, *node.op.block), margins=((0, 0), *node.op.margins))
    return b.add(ops.Reshape(node.output.shape), b.add(op, row))


@rewrite(ops.BatchMatMul)
def matmul_to_fully_connected(node: Node[ops.BatchMatMul], b: Rewriter) -> Value | None:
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


_AFFINE_OPS = (ops.BinaryArithmetic, ops.Neg)
_ONE, _ZERO = np.ones(()), np.zeros(())


class Affine(NamedTuple):
    """activation(x * factor + offset)"""

    x: Value
    factor: Array = _ONE
    offset: Array = _ZERO
    activation: ops.Clamp = ops.UNCLAMPED

    def after(self, inner: "Affine") -> "Affine":
        offset = inner.offset * self.factor + self.offset
        return Affine(inner.x, inner.factor * self.factor, offset, self.activation)

    def steps(self) -> list[tuple[type[ops.BinaryArithmetic], Array]]:
        """The operators and constants that it takes."""
        steps = [(ops.Mul, self.factor, 1), (ops.Add, self.offset, 0)]
        return [(op, data) for op, data, neutral in steps if (np.float32(data) != neutral).any()]

    def build(self, b: Rewriter) -> Value:
        x, steps = self.x, self.steps()
        for index, (op, data) in enumerate(steps, start=1):
            activation = self.activation if index == len(steps) else ops.UNCLAMPED
            x = b.add(op(activation), x, b.constant(data))
        return x if steps or self.activation == ops.UNCLAMPED else b.add(self.activation, x)


def as_affine(node: Node | None) -> Affine | None:
    if node is None or not isinstance(node.op, _AFFINE_OPS) or not is_float(node):
        return None
    if isinstance(node.op, ops.Neg):
        return Affine(node.input, factor=-_ONE)
    if not (operands := variable_and_constant(node)):
        return None
    x, data = operands[0], operands[1].array.astype(np.float64)
    if not (data.size and np.isfinite(data).all()):
        return None
    activation = ops.activation_of(node)
    match node.op, x is node.input:
        case ops.Add(), _:
            return Affine(x, _ONE, data, activation)
        case ops.Mul(), _:
            return Affine(x, data, _ZERO, activation)
        case ops.Sub(), True:
            return Affine(x, _ONE, -data, activation)
        case ops.Sub(), False:
            return Affine(x, -_ONE, data, activation)
        case ops.Div(), True if data.all() and _fits_float32(1 / data):
            return Affine(x, 1 / data, _ZERO, activation)
    return None


def _fits_float32(*arrays: Array) -> bool:
    return all(np.abs(array).max() <= np.finfo(np.float32).max for array in arrays)


@rewrite(*_AFFINE_OPS)
def fold_into_weights(node: Node, b: Rewriter) -> Value | None:
    affine = as_affine(node)
    layer = fusable(affine.x, b, ops.Weighted) if affine else None
    if not affine or not layer or layer.op.activation != ops.UNCLAMPED:
        return None
    (x, weights, *bias), channels = layer.inputs, layer.output.shape[-1]
    factors, offsets = (per_channel(data, channels) for data in (affine.factor, affine.offset))
    if factors is None or offsets is None or not all(value.is_constant for value in bias):
        return None
    offsets = offsets + factors * bias[0].array if bias else offsets
    scaled = _scaled_weights(b, weights, factors, layer.op.channel_axis)
    if scaled is None or not _fits_float32(offsets):
        return None
    b.layer = layer.layer
    op = replace(layer.op, activation=affine.activation)
    return b.add(op, x, scaled, b.constant(offsets, name=f"{layer.layer}/bias"))


def per_channel(data: Array, channels: int) -> Array | None:
    """One value for each index of the last axis, if `data` varies along no other."""
    rows = data.reshape(-1, data.shape[-1] if data.ndim else 1)
    return np.broadcast_to(rows[0], channels) if (rows == rows[0]).all() else None


def _scaled_weights(b: Rewriter, weights: Value, factors: Array, axis: int) -> Value | None:
    if (factors == 1).all():
        return weights
    if not weights.is_constant:
        return scale_trained_weights(b, weights, factors, axis)
    scaled = weights.array * factors.reshape([-1 if a == axis else 1 for a in range(weights.rank)])
    return b.constant(scaled, name=weights.name) if _fits_float32(scaled) else None


@rewrite(ops.Weighted)
def absorb_input_factor(node: Node, b: Rewriter) -> Value | None:
    """Only one factor for all channels: several would leave the weights harder to quantize."""
    x, weights, *bias = node.inputs
    source, factor = without_factor(x)
    if source is x or not (is_float(node) and b.is_used_once(x) and weights.is_constant):
        return None
    scaled = _scaled_weights(b, weights, np.array([factor]), axis=0)
    return scaled and b.add(node.op, source, scaled, *bias)


@rewrite(*_AFFINE_OPS)
def shorten_chain(node: Node, b: Rewriter) -> Value | None:
    """Any run of these is at most a multiplication and an addition."""
    if not (affine := as_affine(node)):
        return None
    length = 1
    while len(affine.steps()) >= length:
        inner = as_affine(fusable(affine.x, b, *_AFFINE_OPS))
        if not inner or inner.activation != ops.UNCLAMPED or not _is_compact(affine, inner):
            return None
        affine, length = affine.after(inner), length + 1
    return affine.build(b) if _fits_float32(affine.factor, affine.offset) else None


def _is_compact(outer: Affine, inner: Affine) -> bool:
    """Whether merging them needs no larger constant than they have."""
    shapes = [data.shape for each in (outer, inner) for data in (each.factor, each.offset)]
    return math.prod(np.broadcast_shapes(*shapes)) == max(map(math.prod, shapes))


def without_factor(value: Value) -> tuple[Value, float]:
    """`value` as another value times a number."""
    affine = as_affine(value.producer)
    if not affine or affine.activation != ops.UNCLAMPED:
        return value, 1.0
    is_number = affine.factor.size == 1 and not affine.offset.any()
    return (affine.x, affine.factor.item()) if is_number else (value, 1.0)


@rewrite(ops.Div)
def multiply_by_reciprocal(node: Node, b: Rewriter) -> Value | None:
    affine = as_affine(node)
    return affine.build(b) if affine else None


AFFINE_RULES = (
    fold_into_weights,
    absorb_input_factor,
    shorten_chain,
    multiply_by_reciprocal,
)
