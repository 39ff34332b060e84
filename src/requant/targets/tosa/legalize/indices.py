"""TOSA has no int64. TFLite likes it for indices, which int32 holds just as well."""

from requant import diagnostics, ops, prims
from requant.ir import DType, Graph, Node, Rewriter, TensorType, Value, rebuild
from requant.lowering.term import Term
from requant.prims.bounds import value_bounds


def narrow_indices(graph: Graph) -> Graph:
    """Make int32 of each int64 that is proved to fit, and of inputs that only serve as indices."""
    bounds = value_bounds(graph)
    given = {
        port: TensorType(DType.INT32, value.shape)
        for port, value in graph.inputs.items()
        if value.dtype is DType.INT64 and _is_only_an_index(value, graph)
    }

    def narrow(value: Value, b: Rewriter) -> Term:
        x = Term(b, b.mapped(value))
        known = x.dtype is DType.INT64 and value.is_constant and bounds[value].fits(DType.INT32)
        return x.to(DType.INT32) if known else x

    def visit(node: Node, b: Rewriter) -> Value:
        wide = any(value.dtype is DType.INT64 for value in (*node.inputs, node.output))
        if not wide or isinstance(node.op, prims.Product | prims.Rescale):
            return b.reconnect(node).output
        x, *others = operands = [narrow(value, b) for value in node.inputs]
        fits = node.output.dtype is not DType.INT64 or bounds[node.output].fits(DType.INT32)
        if fits and all(term.dtype is not DType.INT64 for term in operands):
            op = prims.Convert(DType.INT32) if node.op == prims.Convert(DType.INT64) else node.op
        else:
            op = node.op
            x, *others = (t.to(v.dtype) for t, v in zip(operands, node.inputs, strict=True))
        like = node.output.type if node.output.dtype is not DType.INT64 else None
        return b.add(op, x.value(), *(term.value() for term in others), like=like)

    narrowed = rebuild(graph, visit, given)
    for old, new in (graph.inputs, narrowed.inputs), (graph.outputs, narrowed.outputs):
        for port in old:
            if old[port].dtype is not new[port].dtype:
                diagnostics.note(f"{port} is int32 instead of int64, which TOSA 1.0 lacks.")
    return narrowed


def _is_only_an_index(value: Value, graph: Graph) -> bool:
    users = graph.users[value]
    return all(isinstance(node.op, ops.Gather) and node.input is not value for node in users)
