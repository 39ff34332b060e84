"""Cutting one layer out of a quantized graph, and its counterpart out of the float one."""

from collections.abc import Container, Mapping

from requant import ops
from requant.ir import Graph, Node, Value

_LONGEST_STRETCH = 64


def stretch_to(result: Value, stops: Container[Value]) -> Graph | None:
    """The few nodes that compute `result` from the nearest of `stops` before it, if they do."""
    if result.producer is None:
        return None
    nodes: list[Node] = []
    inputs: dict[str, Value] = {}

    def visit(node: Node, depth: int) -> bool:
        if node in nodes:
            return True
        if depth > _LONGEST_STRETCH or isinstance(node.op, ops.Opaque):
            return False
        for operand in node.inputs:
            if operand in stops:
                inputs[operand.name] = operand
            elif not operand.is_constant and not (
                operand.producer and visit(operand.producer, depth + 1)
            ):
                return False
        nodes.append(node)
        return True

    return (
        Graph(inputs, tuple(nodes), {result.name: result})
        if visit(result.producer, 0) and inputs
        else None
    )


def original_stretch(layer: Graph, twins: Mapping[Value, Value]) -> Graph | None:
    """The part of the float graph that `layer` stands for."""
    (result,) = layer.outputs.values()
    twin, operands = twins[result], {twins[operand] for operand in layer.inputs.values()}
    if twin in operands:
        return Graph({twin.name: twin}, (), {twin.name: twin})
    original = stretch_to(twin, operands)
    is_float = original and not any(
        value.is_quantized for value in original.values() if not value.is_constant
    )
    return original if is_float else None
