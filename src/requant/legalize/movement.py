"""Operators that move or pick values, from simpler ones. These hold for codes as for floats."""

import math

import numpy as np

from requant import ops
from requant.ir import Builder, DType, Node, Rewriter, Shape, Value, rewrite
from requant.numerics.windows import Window
from requant.ops import Span
from requant.ops.shapes import with_length
from requant.passes.layout.permutations import cheaply_transposed
from requant.passes.movement import span_of


def around(shape: Shape, axis: int) -> Shape:
    """`shape` in three dimensions: before the axis, along it, and after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _shuffled(b: Builder, x: Value, shuffle: ops.Shuffle) -> Value:
    split = b.add(ops.Reshape(shuffle.split), x)
    return b.add(ops.Reshape(shuffle.merged), cheaply_transposed(b, split, shuffle.order))


@rewrite(ops.DepthShuffle)
def depth_shuffle_by_transpose(node: Node[ops.DepthShuffle], b: Rewriter) -> Value:
    return _shuffled(b, node.input, node.op.shuffle(node.input.shape))


@rewrite(ops.SpaceToBatch)
def space_to_batch_by_transpose(node: Node[ops.SpaceToBatch], b: Rewriter) -> Value:
    padded = b.add(ops.Pad(node.op.amounts), node.input)
    return _shuffled(b, padded, node.op.shuffle(padded.shape))


@rewrite(ops.BatchToSpace)
def batch_to_space_by_transpose(node: Node[ops.BatchToSpace], b: Rewriter) -> Value:
    whole = _shuffled(b, node.input, node.op.shuffle(node.input.shape))
    spans = tuple(Span(before or None, -after or None) for before, after in node.op.amounts)
    return b.add(ops.Slice(spans), whole)


@rewrite(ops.Tile)
def tile_by_broadcast(node: Node[ops.Tile], b: Rewriter) -> Value:
    x = node.input
    for axis, times in enumerate(node.op.repeats):
        if times != 1:
            before, length, after = around(x.shape, axis)
            rows = b.add(ops.Reshape((before, 1, length * after)), x)
            repeated = b.add(ops.Broadcast((1, times, 1)), rows)
            x = b.add(ops.Reshape(with_length(x.shape, axis, length * times)), repeated)
    return x


@rewrite(ops.MirrorPad)
def mirror_pad_by_concat(node: Node[ops.MirrorPad], b: Rewriter) -> Value:
    x, edge = node.input, 0 if node.op.repeat_edge else 1
    for axis, (before, after) in enumerate(node.op.amounts):
        length = x.shape[axis]
        margins = (range(edge, edge + before), range(length - edge - after, length - edge))
        first, last = (
            [b.add(ops.Slice.along(axis, span_of(margin[::-1]), x.rank), x)] if margin else []
            for margin in margins
        )
        if first or last:
            x = b.add(ops.Concat(axis), *first, x, *last)
    return x


def pad_by_concat(b: Builder, pad: Node[ops.Pad]) -> Value:
    """For a constant fill."""
    x, *fill = pad.inputs
    code = fill[0].array.item() if fill else x.zero_point if x.is_quantized else 0
    for axis, amounts in enumerate(pad.op.amounts):
        blocks = (np.full(with_length(x.shape, axis, n), code) for n in amounts)
        before, after = (b.constant(each, x.dtype, x.type.quantization) for each in blocks)
        if any(amounts):
            x = b.add(ops.Concat(axis), *(part for part in (before, x, after) if part.type.size))
    return x


def pooled_maximum(b: Builder, x: Value, reduction: ops.Reduction) -> Value:
    shape = reduction.shape(x.shape)
    for axis in reduction.axes:
        before, length, after = around(x.shape, axis)
        column = b.add(ops.Reshape((before, length, 1, after)), x)
        pooled = b.add(ops.MaxPool(Window((length, 1))), column)
        x = b.add(ops.Reshape(with_length(x.shape, axis, 1)), pooled)
    return b.add(ops.Reshape(shape), x)


@rewrite(ops.ReduceMax)
def reduce_max_by_pool(node: Node[ops.ReduceMax], b: Rewriter) -> Value:
    return pooled_maximum(b, node.input, node.op)


@rewrite(ops.Prelu)
def broadcast_before_prelu(node: Node[ops.Prelu], b: Rewriter) -> Value | None:
    x, slopes = node.inputs
    if x.shape == node.output.shape:
        return None
    return b.add(node.op, b.add(ops.Broadcast(node.output.shape), x), slopes, like=node.output.type)


@rewrite(ops.Select)
def select_indices_by_arithmetic(node: Node, b: Rewriter) -> Value | None:
    """Keras wraps an embedding's negative indices with a select."""
    if_true, if_false, condition = node.inputs
    if if_true.dtype is not DType.INT32 or if_true.is_quantized:
        return None
    gap = b.add(ops.Sub(), if_true, if_false)
    is_true = b.add(ops.Cast(DType.INT32), condition)
    return b.add(ops.Add(), if_false, b.add(ops.Mul(), gap, is_true))


def gather_pixels(node: Node[ops.ResizeNearest], b: Rewriter) -> Value:
    """Nearest pixels by index, unless a resize without flags chooses the same ones."""
    op = node.op
    plain, x, like = ops.ResizeNearest(op.size), node.input, node.output.type
    axes = list(zip(x.shape[1:3], op.size, strict=True))
    if all(np.array_equal(op.sources(*axis), plain.sources(*axis)) for axis in axes):
        return b.add(plain, x, like=like)
    rows, columns = (b.constant(op.sources(*axis)) for axis in axes)
    return b.add(ops.Gather(2), b.add(ops.Gather(1), x, rows), columns, like=like)


def concat_in_groups(node: Node, b: Rewriter, most: int) -> Value:
    parts, like = node.inputs, node.output.type
    groups = [parts[start : start + most] for start in range(0, len(parts), most)]
    return b.add(node.op, *(b.add(node.op, *group, like=like) for group in groups), like=like)


MOVEMENT_RULES = (
    depth_shuffle_by_transpose,
    space_to_batch_by_transpose,
    batch_to_space_by_transpose,
    tile_by_broadcast,
    mirror_pad_by_concat,
    reduce_max_by_pool,
    broadcast_before_prelu,
    select_indices_by_arithmetic,
)
