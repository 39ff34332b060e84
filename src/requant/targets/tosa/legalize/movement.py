"""Moving codes about with TOSA's means: plain slices, one reversal, and one form of gather."""

import math

import numpy as np

from requant import ops
from requant.formats.tosa.profile import MAX_TENSOR_LIST
from requant.ir import DType, Node, rewrite
from requant.legalize.movement import around
from requant.lowering.term import Term
from requant.ops.shapes import with_length
from requant.targets.tosa.legalize.rules import along, concatenate, formula


@rewrite(ops.Reshape, ops.Pad, ops.Tile)
@formula
def drop_idle_moves(node: Node, x: Term, *_: Term) -> Term | None:
    return x if node.output.type == node.input.type else None


@rewrite(ops.Reshape)
@formula
def merge_reshapes(node: Node, x: Term) -> Term | None:
    match node.input.producer:
        case Node(op=ops.Reshape(), inputs=(source,)):
            return Term(x.builder, source).reshape(node.output.shape)
    return None


@rewrite(ops.Slice, ops.Transpose)
@formula
def drop_moves_of_scalars(node: Node, x: Term) -> Term | None:
    return None if x.shape else x


@formula
def fill_from_a_list(node: Node[ops.Pad], x: Term, fill: Term) -> Term:
    return x.apply(node.op, fill.reshape((1,)))


def has_odd_parts(node: Node) -> bool:
    count = sum(0 not in part.shape for part in node.inputs)
    return count > 0 and not 1 < count == len(node.inputs) <= MAX_TENSOR_LIST


@formula
def join_short_lists(node: Node[ops.Concat], *parts: Term) -> Term:
    kept = [part for part in parts if 0 not in part.shape]
    runs = [kept[i : i + MAX_TENSOR_LIST] for i in range(0, len(kept), MAX_TENSOR_LIST)]
    return concatenate([concatenate(run, node.op.axis) for run in runs], node.op.axis)


def has_steps(node: Node[ops.Slice]) -> bool:
    steps = [span.step for span in node.op.spans if span.step != 1]
    is_reversal = steps == [-1] and node.output.shape == node.input.shape
    return bool(steps) and 0 not in node.output.shape and not is_reversal


@formula
def slice_without_steps(node: Node[ops.Slice], x: Term) -> Term:
    """First the block that the slice spans, then each axis reversed and thinned out."""
    ranges = [span.indices(n) for span, n in zip(node.op.spans, x.shape, strict=True)]
    ends = [sorted((each[0], each[-1])) for each in ranges]
    block = ops.Slice(tuple(ops.Span(low, high + 1) for low, high in ends))
    x = x if block.shape(x.shape) == x.shape else x.apply(block)
    for axis, indices in enumerate(ranges):
        if len(indices) > 1 and indices.step < 0:
            x = along(x, axis, None, None, -1)
        if len(indices) > 1 and abs(indices.step) > 1:
            x = _thin_out(x, axis, abs(indices.step))
    return x


def _thin_out(x: Term, axis: int, step: int) -> Term:
    """Every `step`th element, the first and the last among them."""
    outer, _, inner = around(x.shape, axis)
    rows = x.reshape((outer, x.shape[axis], inner))
    padded = rows.apply(ops.Pad(((0, 0), (0, step - 1), (0, 0))), x.like(0))
    count = padded.shape[1] // step
    kept = along(padded.reshape((outer, count, step * inner)), 2, 0, inner)
    return kept.reshape(with_length(x.shape, axis, count))


@rewrite(ops.Gather)
@formula
def tile_repeated_indices(node: Node[ops.Gather], x: Term, indices: Term) -> Term | None:
    """An enlargement by a whole factor needs no GATHER, which small NPUs lack."""
    axis = node.op.axis
    if indices.data is None or len(indices.shape) != 1 or node.op.batch_dims or 0 in x.shape:
        return None
    times = indices.shape[0] // x.shape[axis]
    if not np.array_equal(indices.data, np.arange(x.shape[axis]).repeat(times)):
        return None
    outer, _, inner = around(x.shape, axis)
    rows = x.reshape((outer * x.shape[axis], 1, inner))
    return rows.apply(ops.Tile((1, times, 1))).reshape(node.output.shape)


def picks_rows(node: Node) -> bool:
    x, indices = node.inputs
    has_form = node.op == ops.Gather(1, 1) and (x.rank, indices.rank) == (3, 2)
    return has_form and indices.dtype is DType.INT32 and x.dtype is not DType.BOOL


@formula
def gather_rows(node: Node[ops.Gather], x: Term, indices: Term) -> Term:
    op = node.op
    outer, _, inner = around(x.shape, op.axis)
    batch, picks = math.prod(x.shape[: op.batch_dims]), math.prod(indices.shape[op.batch_dims :])
    rows = x.reshape((outer, x.shape[op.axis], inner))
    rows = rows.to(DType.INT8) if x.dtype is DType.BOOL else rows
    chosen = indices.to(DType.INT32).reshape((batch, 1, picks))
    chosen = chosen.broadcast((batch, outer // max(batch, 1), picks)).reshape((outer, picks))
    return rows.apply(ops.Gather(1, 1), chosen).to(x.dtype).reshape(node.output.shape)
