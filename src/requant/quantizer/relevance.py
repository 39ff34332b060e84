"""Which of a tensor's values matter: those that some reader can tell from the nearest end.

No range need be spent on the rest. Above all, a sentinel such as the -3.4e38 that pads a max
pool's input must not set a scale; it saturates to the lowest code, which serves as well.
"""

import math
from collections.abc import Iterator, Sequence

from requant import ops
from requant.ir import DType, Node, Op, Value
from requant.options import Effort
from requant.passes.matching import made_by
from requant.quantizer.problem import Problem
from requant.quantizer.rules import Layer
from requant.quantizer.trained import span, trained_grid
from requant.solver import Anchor, Cap, Interval, Range, Salience

_EXTREMES = (ops.Minimum, ops.Maximum, ops.MaxPool, ops.ReduceMin, ops.ReduceMax)

_SELECTING = (*_EXTREMES, ops.Movement, ops.Select, ops.ResizeNearest)
"""Operators whose results are some of their operands' values, so that clipping passes through."""

_SENTINEL_REACH = 16
"""A value is a sentinel if it lies this many times further out than all that is selected."""

_GELU_FLOOR = -5.0
"""Below it GELU is within 2e-6 of zero."""


def relevance_caps(problem: Problem, layers: Sequence[Layer]) -> Iterator[Cap]:
    """A cap on each operand that is partly ignored, and on each tensor whose readers all agree."""
    graph = problem.graph
    decided = {
        fact.anchor: fact.ends
        for fact in problem.facts
        if isinstance(fact, Range) and fact.salience >= Salience.TRAINED
    }
    heeded: dict[Value, list[Interval]] = {value: [Interval()] for value in graph.outputs.values()}

    def relevant(value: Value) -> Interval:
        return decided.get(Anchor(value.name)) or Interval.hull(heeded.get(value, [Interval()]))

    for layer in reversed(layers):
        node = layer.node
        interval = _heeded_by(problem, layer, Interval.hull(map(relevant, node.outputs)))
        for index, value in enumerate(node.inputs):
            if value.dtype.is_float:
                heeded.setdefault(value, []).append(interval)
                if interval != Interval():
                    why = f"what lies beyond makes no difference after {layer.title}"
                    yield Cap(layer.operand(index), *interval, why=why)
    for value, intervals in heeded.items():
        if not value.is_constant and (interval := Interval.hull(intervals)) != Interval():
            yield Cap(Anchor(value.name), *interval, why="its readers ignore what lies beyond")


def _heeded_by(problem: Problem, layer: Layer, of_results: Interval) -> Interval:
    node = layer.node
    if trained := trained_grid(node):
        return span(trained)
    if isinstance(node.op, ops.Clamp):
        return of_results.clipped(Interval(node.op.low, node.op.high))
    if isinstance(node.op, _SELECTING):
        return of_results.clipped(_selected(problem, node))
    if problem.options.effort is Effort.MINMAX:
        return Interval()
    return unsaturated(node, layer.types.activations.bits)


def _selected(problem: Problem, node: Node) -> Interval:
    """The values that a maximum or a minimum can pick."""
    limits = [problem.observed(value) for value in node.inputs if value.is_constant]
    low, high = Interval()
    if isinstance(node.op, _EXTREMES):
        offered = Interval.hull(map(problem.observed, node.inputs))
        picked = problem.observed(node.output)
        reach = _SENTINEL_REACH * picked.width
        low = picked.low if offered.low < -reach else low
        high = picked.high if offered.high > reach else high
    if limits and isinstance(node.op, ops.Maximum):
        low = max(low, limits[0].low)
    if limits and isinstance(node.op, ops.Minimum):
        high = min(high, limits[0].high)
    return Interval(low, high)


def unsaturated(node: Node, bits: int) -> Interval:
    """Where a function is still over half a step of its result from its limit."""
    reach = (min(bits, DType.INT16.bits) + 1) * math.log(2)
    if is_silu(node):
        return Interval(low=-reach - 1)  # the gate is shut there, whichever way it rounds
    by_operator: dict[type[Op], Interval] = {
        ops.Logistic: Interval(-reach, reach),
        ops.Tanh: Interval(-reach / 2, reach / 2),
        ops.Elu: Interval(low=-reach),
        ops.Gelu: Interval(low=_GELU_FLOOR),
        ops.HardSwish: Interval(low=-3.0),
    }
    return by_operator.get(type(node.op), Interval())


def is_silu(node: Node) -> bool:
    if not isinstance(node.op, ops.Mul):
        return False
    gates = [made_by(value, ops.Logistic) for value in node.inputs]
    return any(gate and gate.input in node.inputs for gate in gates)
