"""Ranges without samples, for the tensors inside a layer that is composed of several operators.

Training sees such a layer whole, and gives a range only to what enters and leaves it.
"""

import itertools

import numpy as np

from requant import ops
from requant.ir import Graph, Node, Value
from requant.quantizer.calibration import Statistics, TensorStatistics
from requant.quantizer.trained import span, trained_grid
from requant.solver import Interval

_POINTS = 1025
"""How many values of each operand's range are tried. The functions are smooth between them."""

_AMONG_OPERANDS = (
    *(ops.Movement, ops.Select, ops.Pool, ops.Resize),
    *(ops.Mean, ops.ReduceMin, ops.ReduceMax),
)


def derive_ranges(graph: Graph) -> Statistics:
    """Bounds that follow from trained ranges, for the tensors that the user's model cannot name."""
    bounds: dict[Value, Interval] = {}
    for node in graph.nodes:
        operands = [_bound(each, bounds) for each in node.inputs if each.dtype.is_float]
        if trained := trained_grid(node):
            bounds[node.output] = span(trained)
        elif operands and all(each.is_finite for each in operands):
            bounds |= dict.fromkeys(node.outputs, _of_results(node, operands))
    return {
        value.name: TensorStatistics(*bound, origin="it follows from trained ranges")
        for value, bound in bounds.items()
        if bound.is_finite and _is_inner(graph, value)
    }


def _bound(value: Value, bounds: dict[Value, Interval]) -> Interval:
    if value.is_constant:
        return Interval(
            float(value.array.min(initial=np.inf)), float(value.array.max(initial=-np.inf))
        )
    return bounds.get(value, Interval())


def _of_results(node: Node, operands: list[Interval]) -> Interval:
    match node.op:
        case ops.Div() if operands[1].low <= 0 <= operands[1].high:
            return Interval()
        case ops.Pointwise() | ops.Binary():
            x, *others = operands
            line = np.append(np.linspace(*x, _POINTS), np.clip(0, *x))
            with np.errstate(all="ignore"):
                tried = [
                    node.op.evaluate(line, *map(np.array, ends))
                    for ends in itertools.product(*others)
                ]
            return Interval(float(np.min(tried)), float(np.max(tried)))
        case ops.Softmax():
            return Interval(0, 1)
        case _ if isinstance(node.op, _AMONG_OPERANDS):
            return Interval.hull([*operands, Interval(0, 0)])
    return Interval()


def _is_inner(graph: Graph, value: Value) -> bool:
    readers = graph.users[value]
    layer = value.producer.layer if value.producer else None
    return value.dtype.is_float and bool(readers) and all(node.layer == layer for node in readers)
