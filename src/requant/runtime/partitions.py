"""Cutting a graph into partitions, which run one after another."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from requant import ops, prims
from requant.ir import Graph, Node, Value, rebuild
from requant.lowering import is_left_to_litert


@dataclass(frozen=True)
class GraphPartition:
    """Part of a graph. Its ports are named after their tensors."""

    graph: Graph
    is_primitive: bool
    is_delegated: bool = True
    """Whether LiteRT may hand it to XNNPACK."""
    is_loops: bool = False
    """Whether it has only integer loops, whose bodies are partitioned in turn."""


_PRIMITIVE, _DELEGATED, _UNDELEGATED, _LOOPS = _KINDS = range(4)


def partition(graph: Graph, undelegated: Container[str] = ()) -> list[GraphPartition]:
    """Primitives apart from what only LiteRT can run, in as few parts as possible, in order.

    The layers whose results are named in `undelegated` get parts of their own.
    """
    parts = cut(graph, _turns(graph, undelegated))
    kinds = ((part, turn % len(_KINDS)) for turn, part in parts.items())
    return [
        GraphPartition(part, kind == _PRIMITIVE, kind == _DELEGATED, kind == _LOOPS)
        for part, kind in kinds
    ]


def cut(graph: Graph, turn_of: Mapping[Node, int]) -> dict[int, Graph]:
    """A graph for the nodes of each turn, in order. Ports are named after their tensors."""
    members: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        members[turn_of[node]].append(node)
    results = set(graph.outputs.values())

    def leaves(value: Value, turn: int) -> bool:
        return value in results or any(turn_of[user] != turn for user in graph.users[value])

    parts = {}
    for turn, nodes in sorted(members.items()):
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = (value for node in nodes for value in node.inputs if not value.is_constant)
        inputs = {value.name: value for value in read if value not in made}
        outputs = {value.name: value for value in made if leaves(value, turn)}
        parts[turn] = detached(Graph(inputs, tuple(nodes), outputs, graph.name))
    return parts


def detached(graph: Graph) -> Graph:
    """With ports named after their tensors, and inputs that no rewrite can look past."""
    inputs = {value.name: value for value in graph.inputs.values()}
    outputs = {value.name: value for value in graph.outputs.values()}
    part = replace(graph, inputs=inputs, outputs=outputs, open_batch=frozenset(), states=())
    return rebuild(part, lambda node, b: b.reconnect(node).outputs, part.input_types)


def _turns(graph: Graph, undelegated: Container[str]) -> dict[Node, int]:
    """The earliest turn of each node. The kinds of part take turns in rotation."""
    turn_of: dict[Node | None, int] = {}
    last_effect = 0
    for node in graph.nodes:
        turn = max((turn_of.get(value.producer, 0) for value in node.inputs), default=0)
        if node.op.has_effects:
            turn = max(turn, last_effect)
        runs_anywhere = isinstance(node.op, prims.SHARED_WITH_OPERATORS) and _is_float(node)
        if not runs_anywhere or turn % len(_KINDS) == _LOOPS:
            turn += (_kind(node, undelegated) - turn) % len(_KINDS)
        if node.op.has_effects:
            last_effect = turn
        turn_of[node] = turn
    return {node: turn_of[node] for node in graph.nodes}


def _kind(node: Node, undelegated: Container[str]) -> int:
    if prims.is_primitive(node.op):
        return _PRIMITIVE
    if isinstance(node.op, ops.Scan) and not is_left_to_litert(node):
        return _LOOPS
    return _UNDELEGATED if any(each.name in undelegated for each in node.outputs) else _DELEGATED


def _is_float(node: Node) -> bool:
    return node.output.dtype.is_float
