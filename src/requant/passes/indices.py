"""Indices in 32 bits, for runtimes that lack the 64 which exporters choose by default."""

from dataclasses import replace

from requant import ops
from requant.diagnostics import note
from requant.ir import DType, Graph, Node, Rewriter, Value, rebuild


def narrow_indices(graph: Graph) -> Graph:
    """`graph` with int32 from each arg min and arg max whose result is only moved, used or cast."""
    wide: set[Value] = set()  # those that some reader needs as they are
    for node in reversed(graph.nodes):
        for value in node.inputs:
            can_narrow = _takes_int32(node, value) and wide.isdisjoint(node.outputs)
            if value.dtype is DType.INT64 and not can_narrow:
                wide.add(value)
    narrowed = {
        node
        for node in graph.nodes
        if isinstance(node.op, ops.ArgExtreme)
        and node.output.dtype is DType.INT64
        and node.output not in wide
    }
    if not narrowed:
        return graph

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        operands = list(map(b.mapped, node.inputs))
        if node in narrowed:
            return b.add_many(replace(node.op, index_type=DType.INT32), *operands)
        if isinstance(node.op, ops.Movement) and operands[0].dtype is not node.input.dtype:
            return b.add_many(node.op, *operands)
        return b.reconnect(node).outputs

    result = rebuild(graph, visit)
    for port, value in result.outputs.items():
        if value.dtype is not graph.outputs[port].dtype:
            note(f"The output {port} is now int32, as the target has no int64 indices.")
    return result


def _takes_int32(node: Node, value: Value) -> bool:
    if isinstance(node.op, ops.Gather):
        return value is not node.input
    return isinstance(node.op, ops.Cast | ops.Movement) and len(node.inputs) == 1
