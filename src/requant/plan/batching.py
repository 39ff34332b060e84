"""Running several samples as one, so that dense layers load each weight once for all of them."""

from collections.abc import Sequence
from dataclasses import replace

from requant import ops, prims
from requant.ir import Graph, Node, Rewriter, Value, rebuild

_LEAST_DENSE_SHARE = 0.1


def gains_by_batching(graph: Graph) -> bool:
    """Whether samples can be batched, and much of the work is on weights that are used once."""
    dense = total = 0
    for node in graph.nodes:
        if isinstance(node.op, prims.Conv | prims.DepthwiseConv):
            positions = node.output.type.size // node.output.shape[3]
            total += node.inputs[1].type.size * positions
            dense += node.inputs[1].type.size * (positions == 1)
    ports = [*graph.inputs.values(), *graph.outputs.values()]
    can_batch = all(map(_is_one_sample, ports)) and all(map(_keeps_samples_apart, graph.nodes))
    return can_batch and dense > _LEAST_DENSE_SHARE * total


def batched(graph: Graph, count: int) -> Graph:
    """`graph` with `count` in place of the 1 that leads the shape of every value."""

    def visit(node: Node, b: Rewriter) -> Sequence[Value]:
        op = node.op
        if isinstance(op, ops.Reshape):
            op = ops.Reshape((count, *node.output.shape[1:]))
        return [b.add(op, *map(b.mapped, node.inputs), like=node.output.type)]

    types = {port: replace(x.type, shape=(count, *x.shape[1:])) for port, x in graph.inputs.items()}
    return rebuild(graph, visit, types)


def _is_one_sample(value: Value) -> bool:
    return not value.is_constant and value.shape[:1] == (1,)


def _keeps_samples_apart(node: Node) -> bool:
    computed = [value for value in node.inputs if not value.is_constant]
    if not computed or not all(map(_is_one_sample, [*computed, node.output])):
        return False
    match node.op:
        case prims.Elementwise() | ops.Select():
            return all(value.rank == node.output.rank > 1 for value in computed)
        case prims.Reduce(axis=axis):
            return bool(axis)
        case ops.Concat(axis=axis):
            return bool(axis) and len(computed) == len(node.inputs)
    by_picture = prims.Conv | prims.DepthwiseConv | prims.WindowMax | prims.WindowAverage
    return isinstance(node.op, by_picture | ops.Reshape)
