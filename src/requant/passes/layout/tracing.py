"""The operators that can work on data in any order, and following an order through them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from requant import ops
from requant.ir import Graph, Node, Op, Registry, Value
from requant.passes.layout.permutations import (
    Order,
    cross_reshape,
    inverse,
    permute,
    permuted_quantization,
    plain,
    relative,
    without,
)


class Permuted(NamedTuple):
    """The operator for data laid out in some order, and the order that it leaves its results in."""

    op: Op
    order: Order


_permuters: Registry[Callable[..., Permuted | None]] = Registry()


def permute_op(node: Node, order: Order) -> Permuted | None:
    """How `node` works on data laid out in `order`, if it can."""
    permuter = _permuters.find(node.op)
    return permuter(node, order) if permuter else None


def is_layout_agnostic(node: Node) -> bool:
    return _permuters.find(node.op) is not None


def data_operands(node: Node) -> tuple[Value, ...]:
    """The leading operands, which are laid out in the order. Indices and fill values are not."""
    return node.inputs[:1] if isinstance(node.op, ops.Gather | ops.Pad) else node.inputs


def data_rank(node: Node) -> int:
    """The rank that the data operands have, once broadcast."""
    if isinstance(node.op, ops.Broadcast):
        return node.output.rank
    return max(value.rank for value in data_operands(node))


@_permuters.register(ops.Pointwise, ops.Binary, ops.Select, ops.Conversion)
def _elementwise(
    node: Node[ops.Pointwise | ops.Binary | ops.Select | ops.Conversion], order: Order
) -> Permuted:
    return Permuted(node.op, order)


@_permuters.register(ops.FakeQuant)
def _fake_quant(node: Node[ops.FakeQuant], order: Order) -> Permuted:
    return Permuted(replace(node.op, grid=permuted_quantization(node.op.grid, order)), order)


@_permuters.register(ops.Concat, ops.Split)
def _along_an_axis(node: Node[ops.Concat | ops.Split], order: Order) -> Permuted:
    return Permuted(replace(node.op, axis=order.index(node.op.axis)), order)


@_permuters.register(ops.Slice)
def _slice(node: Node[ops.Slice], order: Order) -> Permuted:
    return Permuted(ops.Slice(permute(node.op.spans, order)), order)


@_permuters.register(ops.Padding)
def _padding(node: Node[ops.Padding], order: Order) -> Permuted:
    return Permuted(replace(node.op, amounts=permute(node.op.amounts, order)), order)


@_permuters.register(ops.Tile)
def _tile(node: Node[ops.Tile], order: Order) -> Permuted:
    return Permuted(ops.Tile(permute(node.op.repeats, order)), order)


@_permuters.register(ops.Broadcast)
def _broadcast(node: Node[ops.Broadcast], order: Order) -> Permuted:
    to = (1,) * (len(order) - len(node.op.to)) + node.op.to
    return Permuted(ops.Broadcast(permute(to, order)), order)


@_permuters.register(ops.Reduction)
def _reduction(node: Node[ops.Reduction], order: Order) -> Permuted:
    op = node.op
    axes = tuple(sorted(permute(inverse(order), op.axes)))
    return Permuted(replace(op, axes=axes), order if op.keep_dims else without(order, op.axes))


@_permuters.register(ops.ArgExtreme)
def _arg_extreme(node: Node[ops.ArgExtreme], order: Order) -> Permuted:
    op = node.op
    return Permuted(replace(op, axis=order.index(op.axis)), without(order, [op.axis]))


@_permuters.register(ops.Normalization)
def _normalization(node: Node[ops.Normalization], order: Order) -> Permuted | None:
    return Permuted(node.op, order) if order[-1] == len(order) - 1 else None


@_permuters.register(ops.Gather)
def _gather(node: Node[ops.Gather], order: Order) -> Permuted | None:
    op = node.op
    if op.batch_dims:
        return (
            Permuted(op, tuple(range(node.output.rank))) if order == tuple(sorted(order)) else None
        )
    place, added = order.index(op.axis), node.inputs[1].rank
    shifted = [axis + added - 1 if axis > op.axis else axis for axis in order]
    shifted[place : place + 1] = range(op.axis, op.axis + added)
    return Permuted(ops.Gather(place), tuple(shifted))


Anchors = Callable[[Node], bool]
"""Whether a node insists on the plain order."""


def orders_given(graph: Graph, is_anchor: Anchors) -> dict[Value, Order]:
    """The order that each value is left in by the anchors above it."""
    given: dict[Value, Order] = {}
    for node in graph.nodes:
        order = plain(node.outputs[0].rank) if is_anchor(node) else _downstream(node, given)
        if order is not None:
            given.update(dict.fromkeys(node.outputs, order))
    return given


def orders_wanted(
    graph: Graph, is_anchor: Anchors, at_outputs: Mapping[Value, Order]
) -> dict[Value, Order]:
    """The order that each value is wanted in by the first anchor or output below it."""
    wanted = dict(at_outputs)
    for node in reversed(graph.nodes):
        if is_anchor(node):
            wanted.update({value: plain(value.rank) for value in node.inputs})
        elif (order := _upstream(node, wanted)) is not None:
            wanted.update({x: order for x in data_operands(node) if x.rank == len(order)})
    return wanted


def _downstream(node: Node, given: Mapping[Value, Order]) -> Order | None:
    if isinstance(node.op, ops.Transpose | ops.Reshape):
        if node.input not in given:
            return None
        if isinstance(node.op, ops.Transpose):
            return relative(node.op.order, given[node.input])
        return cross_reshape(node.input.shape, node.output.shape, given[node.input]).result
    if not is_layout_agnostic(node):
        return None
    orders = [given[x] for x in data_operands(node) if x in given and x.rank == data_rank(node)]
    if not orders:
        return None
    # A reshape forgets an order that it could not tell from the plain one, so others go first.
    order = max(orders)
    if permuted := permute_op(node, order):
        return permuted.order
    return order if isinstance(node.op, ops.Normalization) else None


def _upstream(node: Node, wanted: Mapping[Value, Order]) -> Order | None:
    order = next((wanted[value] for value in node.outputs if value in wanted), None)
    if order is None:
        return None
    if isinstance(node.op, ops.Transpose):
        return permute(node.op.order, order)
    if isinstance(node.op, ops.Reshape):
        return cross_reshape(node.output.shape, node.input.shape, order).result
    if not is_layout_agnostic(node) or len(order) != data_rank(node):
        return None
    return order if permute_op(node, order) else plain(len(order))
