"""Finding, for each layer of a quantized graph, the tensor of the float graph that it stands for.

Names decide where they survive. Other tools rename, so the rest follow by structure: the same kind
of operator, giving as many values, downstream of what is already matched.
"""

from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

from requant import ops
from requant.ir import Array, Graph, Node, Value

CONVERSIONS = (ops.Quantize, ops.Dequantize, ops.FakeQuant)
_FARTHEST = 8
"""How many float operators one quantized operator may have absorbed."""


def match_values(
    reference: Graph, quantized: Graph, inputs: Mapping[str, str]
) -> dict[Value, Value]:
    """Quantized values and their float twins. `inputs` pairs the ports."""
    twins = {quantized.inputs[ours]: reference.inputs[theirs] for ours, theirs in inputs.items()}
    upstream = dict(twins)  # for every value, the nearest twin at or before it
    claimed: set[Value] = set()
    promised = _outputs_by_name(reference, quantized)
    for node in quantized.nodes:
        start = next((upstream[value] for value in node.inputs if value in upstream), None)
        for index, value in enumerate(node.outputs):
            twin = promised.get(value) or _by_name(reference, node, value)
            if twin is None and isinstance(node.op, CONVERSIONS):
                twin = twins.get(node.input)
            elif twin is None and start is not None:
                twin = _by_structure(reference, node, index, start, twins, claimed)
            if twin is not None and (clamped := _unfused_clamp(quantized, node, twin)):
                promised[clamped], twin = twin, None
            if twin is not None:
                twins[value] = twin
                claimed.add(twin)
            if nearest := twin or start:
                upstream[value] = nearest
    return twins


def _outputs_by_name(reference: Graph, quantized: Graph) -> dict[Value, Value]:
    """Some formats name an output's tensor after its port."""
    return {
        value: twin
        for port, value in quantized.outputs.items()
        if (twin := reference.outputs.get(port)) and twin.type.size == value.type.size
    }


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
        return distance, len(reads - set(other.inputs)), -_likeness(node, other)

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


def _likeness(node: Node, other: Node) -> float:
    """The cosine between two layers' weights, which tells parallel branches apart."""
    ours, theirs = weights_of(node), weights_of(other)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return float(node.op == other.op)
    a, b = (ops.real_values(each).astype(np.float64).ravel() for each in (ours, theirs))
    return float(a @ b / max(np.sqrt((a @ a) * (b @ b)), 1e-300))


def weights_of(node: Node) -> Value | None:
    """A layer's constant weights, also from behind a FakeQuant."""
    if not isinstance(node.op, ops.Weighted):
        return None
    weights = node.inputs[1]
    if weights.producer and isinstance(weights.producer.op, CONVERSIONS):
        weights = weights.producer.input
    return weights if weights.is_constant else None


def channel_reach(node: Node, weights: Value) -> Array:
    """The largest of a layer's weights in each output channel."""
    others = tuple(axis for axis in range(weights.rank) if axis != node.op.channel_axis)
    return np.asarray(np.abs(ops.real_values(weights)).max(others))


def _activation(node: Node) -> ops.Clamp:
    return getattr(node.op, "activation", ops.UNCLAMPED)


def _through_clamp(graph: Graph, value: Value) -> Value:
    match graph.users[value]:
        case (Node(op=ops.Clamp()) as clamp,):
            return clamp.output
    return value
