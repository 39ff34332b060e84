"""Transpose propagation, in one sweep up a graph and one down.

A transpose computes nothing on the way down: it only changes the order that we say its operand is
laid out in. Each operator that can work in any order then takes the one that moves the fewest
elements, counting both how its operands lie and how its result is wanted, which the sweep up
found. Data is moved only when an operator or an output needs it in another order.
"""

from collections.abc import Collection
from typing import NamedTuple

from requant import ops
from requant.ir import Builder, Graph, Node, Op, Value, apply_rules, keep_output_names
from requant.passes.batch import keeping_batch_open
from requant.passes.layout.permutations import (
    TO_NHWC,
    Crossing,
    Order,
    channel_axis,
    cheaply_transposed,
    cross_reshape,
    inverse,
    lie_alike,
    permute,
    permuted_type,
    plain,
    relative,
    reshaped,
    stored_weights,
    transposed,
)
from requant.passes.layout.tracing import (
    data_operands,
    data_rank,
    is_layout_agnostic,
    orders_given,
    orders_wanted,
    permute_op,
)
from requant.passes.layout.weights import absorb_transpose_after, absorb_transpose_before
from requant.support import diagnostics


def propagate_layout(graph: Graph) -> Graph:
    """The same function between the same ports, with transposes only where data must move."""
    return keeping_batch_open(graph, _propagate)


def _propagate(graph: Graph) -> Graph:
    return apply_rules(_Propagation(graph).run(), [absorb_transpose_before, absorb_transpose_after])


def _is_anchor(node: Node) -> bool:
    if isinstance(node.op, ops.Reshape):
        return channel_axis(node.input) is not None
    return not isinstance(node.op, ops.Transpose) and not is_layout_agnostic(node)


class _Placement(NamedTuple):
    """`value`, of the new graph, is a value of the old one transposed by `order`."""

    value: Value
    order: Order


class _Propagation:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.b = Builder(reserved=graph.by_name)
        at_outputs = {value: plain(value.rank) for value in graph.outputs.values()}
        self.wanted = orders_wanted(graph, _is_anchor, at_outputs)
        self.placed: dict[Value, _Placement] = {}
        self.copies: dict[tuple[Value, Order], Value] = {}

    def run(self) -> Graph:
        graph, b = self.graph, self.b
        for port, x in graph.inputs.items():
            self.placed[x] = _Placement(b.input(x.name, x.type, port), plain(x.rank))
        for x in graph.values():
            if x.is_constant:
                copy = b.constant(x.array, x.dtype, x.type.quantization, name=x.name)
                self.placed[x] = _Placement(copy, plain(x.rank))
        for node in graph.nodes:
            b.layer = node.layer
            self._visit(node)
        outputs = {port: self._fetch(x, plain(x.rank)) for port, x in graph.outputs.items()}
        result = b.finish_as(graph, outputs)
        return keep_output_names(result, graph)

    def _visit(self, node: Node) -> None:
        if _is_anchor(node):
            operands = [self._fetch(x, plain(x.rank)) for x in node.inputs]
            self._emit(node, node.op, operands, None)
        elif isinstance(node.op, ops.Transpose):
            value, order = self.placed[node.input]
            self.placed[node.output] = _Placement(value, relative(node.op.order, order))
        elif isinstance(node.op, ops.Reshape):
            self._reshape(node)
        else:
            self._push_through(node)

    def _reshape(self, node: Node) -> None:
        x, y = node.input, node.output
        crossing = cross_reshape(x.shape, y.shape, self.placed[x].order)
        # Where data must move anyway, let it land as it is wanted. Before axes of length 1 are
        # merely added, the other readers of `x` can share the copy.
        only_adds_axes = y.rank > x.rank and _long_axes(x) == _long_axes(y)
        if y in self.wanted and (only_adds_axes or self._cost(x, crossing.operand)):
            result, operand = cross_reshape(y.shape, x.shape, self.wanted[y])
            crossing = Crossing(operand, result)
        shape = permute(y.shape, crossing.result)
        value = reshaped(self.b, self._fetch(x, crossing.operand), shape, name=y.name)
        self.placed[y] = _Placement(value, crossing.result)

    def _push_through(self, node: Node) -> None:
        order = self._best_order(node)
        permuted = permute_op(node, order)
        assert permuted is not None
        data = data_operands(node)
        operands = [self._fetch(x, order) for x in data]
        operands += [self._fetch(x, plain(x.rank)) for x in node.inputs[len(data) :]]
        self._emit(node, permuted.op, operands, permuted.order)

    def _best_order(self, node: Node) -> Order:
        rank = data_rank(node)
        data = [x for x in data_operands(node) if not stored_weights(x)]
        if not data:
            return plain(rank)
        data.sort(key=lambda x: -x.type.size)
        candidates = [self.placed[x].order for x in data] + [
            self.wanted.get(y) for y in node.outputs
        ]

        costs = {}
        for order in dict.fromkeys([*candidates, plain(rank)]):
            if order is not None and len(order) == rank and (permuted := permute_op(node, order)):
                before = sum(self._cost(x, order) for x in data)
                after = sum(self._later_cost(y, permuted.order) for y in node.outputs)
                costs[order] = before + after
        # Of equals the first wins, which moves data late and leaves activations by their layers.
        return min(costs, key=costs.__getitem__)

    def _cost(self, x: Value, order: Order) -> int:
        """How many elements must move to have `x` in `order`."""
        value, current = self.placed[x]
        own = _trailing(order, x.rank)
        is_free = lie_alike(x.shape, current, own) or (value, relative(current, own)) in self.copies
        return 0 if is_free else x.type.size

    def _later_cost(self, y: Value, order: Order) -> int:
        return 0 if lie_alike(y.shape, order, self.wanted.get(y, order)) else y.type.size

    def _fetch(self, x: Value, order: Order) -> Value:
        """`x` in `order`. If that has more axes, `x` is an operand that broadcasts."""
        value, current = self.placed[x]
        added = len(order) - x.rank
        if added and x.type.size == 1:
            return value
        step = relative(current, _trailing(order, x.rank))
        if (value, step) not in self.copies:
            self.copies[value, step] = cheaply_transposed(self.b, value, step)
        value = self.copies[value, step]
        shape = [x.shape[axis - added] if axis >= added else 1 for axis in order]
        while len(shape) > x.rank and shape[0] == 1:
            del shape[0]
        return reshaped(self.b, value, tuple(shape))

    def _emit(self, node: Node, op: Op, operands: list[Value], order: Order | None) -> None:
        orders = [plain(y.rank) if order is None else order for y in node.outputs]
        types = [permuted_type(y.type, o) for y, o in zip(node.outputs, orders, strict=True)]
        results = self.b.add_many(op, *operands, like=types, names=[y.name for y in node.outputs])
        self.placed.update(zip(node.outputs, map(_Placement, results, orders), strict=True))


def _long_axes(x: Value) -> list[int]:
    return [length for length in x.shape if length != 1]


def _trailing(order: Order, rank: int) -> Order:
    """What `order` does to the last `rank` axes."""
    added = len(order) - rank
    return tuple(axis - added for axis in order if axis >= added)


def settle_layout(graph: Graph, *, keep_layout: bool) -> Graph:
    """What a reader does last: move picture ports to NHWC, and remove transposes."""
    inputs, outputs = ((), ()) if keep_layout else picture_ports(graph, TO_NHWC)
    if inputs or outputs:
        graph = transpose_ports(graph, TO_NHWC, inputs, outputs)
        ports = [(port, graph.inputs[port]) for port in inputs]
        ports += [(port, graph.outputs[port]) for port in outputs]
        listed = ", ".join(f"{port} {list(value.shape)}" for port, value in ports)
        diagnostics.note(f"Pictures were read as NHWC: {listed}. --keep-layout leaves them NCHW.")
    return propagate_layout(graph)


def picture_ports(graph: Graph, order: Order) -> tuple[list[str], list[str]]:
    """The inputs and the outputs that `order` turns into the NHWC of the nearest picture layer."""
    given = orders_given(graph, _works_on_pictures)
    outputs = {port: x for port, x in graph.outputs.items() if given.get(x) == order}
    wanted = orders_wanted(graph, _works_on_pictures, dict.fromkeys(outputs.values(), order))
    inputs = [port for port, x in graph.inputs.items() if wanted.get(x) == order]
    for state in graph.states:  # Both ends of a state turn, or neither does.
        if state.input not in inputs or state.output not in outputs or state.initial is not None:
            inputs = [port for port in inputs if port != state.input]
            outputs.pop(state.output, None)
    return inputs, list(outputs)


def transpose_ports(
    graph: Graph, order: Order, inputs: Collection[str], outputs: Collection[str]
) -> Graph:
    """The graph whose named ports hold their tensors transposed by `order`."""
    b = Builder(reserved=graph.by_name)
    new: dict[Value, Value] = {}
    for port, x in graph.inputs.items():
        b.layer = port
        if port in inputs:
            moved = b.input(x.name, permuted_type(x.type, order), port)
            new[x] = transposed(b, moved, inverse(order))
        else:
            new[x] = b.input(x.name, x.type, port)
    new |= {
        x: b.constant(x.array, x.dtype, x.type.quantization, name=x.name)
        for x in graph.values()
        if x.is_constant
    }
    renamed = {graph.outputs[port] for port in outputs}
    for node in graph.nodes:
        b.layer = node.layer
        names = [None if y in renamed else y.name for y in node.outputs]
        like = [y.type for y in node.outputs]
        results = b.add_many(node.op, *(new[x] for x in node.inputs), like=like, names=names)
        new.update(zip(node.outputs, results, strict=True))
    ports = {port: new[x] for port, x in graph.outputs.items()}
    for port in outputs:
        x = graph.outputs[port]
        like_x = permuted_type(x.type, order)
        ports[port] = b.add(ops.Transpose(order), new[x], like=like_x, name=x.name)
    return b.finish_as(graph, ports)


def _works_on_pictures(node: Node) -> bool:
    return isinstance(node.op, ops.Windowed | ops.Resize | ops.DepthShuffle)
