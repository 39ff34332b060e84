"""Finding, for each layer of a quantized graph, the tensor of the float graph that it stands for.

Names decide where they survive. Other tools rename, so the rest follow by structure: the same kind
of operator, giving as many values, downstream of what is already matched. A matched layer can then
be cut out of both graphs, to measure the error that it causes alone.
"""

import math
from collections import deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from requant import ops
from requant.analysis.weights import CONVERSIONS, likeness
from requant.ir import Graph, Node, Value
from requant.runtime.partitions import detached

_FARTHEST = 8
"""How many float operators one quantized operator may have absorbed."""

_DEEPEST = 64


def match_values(
    reference: Graph, quantized: Graph, inputs: Mapping[str, str]
) -> dict[Value, Value]:
    """Quantized values and their float twins. `inputs` pairs the ports."""
    known = _named_twins(reference, quantized)
    places = {y: place for place, node in enumerate(reference.nodes) for y in node.outputs}
    limits = _next_named(quantized, {value: places.get(twin, 0) for value, twin in known.items()})
    twins = {quantized.inputs[ours]: reference.inputs[theirs] for ours, theirs in inputs.items()}
    upstream = dict(twins)  # for every value, the nearest twin at or before it
    claimed: set[Value] = set()
    for node in quantized.nodes:
        start = next((upstream[value] for value in node.inputs if value in upstream), None)
        for index, value in enumerate(node.outputs):
            twin = known.get(value)
            if twin is None and isinstance(node.op, CONVERSIONS):
                twin = None if _keeps_one_sign(node) else twins.get(node.input)
            elif twin is None and start is not None:
                twin = _by_structure(reference, node, index, start, twins, claimed)
                # It may be only a part of its twin, such as a convolution before a batch norm.
                twin = twin if twin and places[twin] < limits.get(value, math.inf) else None
            if twin is not None and (clamped := _unfused_clamp(quantized, node, twin)):
                known[clamped], twin = twin, None
            if twin is not None:
                twins[value] = twin
                claimed.add(twin)
            if nearest := twin or start:
                upstream[value] = nearest
    return twins


def _keeps_one_sign(node: Node) -> bool:
    """Whether a requantize only moves zero to an end of the type, and so serves as a clamp."""
    x, y = node.input, node.output
    if not (x.has_one_scale and y.has_one_scale and (x.dtype, x.scale) == (y.dtype, y.scale)):
        return False
    return y.zero_point in (y.dtype.lowest, y.dtype.highest)


def _named_twins(reference: Graph, quantized: Graph) -> dict[Value, Value]:
    """By a port's name, by a tensor's, or by that of what the tensor is converted to."""
    named = {
        value: twin
        for port, value in quantized.outputs.items()
        if (twin := reference.outputs.get(port)) and twin.type.size == value.type.size
    }
    for node in reversed(quantized.nodes):
        for value in node.outputs:
            if twin := _by_name(reference, node, value):
                named.setdefault(value, twin)
        if isinstance(node.op, CONVERSIONS) and node.output in named and node.input.producer:
            named.setdefault(node.input, named[node.output])
    return named


def _next_named(quantized: Graph, places: Mapping[Value, int]) -> dict[Value, float]:
    """For each value, the earliest place in the float graph of a named value after it."""
    limits: dict[Value, float] = {}
    for node in reversed(quantized.nodes):
        after = (places.get(y, limits.get(y, math.inf)) for y in node.outputs)
        limit = min(after, default=math.inf)
        for x in node.inputs:
            limits[x] = min(limits.get(x, math.inf), limit)
    return limits


def _unfused_clamp(quantized: Graph, node: Node, twin: Value) -> Value | None:
    """The result of a separate activation after `node`, where `twin` comes from a fused one."""
    original = twin.producer
    if not (original and _activation(node) == ops.UNCLAMPED != _activation(original)):
        return None
    while len(node.outputs) == 1 and len(quantized.users[node.output]) == 1:
        (node,) = quantized.users[node.output]
        if not isinstance(node.op, CONVERSIONS):
            return node.output if node.op == _activation(original) else None
    return None


def _by_name(reference: Graph, node: Node, value: Value) -> Value | None:
    twin = reference.by_name.get(value.name)
    if twin is None or twin.is_constant or twin.type.size != value.type.size:
        return None
    # Converters hand a fused layer the name of any of its parts, such as the one before a ReLU.
    is_other_part = (
        twin.producer is not None
        and type(twin.producer.op) is type(node.op)
        and _activation(twin.producer) == ops.UNCLAMPED != _activation(node)
    )
    return _through_clamp(reference, twin) if is_other_part else twin


def _by_structure(
    reference: Graph,
    node: Node,
    index: int,
    start: Value,
    twins: Mapping[Value, Value],
    claimed: set[Value],
) -> Value | None:
    reads = {twins[value] for value in node.inputs if value in twins}
    candidates = [
        (distance, other)
        for distance, other in _downstream(reference, start, claimed)
        if type(other.op) is type(node.op)
        and len(other.outputs) == len(node.outputs)
        and other.outputs[index].shape == node.outputs[index].shape
    ]
    if not candidates:
        return None

    def unlikeness(candidate: tuple[int, Node]) -> tuple[int, int, float]:
        distance, other = candidate
        return distance, len(reads - set(other.inputs)), -likeness(node, other)

    _, best = min(candidates, key=unlikeness)
    is_fused = _activation(best) == ops.UNCLAMPED != _activation(node)
    return _through_clamp(reference, best.output) if is_fused else best.outputs[index]


def _downstream(graph: Graph, start: Value, claimed: set[Value]) -> Iterator[tuple[int, Node]]:
    """Unclaimed nodes, nearest first. A layer with weights cannot have been absorbed."""
    queue, seen = deque([(0, start)]), set()
    while queue:
        distance, value = queue.popleft()
        for node in graph.users[value]:
            if node in seen or (node.outputs and claimed.issuperset(node.outputs)):
                continue
            seen.add(node)
            yield distance, node
            if distance < _FARTHEST and not isinstance(node.op, ops.Weighted):
                queue.extend((distance + 1, each) for each in node.outputs)


def _activation(node: Node) -> ops.Clamp:
    return getattr(node.op, "activation", ops.UNCLAMPED)


def _through_clamp(graph: Graph, value: Value) -> Value:
    match graph.users[value]:
        case (Node(op=ops.Clamp()) as clamp,):
            return clamp.output
    return value


@dataclass(frozen=True)
class Isolated:
    """A few nodes of a graph, and the values that they read from the rest of it."""

    operands: tuple[Value, ...]
    nodes: tuple[Node, ...]
    result: Value

    def graph(self) -> Graph:
        """A graph of its own, whose ports are named after the tensors."""
        inputs = {value.name: value for value in self.operands}
        return detached(Graph(inputs, self.nodes, {self.result.name: self.result}))


def isolate(result: Value, stops: Container[Value]) -> Isolated | None:
    """What computes `result` from the nearest of `stops` before it, if a few known nodes do."""
    nodes: dict[Node, None] = {}
    operands: dict[Value, None] = {}

    def gather(node: Node | None, depth: int) -> bool:
        if node in nodes:
            return True
        if node is None or depth > _DEEPEST or isinstance(node.op, ops.Opaque):
            return False
        for value in node.inputs:
            if value in stops:
                operands[value] = None
            elif not value.is_constant and not gather(value.producer, depth + 1):
                return False
        nodes[node] = None
        return True

    is_found = gather(result.producer, 0) and operands
    return Isolated(tuple(operands), tuple(nodes), result) if is_found else None


def original_of(layer: Isolated, twins: Mapping[Value, Value]) -> Isolated | None:
    """The part of the float graph that `layer` stands for."""
    twin, operands = twins[layer.result], {twins[operand] for operand in layer.operands}
    if twin in operands:
        return Isolated((twin,), (), twin)
    return None if twin.is_quantized else isolate(twin, operands)
