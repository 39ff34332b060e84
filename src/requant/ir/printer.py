"""Graphs as text, for people and for before-and-after tests."""

from dataclasses import fields
from enum import Enum

from requant.ir.graph import Graph, Node, Value
from requant.ir.op import Op

_MOST_VALUES_SHOWN = 4


def format_graph(graph: Graph) -> str:
    lines = [f"input {_port(port, value)}: {value.type}" for port, value in graph.inputs.items()]
    lines += map(format_node, graph.nodes)
    lines += (f"output {_port(port, value)}" for port, value in graph.outputs.items())
    for state in graph.states:
        lines.append(
            f"{'variable' if state.is_variable else 'state'} {state.input} = {state.output}"
        )
    return "\n".join(lines)


def format_node(node: Node) -> str:
    results = ", ".join(f"%{value.name}" for value in node.outputs)
    operands = ", ".join(map(_operand, node.inputs))
    types = ", ".join(str(value.type) for value in node.outputs)
    return f"{results} = {format_op(node.op)}({operands}): {types}"


def format_op(op: Op) -> str:
    """The operator's name, with the attributes that differ from their defaults."""
    attributes = [
        f"{field.name}={_attribute(getattr(op, field.name))}"
        for field in fields(op)
        if field.repr and getattr(op, field.name) != field.default
    ]
    return f"{op.name}<{', '.join(attributes)}>" if attributes else op.name


def _attribute(value: object) -> str:
    match value:
        case Op():
            return format_op(value)
        case Enum():
            return value.name.lower()
        case float():
            return f"{value:.6g}"
        case tuple():
            return f"[{', '.join(map(_attribute, value))}]"
    return str(value)


def _operand(value: Value) -> str:
    if value.data is None:
        return f"%{value.name}"
    if value.data.size > _MOST_VALUES_SHOWN:
        return str(value.type)
    return f"{value.type} {_attribute(tuple(value.data.ravel().tolist()))}"


def _port(port: str, value: Value) -> str:
    return f"%{value.name}" if port == value.name else f"{port} = %{value.name}"
