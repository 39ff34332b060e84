"""Moving codes about with TOSA's means: plain slices, one reversal, and one form of gather."""

import math

import numpy as np

from requant import ops
from requant.formats.tosa.profile import MAX_TENSOR_LIST
from requant.ir import DType, Node
from requant.legalize.movement import around
from requant.lowering.term import Term
from requant.ops.shapes import with_length
from requant.targets.tosa.legalize.rules import along, concatenate, legalization


@legalization(ops.Reshape, ops.Pad, ops.Tile)
def drop_idle_moves(node: Node, x: Term, *_: Term) -> Term | None:
    return x if node.output.type == node.input.type else None


@legalization(ops.Reshape)
def merge_reshapes(node: Node, x: Term) -> Term | None:
    match node.input.producer:
        case Node(op=ops.Reshape(), inputs=(source,)):
            return Term(x.builder, source).reshape(node.output.shape)
    return None


@legalization(ops.Slice, ops.Transpose)
def drop_moves_of_scalars(node: Node, x: Term) -> Term | None:
    return None if x.shape else x


@legalization(ops.Pad)
def fill_from_a_list(node: Node, x: Term, fill: Term) -> Term | None:
    return None if fill.shape == (1,) else x.apply(node.op, fill.reshape((1,)))


@legalization(ops.Concat)
def join_short_lists(node: Node, *parts: Term) -> Term | None:
    """At most 64 at a time, and none that is empty."""
    kept = [part for part in parts if 0 not in part.shape]
    if not kept or 1 < len(kept) == len(parts) <= MAX_TENSOR_LIST:
        return None
    runs = [kept[i : i + MAX_TENSOR_LIST] for i in range(0, len(kept), MAX_TENSOR_LIST)]
    return concatenate([concatenate(run, node.op.axis) for run in runs], node.op.axis)


@legalization(ops.Slice)
def slice_without_steps(node: Node, x: Term) -> Term | None:
    """First the block that the slice spans, then each axis reversed and thinned out."""
    ranges = [span.indices(n) for span, n in zip(node.op.spans, x.shape, strict=True)]
    steps = [each.step for each in ranges if each.step != 1]
    if not steps or not all(ranges) or (steps == [-1] and node.output.shape == x.shape):
        return None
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


@legalization(ops.Gather)
def tile_repeated_indices(node: Node, x: Term, indices: Term) -> Term | None:
    """An enlargement by a whole factor needs no GATHER, which small NPUs lack."""
    axis: int = node.op.axis
    if indices.data is None or len(indices.shape) != 1 or node.op.batch_dims or 0 in x.shape:
        return None
    times = indices.shape[0] // x.shape[axis]
    if not np.array_equal(indices.data, np.arange(x.shape[axis]).repeat(times)):
        return None
    outer, _, inner = around(x.shape, axis)
    rows = x.reshape((outer * x.shape[axis], 1, inner))
    return rows.apply(ops.Tile((1, times, 1))).reshape(node.output.shape)


@legalization(ops.Gather)
def gather_rows(node: Node, x: Term, indices: Term) -> Term | None:
    """GATHER picks rows of [batch, rows, columns] by int32 indices of [batch, picks]."""
    op: ops.Gather = node.op
    native = op == ops.Gather(1, 1) and (len(x.shape), len(indices.shape)) == (3, 2)
    if native and indices.dtype is DType.INT32 and x.dtype is not DType.BOOL:
        return None
    outer, _, inner = around(x.shape, op.axis)
    batch, picks = math.prod(x.shape[: op.batch_dims]), math.prod(indices.shape[op.batch_dims :])
    rows = x.reshape((outer, x.shape[op.axis], inner))
    rows = rows.to(DType.INT8) if x.dtype is DType.BOOL else rows
    chosen = indices.to(DType.INT32).reshape((batch, 1, picks))
    chosen = chosen.broadcast((batch, outer // max(batch, 1), picks)).reshape((outer, picks))
    return rows.apply(ops.Gather(1, 1), chosen).to(x.dtype).reshape(node.output.shape)


RULES = (
    drop_idle_moves,
    merge_reshapes,
    drop_moves_of_scalars,
    fill_from_a_list,
    join_short_lists,
    slice_without_steps,
    tile_repeated_indices,
    gather_rows,
)
