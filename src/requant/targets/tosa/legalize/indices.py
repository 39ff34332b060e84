"""TOSA has no int64. TFLite likes it for indices, which int32 holds just as well."""

import numpy as np

from requant import ops, prims
from requant.ir import DType, Graph, Node, Rewriter, TensorType, Value, rebuild
from requant.lowering.term import Term
from requant.support import diagnostics


def narrow_indices(graph: Graph) -> Graph:
    """Make int32 of each int64 that was only widened and moved, or that comes in as an index."""
    given = {
        port: TensorType(DType.INT32, value.shape)
        for port, value in graph.inputs.items()
        if value.dtype is DType.INT64 and _is_only_an_index(value, graph)
    }

    def visit(node: Node, b: Rewriter) -> Value:
        operands = [Term(b, b.mapped(value)) for value in node.inputs]
        if isinstance(node.op, ops.Movement | prims.Convert):
            narrow = list(map(_narrowed, operands))
            if all(term.dtype is not DType.INT64 for term in narrow):
                widens = node.op == prims.Convert(DType.INT64)
                op = prims.Convert(DType.INT32) if widens else node.op
                like = None if node.output.dtype is DType.INT64 else node.output.type
                return b.add(op, *(term.value() for term in narrow), like=like)
        restored = (term.to(old.dtype) for term, old in zip(operands, node.inputs, strict=True))
        return b.add(node.op, *(term.value() for term in restored), like=node.output.type)

    narrowed = rebuild(graph, visit, given)
    for old, new in (graph.inputs, narrowed.inputs), (graph.outputs, narrowed.outputs):
        for port in old:
            if old[port].dtype is not new[port].dtype:
                diagnostics.note(f"{port} is int32 instead of int64, which TOSA 1.0 lacks.")
    return narrowed


def _narrowed(x: Term) -> Term:
    if x.dtype is not DType.INT64 or x.data is None:
        return x
    return x.to(DType.INT32) if np.all(x.data == x.data.astype(np.int32)) else x


def _is_only_an_index(value: Value, graph: Graph) -> bool:
    users = graph.users[value]
    return all(isinstance(node.op, ops.Gather) and node.input is not value for node in users)
