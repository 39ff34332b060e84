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
    permuted_grid,
    plain,
    relative,
    without,
)


class Carried(NamedTuple):
    """The operator for data held in some order, and the order that it leaves its results in."""

    op: Op
    order: Order


_carriers: Registry[Callable[[Node, Order], Carried | None]] = Registry()


def carry(node: Node, order: Order) -> Carried | None:
    """How `node` works on data held in `order`, if it can."""
    carrier = _carriers.find(node.op)
    return carrier(node, order) if carrier else None


def is_carrier(node: Node) -> bool:
    return _carriers.find(node.op) is not None


def data_operands(node: Node) -> tuple[Value, ...]:
    """The leading operands, which are held in the order. Indices and fill values are not."""
    return node.inputs[:1] if isinstance(node.op, ops.Gather | ops.Pad) else node.inputs


def data_rank(node: Node) -> int:
    """The rank that the data operands have, once broadcast."""
    if isinstance(node.op, ops.Broadcast):
        return node.output.rank
    return max(value.rank for value in data_operands(node))


@_carriers.register(ops.Pointwise, ops.Binary, ops.Select, ops.Conversion)
def _elementwise(node: Node, order: Order) -> Carried:
    return Carried(node.op, order)


@_carriers.register(ops.FakeQuant)
def _fake_quant(node: Node, order: Order) -> Carried:
    return Carried(replace(node.op, grid=permuted_grid(node.op.grid, order)), order)


@_carriers.register(ops.Concat, ops.Split)
def _along_an_axis(node: Node, order: Order) -> Carried:
    return Carried(replace(node.op, axis=order.index(node.op.axis)), order)


@_carriers.register(ops.Slice)
def _slice(node: Node, order: Order) -> Carried:
    return Carried(ops.Slice(permute(node.op.spans, order)), order)


@_carriers.register(ops.Padding)
def _padding(node: Node, order: Order) -> Carried:
    return Carried(replace(node.op, amounts=permute(node.op.amounts, order)), order)


@_carriers.register(ops.Tile)
def _tile(node: Node, order: Order) -> Carried:
    return Carried(ops.Tile(permute(node.op.repeats, order)), order)


@_carriers.register(ops.Broadcast)
def _broadcast(node: Node, order: Order) -> Carried:
    to = (1,) * (len(order) - len(node.op.to)) + node.op.to
    return Carried(ops.Broadcast(permute(to, order)), order)


@_carriers.register(ops.Reduction)
def _reduction(node: Node, order: Order) -> Carried:
    op: ops.Reduction = node.op
    axes = tuple(sorted(permute(inverse(order), op.axes)))
    return Carried(replace(op, axes=axes), order if op.keep_dims else without(order, op.axes))


@_carriers.register(ops.ArgExtreme)
def _arg_extreme(node: Node, order: Order) -> Carried:
    op: ops.ArgExtreme = node.op
    return Carried(replace(op, axis=order.index(op.axis)), without(order, [op.axis]))


@_carriers.register(ops.Normalization)
def _normalization(node: Node, order: Order) -> Carried | None:
    return Carried(node.op, order) if order[-1] == len(order) - 1 else None


@_carriers.register(ops.Gather)
def _gather(node: Node, order: Order) -> Carried | None:
    op: ops.Gather = node.op
    if op.batch_dims:
        return (
            Carried(op, tuple(range(node.output.rank))) if order == tuple(sorted(order)) else None
        )
    place, added = order.index(op.axis), node.inputs[1].rank
    shifted = [axis + added - 1 if axis > op.axis else axis for axis in order]
    shifted[place : place + 1] = range(op.axis, op.axis + added)
    return Carried(ops.Gather(place), tuple(shifted))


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
    if not is_carrier(node):
        return None
    orders = [given[x] for x in data_operands(node) if x in given and x.rank == data_rank(node)]
    if not orders:
        return None
    # A reshape forgets an order that it could not tell from the plain one, so others go first.
    order = max(orders)
    if carried := carry(node, order):
        return carried.order
    return order if isinstance(node.op, ops.Normalization) else None


def _upstream(node: Node, wanted: Mapping[Value, Order]) -> Order | None:
    order = next((wanted[value] for value in node.outputs if value in wanted), None)
    if order is None:
        return None
    if isinstance(node.op, ops.Transpose):
        return permute(node.op.order, order)
    if isinstance(node.op, ops.Reshape):
        return cross_reshape(node.output.shape, node.input.shape, order).result
    if not is_carrier(node) or len(order) != data_rank(node):
        return None
    return order if carry(node, order) else plain(len(order))
