"""Keeping a batch open through work that knows only fixed shapes.

The work, be it reading a file or a pass, is done for two batch sizes. That shows which attributes
depend on the batch, and those are respelled so that they no longer do.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from requant.ir import Graph, Node, Op, Rewriter, Shape, ShapeError, Value, rebuild
from requant.ops import Binary, Broadcast, Opaque, Reshape, Select, Slice, Span
from requant.support.diagnostics import collect_remarks, warn
from requant.support.errors import ModelError


class _FixedBatchError(Exception):
    """The argument says what ties the graph to one batch size."""


def for_any_batch(make: Callable[[int], Graph], sizes: tuple[int, int] = (2, 3)) -> Graph:
    """The graph that `make` gives for a batch of 1, left open to other sizes where it can be.

    `make(size)` gives the inputs in its graph's `open_batch` that size. A pass must not be tried
    at size 1, since it may move and drop axes of that length freely.
    """
    try:
        first = make(sizes[0])
        with collect_remarks():  # the second time has nothing new to say
            second = make(sizes[1])
        return with_batch_size(first, 1, _generalize(first, second))
    except (ModelError, _FixedBatchError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
    graph = make(1)  # the model may still work for a single sample; if not, it fails again here
    warn(f"The open batch dimension is now fixed at 1 ({cause}). --input-shape sets another size.")
    return replace(graph, open_batch=frozenset())


def keeping_batch_open(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Apply a pass that takes shapes to be fixed."""
    if not graph.open_batch:
        return transform(graph)
    return for_any_batch(lambda size: transform(with_batch_size(graph, size)))


def with_batch(shape: Shape, size: int) -> Shape:
    return (size, *shape[1:])


def with_batch_size(graph: Graph, size: int, new_ops: Mapping[Node, Op] | None = None) -> Graph:
    """`graph` with its open batch resized, and `new_ops` in place of some nodes' operators."""
    opened = {port: graph.inputs[port].type for port in graph.open_batch}
    old_sizes = {type.shape[:1] for type in opened.values()}

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        op, inputs = (new_ops or {}).get(node, node.op), list(map(b.mapped, node.inputs))
        shapes = tuple(value.shape for value in inputs)
        if isinstance(op, Opaque) and shapes != op.operand_shapes:
            # It has no shape rule, so the batch is taken to pass through it.
            results = [with_batch(s, size) if s[:1] in old_sizes else s for s in op.result_shapes]
            op = replace(op, operand_shapes=shapes, result_shapes=tuple(results))
        return b.add_many(op, *inputs, like=[value.type for value in node.outputs])

    types = {port: replace(t, shape=with_batch(t.shape, size)) for port, t in opened.items()}
    return rebuild(graph, visit, types)


def open_shapes(graph: Graph) -> dict[str, Shape]:
    """By name, the shapes that vary with the open batch, with -1 for each length that does."""
    if not graph.open_batch:
        return {}
    twins = with_batch_size(graph, 2).by_name
    shapes = {name: _common_shape(v.shape, twins[name].shape) for name, v in graph.by_name.items()}
    return {name: shape for name, shape in shapes.items() if -1 in shape}


def _common_shape(one: Shape, other: Shape) -> Shape:
    return tuple(a if a == b else -1 for a, b in zip(one, other, strict=True))


def _generalize(first: Graph, second: Graph) -> dict[Node, Op]:
    """For each node of `first`, an operator that serves both graphs."""
    twins = dict(zip(first.inputs.values(), second.inputs.values(), strict=True))

    def correspond(one: Value, other: Value) -> bool:
        if one.is_constant and other.is_constant:
            return one.data is other.data or np.array_equal(one.array, other.array, equal_nan=True)
        return twins.get(one) is other

    if len(first.nodes) != len(second.nodes):
        raise _FixedBatchError("the layers vary with it")
    general = {}
    for one, other in zip(first.nodes, second.nodes, strict=True):
        is_alike = (len(one.inputs), len(one.outputs)) == (len(other.inputs), len(other.outputs))
        op = _common_op(one, other) if is_alike else None
        if op is None or not all(map(correspond, one.inputs, _unrepeated(other, one))):
            raise _FixedBatchError(f"{one.layer} varies with it")
        general[one] = op
        twins.update(zip(one.outputs, other.outputs, strict=True))
    if not all(map(correspond, first.outputs.values(), second.outputs.values())):
        raise _FixedBatchError("an output varies with it")
    return general


def _unrepeated(node: Node, twin: Node) -> tuple[Value, ...]:
    """`node`'s operands, with `twin`'s constants where broadcasting makes them the same."""

    def repeats(wide: Value, narrow: Value) -> bool:
        fits = wide.is_constant and narrow.is_constant and narrow.shape == with_batch(wide.shape, 1)
        return fits and bool((wide.array == narrow.array).all())

    if not isinstance(node.op, Binary | Select):
        return node.inputs
    operands = tuple(
        y if repeats(x, y) else x for x, y in zip(node.inputs, twin.inputs, strict=True)
    )
    has_batch = node.op.shapes(*(x.shape for x in operands)) == (node.output.shape,)
    return operands if has_batch else node.inputs


def _common_op(one: Node, other: Node) -> Op | None:
    op: Op = one.op
    if type(op) is not type(other.op):
        return None
    if op == other.op or isinstance(op, Opaque):
        return op
    match other.op:
        case Reshape() if one.output.rank == other.output.rank:
            op = Reshape(_common_shape(one.output.shape, other.output.shape))
        case Slice(spans=spans):
            op = Slice(tuple(map(_open_span, spans, other.input.shape)))
        case Broadcast() if one.output.rank == other.output.rank:
            op = Broadcast(tuple(map(abs, _common_shape(one.output.shape, other.output.shape))))
        case _:
            return None
    return op if _fits(op, one) and _fits(op, other) else None


def _open_span(span: Span, length: int) -> Span:
    return Span() if span.indices(length) == range(length) else span


def _fits(op: Op, node: Node) -> bool:
    try:
        return op.shapes(node.input.shape) == (node.output.shape,)
    except ShapeError:
        return False
