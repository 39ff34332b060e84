"""The invariants of a graph. The builder establishes them, so a breach is a fault of ours."""

from collections import Counter
from collections.abc import Iterator

from requant.ir.graph import Graph, Node, Value
from requant.ir.op import ShapeError
from requant.ir.printer import format_node


def verify(graph: Graph) -> Graph:
    """Return `graph`, having checked it."""
    breaches = list(_breaches(graph))
    if breaches:
        raise AssertionError("\n".join(["unsound graph:", *breaches]))
    return graph


def _breaches(graph: Graph) -> Iterator[str]:
    for name, count in Counter(value.name for value in graph.values()).items():
        if count > 1:
            yield f"{count} values are named {name}"
    for value in graph.values():
        if flaw := value.type.flaw() or _data_flaw(value):
            yield f"{value.name}: {flaw}"
    defined = set(graph.inputs.values())
    for node in graph.nodes:
        for flaw in _node_flaws(node, defined):
            yield f"{format_node(node)}\n  ^ {flaw}"
        defined.update(node.outputs)
    for port, value in graph.outputs.items():
        if not value.is_constant and value not in defined:
            yield f"nothing computes the output {port}"
    for port in graph.open_batch - graph.inputs.keys():
        yield f"{port} has an open batch but is no input"
    for state in graph.states:
        ends = graph.inputs.get(state.input), graph.outputs.get(state.output)
        if None in ends or len({(end.dtype, end.shape) for end in ends if end}) > 1:
            yield f"{state.output} cannot feed {state.input}"


def _data_flaw(value: Value) -> str | None:
    data = value.data
    if data is not None and (data.shape, data.dtype) != (value.shape, value.dtype.numpy):
        return f"it is {value.type} but holds {data.dtype}{list(data.shape)}"
    return None


def _node_flaws(node: Node, defined: set[Value]) -> Iterator[str]:
    for value in node.inputs:
        if not value.is_constant and value not in defined:
            yield f"{value.name} is read before it is computed"
    if any(value.producer is not node for value in node.outputs):
        yield "a result names another producer"
    try:
        shapes = node.op.shapes(*(value.shape for value in node.inputs))
        node.op.dtype(*(value.dtype for value in node.inputs))
    except ShapeError as error:
        yield str(error)
    else:
        if shapes != tuple(value.shape for value in node.outputs):
            yield f"its operands give the shapes {shapes}"
