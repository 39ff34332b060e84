"""A rough cost of a layer, by which widening spends the least time on the device."""

import math

from requant import ops, prims
from requant.ir import Node

_MACS_PER_VALUE = 16
"""Writing a result takes about as long as this many multiply-adds."""


def work(node: Node) -> int:
    """In int8 multiply-adds. `Description.costs` has the factor for each type."""
    return count_macs(node) + _MACS_PER_VALUE * sum(value.type.size for value in node.outputs)


def count_macs(node: Node) -> int:
    """A subgraph that runs an unknown number of times counts once."""
    match node.op:
        case ops.Nesting(bodies=bodies):
            times = node.op.steps if isinstance(node.op, ops.Scan) else 1
            return times * sum(count_macs(each) for body in bodies for each in body.nodes)
        case ops.Stateful(states=states):
            weights = node.inputs[1 + states : 3 + states]
            return math.prod(node.input.shape[:-1]) * sum(each.type.size for each in weights)
        case ops.TransposeConv2D() | prims.TransposeConv():
            return node.input.type.size * node.inputs[1].type.size // node.input.shape[-1]
        case ops.BatchMatMul(transpose_a=True):
            return node.output.type.size * node.input.shape[-2]
        case ops.BatchMatMul() | prims.MatMul():
            return node.output.type.size * node.input.shape[-1]
        case ops.Weighted() | prims.Product():
            return node.output.type.size * node.inputs[1].type.size // node.output.shape[-1]
    return 0
