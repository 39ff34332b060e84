"""Operators at a lower rank, between reshapes. These hold for codes as for floats.

Neighbouring axes that an operator treats alike are one axis to it.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby

from requant import ops
from requant.ir import Builder, Node, Op, Rewriter, Shape, Value, rewrite
from requant.legalize.movement import around
from requant.ops import Span
from requant.ops.shapes import with_length
from requant.passes.layout.permutations import COMMON_RANK, cheaply_transposed, reshaped


def _runs(kinds: Sequence[Hashable]) -> list[list[int]]:
    """The axes, in runs of one kind."""
    return [list(run) for _, run in groupby(range(len(kinds)), kinds.__getitem__)]


def _merged(shape: Shape, runs: list[list[int]]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


def _aligned(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _redo(node: Node, b: Builder, op: Op, shapes: Sequence[Shape]) -> list[Value]:
    """`op` on the node's first operands in `shapes`, and the results in their old shapes."""
    inputs = [reshaped(b, x, shape) for x, shape in zip(node.inputs, shapes, strict=False)]
    results = b.add_many(
        op, *inputs, *node.inputs[len(shapes) :], like=[v.type for v in node.outputs]
    )
    return [reshaped(b, new, old.shape) for old, new in zip(node.outputs, results, strict=True)]


def _is_high(node: Node) -> bool:
    return max(value.rank for value in node.inputs + node.outputs) > COMMON_RANK


@rewrite(ops.Binary, ops.Select, ops.Broadcast, ops.BatchMatMul)
def merge_broadcast_axes(node: Node, b: Rewriter) -> list[Value] | None:
    result = node.output.shape
    shapes = [_aligned(value.shape, len(result)) for value in node.inputs]
    kinds: list[Hashable] = []
    for axis, length in enumerate(result):
        stretched = tuple(shape[axis] != length for shape in shapes)
        kinds.append(kinds[-1] if length == 1 and kinds else stretched)
    if isinstance(node.op, ops.BatchMatMul):
        kinds[-2:] = "rows", "columns"
    runs = _runs(kinds)
    if not _is_high(node) or len(runs) == len(result):
        return None
    op = ops.Broadcast(_merged(result, runs)) if isinstance(node.op, ops.Broadcast) else node.op
    return _redo(node, b, op, [_merged(shape, runs) for shape in shapes])


@rewrite(ops.Pointwise, ops.Normalization, ops.FullyConnected)
def merge_rows(node: Node, b: Rewriter) -> list[Value] | None:
    shape = node.input.shape
    return _redo(node, b, node.op, [(math.prod(shape[:-1]), shape[-1])]) if _is_high(node) else None


@rewrite(ops.Reduction)
def merge_reduced_axes(node: Node[ops.Reduction], b: Rewriter) -> list[Value] | None:
    runs = _runs([axis in node.op.axes for axis in range(node.input.rank)])
    if not _is_high(node) or len(runs) == node.input.rank:
        return None
    axes = tuple(index for index, run in enumerate(runs) if run[0] in node.op.axes)
    return _redo(node, b, replace(node.op, axes=axes), [_merged(node.input.shape, runs)])


@rewrite(ops.AlongAxis)
def merge_around_axis(node: Node[ops.AlongAxis], b: Rewriter) -> list[Value] | None:
    if not _is_high(node) or isinstance(node.op, ops.Gather):
        return None
    shapes = [around(value.shape, node.op.axis) for value in node.inputs]
    return _redo(node, b, replace(node.op, axis=1), shapes)


@rewrite(ops.Padding, ops.Slice)
def take_one_axis_at_a_time(node: Node, b: Rewriter) -> Value | None:
    if not _is_high(node):
        return None
    x, op = node.input, node.op
    assert isinstance(op, ops.Padding | ops.Slice)
    step: Op
    for axis, length in enumerate(node.output.shape):
        if isinstance(op, ops.Slice):
            step, is_needed = ops.Slice.along(1, op.spans[axis], 3), op.spans[axis] != Span()
        else:
            step = replace(op, amounts=((0, 0), op.amounts[axis], (0, 0)))
            is_needed = any(op.amounts[axis])
        if is_needed:
            result = b.add(step, reshaped(b, x, around(x.shape, axis)), *node.inputs[1:])
            x = reshaped(b, result, with_length(x.shape, axis, length))
    return x


@rewrite(ops.Transpose)
def transpose_in_steps(node: Node[ops.Transpose], b: Rewriter) -> Value | None:
    """Each step brings one axis forward to its place, which takes four dimensions."""
    if not _is_high(node):
        return None
    first = len(b.nodes)
    merged = cheaply_transposed(b, node.input, node.op.order)
    transposes = (new for new in b.nodes[first:] if isinstance(new.op, ops.Transpose))
    if all(new.input.rank < node.input.rank for new in transposes):
        return merged
    x, axes = node.input, list(range(node.input.rank))
    for place, axis in enumerate(node.op.order):
        lengths, at = [node.input.shape[each] for each in axes], axes.index(axis)
        if at != place:
            parts = (lengths[:place], lengths[place:at], lengths[at : at + 1], lengths[at + 1 :])
            x = b.add(ops.Transpose((0, 2, 1, 3)), reshaped(b, x, tuple(map(math.prod, parts))))
            axes.insert(place, axes.pop(at))
    return reshaped(b, x, node.output.shape)


RANK_RULES = (
    merge_broadcast_axes,
    merge_rows,
    merge_reduced_axes,
    merge_around_axis,
    take_one_axis_at_a_time,
    transpose_in_steps,
)
