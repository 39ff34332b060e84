"""Dropping and merging operators that only move values. These hold for codes as for floats."""

from requant import ops
from requant.ir import Node, Rewriter, Value, rewrite
from requant.ops import Span
from requant.passes.matching import made_by


@rewrite(ops.Reshape, ops.Broadcast, ops.Tile, ops.Padding, ops.Concat, ops.Split, ops.Cast)
def drop_if_type_stays(node: Node, b: Rewriter) -> Value | None:
    return node.input if [node.input.type] == [value.type for value in node.outputs] else None


@rewrite(ops.Resize)
def drop_resize_to_same_size(node: Node[ops.Resize], b: Rewriter) -> Value | None:
    is_shifted = node.op.align_corners and node.op.half_pixel
    return node.input if node.input.type == node.output.type and not is_shifted else None


@rewrite(ops.Transpose)
def drop_plain_transpose(node: Node[ops.Transpose], b: Rewriter) -> Value | None:
    is_plain = node.op.order == tuple(range(node.input.rank))
    return node.input if is_plain and node.input.type == node.output.type else None


@rewrite(ops.Slice)
def drop_whole_slice(node: Node[ops.Slice], b: Rewriter) -> Value | None:
    is_forward = all(span.step > 0 for span in node.op.spans)
    return node.input if is_forward and node.input.type == node.output.type else None


@rewrite(ops.Concat)
def drop_empty_parts(node: Node, b: Rewriter) -> Value | None:
    parts = [part for part in node.inputs if part.type.size]
    is_fewer = 0 < len(parts) < len(node.inputs)
    return b.add(node.op, *parts, like=node.output.type) if is_fewer else None


@rewrite(ops.Reshape)
def merge_reshapes(node: Node, b: Rewriter) -> Value | None:
    if not (earlier := made_by(node.input, ops.Reshape)):
        return None
    return b.add(node.op, earlier.input, like=node.output.type)


@rewrite(ops.Transpose)
def merge_transposes(node: Node[ops.Transpose], b: Rewriter) -> Value | None:
    if not (earlier := made_by(node.input, ops.Transpose)):
        return None
    order = tuple(earlier.op.order[axis] for axis in node.op.order)
    return b.add(ops.Transpose(order), earlier.input, like=node.output.type)


@rewrite(ops.Slice)
def merge_slices(node: Node[ops.Slice], b: Rewriter) -> Value | None:
    if not (earlier := made_by(node.input, ops.Slice)):
        return None
    spans = map(_span_of_span, earlier.op.spans, node.op.spans, earlier.input.shape)
    return b.add(ops.Slice(tuple(spans)), earlier.input, like=node.output.type)


def _span_of_span(first: Span, second: Span, length: int) -> Span:
    if Span() in (first, second):
        return second if first == Span() else first
    return span_of(first.indices(length)[slice(*second)])


def span_of(indices: range) -> Span:
    """The tightest span that picks these indices, counted from the front."""
    if not indices:
        return Span(0, 0)
    step = indices.step if len(indices) > 1 else 1
    stop = indices[-1] + (1 if step > 0 else -1)
    return Span(indices.start, None if stop < 0 else stop, step)


MOVEMENT_RULES = (
    drop_if_type_stays,
    drop_resize_to_same_size,
    drop_plain_transpose,
    drop_whole_slice,
    drop_empty_parts,
    merge_reshapes,
    merge_transposes,
    merge_slices,
)
