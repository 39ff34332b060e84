"""Cutting one layer out of a quantized graph, and its counterpart out of the float one."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from requant import ops
from requant.ir import Graph, Node, Value
from requant.runtime.partitions import detached

_DEEPEST = 64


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
