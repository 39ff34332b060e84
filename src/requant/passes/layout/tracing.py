"""Following an order through a graph, from where it arises or from where it is needed."""

from collections.abc import Callable, Mapping

from requant import ops
from requant.ir import Graph, Node, Value
from requant.passes.layout.operators import carry, data_operands, data_rank, is_carrier
from requant.passes.layout.permutations import Order, cross_reshape, permute, plain, relative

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
