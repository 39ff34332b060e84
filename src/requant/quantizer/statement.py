"""Stating a problem as constraints, and solving them."""

import math
from collections.abc import Iterator

from requant import ops
from requant.ir import DType, Value
from requant.legalize import operand_type
from requant.ops.pointwise import activation_of
from requant.quantizer.assignment import Assignment, assign_types
from requant.quantizer.problem import Problem
from requant.quantizer.recurrent import recurrent_constraints
from requant.quantizer.relevance import relevance_caps
from requant.quantizer.rules import (
    Layer,
    couple_all,
    independent,
    is_decision,
    operand_anchor,
    port_anchor,
)
from requant.quantizer.softmax import softmax_constraints
from requant.quantizer.trained import TRAINED_REASON, span, store, trained_grid
from requant.quantizer.weights import weight_constraints
from requant.solver import (
    FLOAT,
    Allow,
    Anchor,
    Candidate,
    Cap,
    Constraint,
    Couple,
    Fixed,
    Floor,
    Link,
    Range,
    Salience,
    Solution,
    solve,
)

_TOLERATED_WIDENING = {DType.INT8: 2, DType.INT16: 64}
"""By how much a tensor's range may grow to spare a requantize, if other layers read it too."""


def solve_problem(problem: Problem) -> Solution:
    """It is pure, and reports nothing, so it can be run again and again."""
    constraints = list(state_constraints(problem))
    preferred = [*problem.candidates.values(), FLOAT]
    others = {c for each in constraints if isinstance(each, Allow) for c in each.candidates}
    return solve(constraints, preferred + list(others.difference(preferred)))


def state_constraints(problem: Problem) -> Iterator[Constraint]:
    assignments = assign_types(problem)
    yield from input_constraints(problem)
    for position, assignment in enumerate(assignments.values()):
        layer = assignment.layer
        if isinstance(layer.node.op, ops.Scan | ops.Lstm) and layer.candidate != FLOAT:
            yield from recurrent_constraints(problem, layer, position)
        else:
            yield from _operands(problem, assignment, position)
            yield from _results(problem, assignment)
    outputs = list(output_constraints(problem))
    yield from outputs
    yield from _states(problem)
    layers = [each.layer for each in assignments.values()]
    yield from relevance_caps(problem, layers)
    yield from softmax_constraints(problem, layers, outputs)
    yield from problem.facts


def _operands(problem: Problem, assignment: Assignment, position: int) -> Iterator[Constraint]:
    layer, node = assignment.layer, assignment.layer.node
    has_weights = isinstance(node.op, ops.Weighted) and layer.candidate != FLOAT
    for index, value in enumerate(node.inputs[:1] if has_weights else node.inputs):
        if not value.dtype.is_float:
            continue
        anchor, candidate = layer.operand(index), layer.candidate
        dtype = operand_type(node, index, layer.types.activations)
        if dtype is layer.types.activations:
            yield _allow(assignment, anchor)
        else:
            candidate = problem.candidates[dtype]
            yield Allow(anchor, frozenset([candidate]), why=f"{layer.title} needs it as {dtype}")
        if value.is_constant:
            yield from _constant(problem, layer, index, candidate)
        else:
            objection = _why_not_share(problem, layer, value)
            why = objection or f"{layer.title} reads it"
            yield Link(anchor, Anchor(value.name), position, apart=bool(objection), why=why)
    if has_weights:
        yield from weight_constraints(problem, layer)


def _why_not_share(problem: Problem, layer: Layer, value: Value) -> str | None:
    """Why an operand is not to share the scale of the tensor that it reads, though it could."""
    if layer.candidate == FLOAT:
        return None
    # Several operands would join each other's clusters.
    if len(layer.operands) > 1 and problem.limits_scale(layer.node, layer.types):
        return f"{layer.title} might be handed a larger scale than it can take"
    if _deserves_own_scale(problem, layer, value):
        return f"{layer.title} needs a range too wide for the tensor's other readers"
    return None


def _deserves_own_scale(problem: Problem, layer: Layer, value: Value) -> bool:
    """Whether taking the scale of a much wider result would cost the operand's other readers."""
    node, graph = layer.node, problem.graph
    if len(layer.operands) < 2 or not problem.follows(node):
        return False
    others = len(graph.users[value]) - 1
    while (maker := value.producer) and problem.follows(maker) and len(maker.inputs) == 1:
        others += len(maker.outputs) - 1 + (value in graph.outputs.values())
        value = maker.input
        others += len(graph.users[value]) - 1
    if not others and value not in graph.outputs.values():
        return False
    tolerated = _TOLERATED_WIDENING[layer.types.activations] * problem.observed(value).width
    return 0 < tolerated < problem.observed(node.output).width < math.inf


def _constant(
    problem: Problem, layer: Layer, index: int, candidate: Candidate
) -> Iterator[Constraint]:
    """Each reader of a constant gets a copy that suits it."""
    anchor, value = layer.operand(index), layer.node.inputs[index]
    yield problem.range_of(value, anchor)
    trained = problem.trained.get(value.name)
    if trained and candidate != FLOAT and not problem.follows(layer.node):
        yield _keep(trained, anchor, candidate)


def _results(problem: Problem, assignment: Assignment) -> Iterator[Constraint]:
    layer, node = assignment.layer, assignment.layer.node
    for anchor in layer.results:
        yield _allow(assignment, anchor)
    if trained := trained_grid(node):
        yield from _trained_layer(layer, trained)
        return
    in_float = layer.candidate == FLOAT
    if not in_float:
        yield from (problem.description.rules.find(node.op) or independent)(layer)
    for value in node.outputs:
        if not value.dtype.is_float:
            continue
        anchor = Anchor(value.name)
        if in_float or not problem.follows(node):
            yield problem.range_of(value, anchor)
        elif seen := problem.statistics.get(value.name):
            yield Cap(anchor, seen.low, seen.high, why=seen.origin)
    yield from _activation(problem, layer)


def _activation(problem: Problem, layer: Layer) -> Iterator[Constraint]:
    clamp = activation_of(layer.node)
    if clamp == ops.UNCLAMPED or not layer.results:
        return
    if layer.node.output.name in problem.statistics:  # a clamp is no substitute for samples
        yield Cap(layer.result, clamp.low, clamp.high, why=f"{layer.title} clamps it")
    if clamp in (ops.RELU6, ops.RELU_N1_TO_1):
        why = f"{layer.title} holds its limits as 32-bit codes"
        yield Floor(layer.result, clamp.high / 2**30, why=why)


def _trained_layer(layer: Layer, trained: ops.FakeQuant) -> Iterator[Constraint]:
    anchor = (layer.results + layer.operands)[0]
    yield from couple_all(layer)
    yield _keep(trained, anchor, layer.candidate)
    yield Cap(anchor, *span(trained), why=TRAINED_REASON)


def _keep(trained: ops.FakeQuant, anchor: Anchor, candidate: Candidate) -> Constraint:
    """The trained grid or, where the type cannot hold that, its range."""
    if stored := store(trained, candidate):
        return Fixed(anchor, stored.grid, Salience.TRAINED, why=TRAINED_REASON)
    return Range(anchor, *span(trained), Salience.TRAINED, why="it was trained in this range")


def _allow(assignment: Assignment, anchor: Anchor) -> Allow:
    layer = assignment.layer
    if len(assignment.allowed) > 1:
        why = f"{layer.title} takes the type of its neighbours"
    else:
        because = f", as {assignment.obstacle}" if assignment.obstacle else ""
        why = f"{layer.title} computes in {layer.types.activations}{because}"
    return Allow(anchor, assignment.allowed, why=why)


def input_constraints(problem: Problem) -> Iterator[Constraint]:
    signals = problem.graph.signals
    for port, value in problem.graph.inputs.items():
        if not value.dtype.is_float:
            continue
        if port in signals:
            allowed = _allowed(problem, value, problem.options.input_type)
            yield Allow(Anchor(value.name), allowed, why="it is an input")
        yield problem.range_of(value, Anchor(value.name))


def output_constraints(problem: Problem) -> Iterator[Constraint]:
    graph = problem.graph
    for port, value in graph.outputs.items():
        if not value.dtype.is_float:
            continue
        anchor = port_anchor(port, value.name)
        asked = problem.options.output_type or (DType.FLOAT32 if is_decision(value) else None)
        if port in graph.free_outputs:
            yield Allow(anchor, _allowed(problem, value, asked), why="it is an output")
        if value.is_constant:
            yield problem.range_of(value, anchor)
        else:
            yield Link(anchor, Anchor(value.name), len(graph.nodes), why="it is an output")


def _states(problem: Problem) -> Iterator[Constraint]:
    graph, held = problem.graph, ops.held_variables(problem.graph)
    for state in graph.states:
        x, y = graph.inputs[state.input], graph.outputs[state.output]
        if not x.dtype.is_float:
            continue
        anchor, why = Anchor(x.name), f"{state.output} is copied to {state.input} for the next step"
        yield Couple(anchor, port_anchor(state.output, y.name), why=why)
        if state in held:
            (holder,) = graph.users[x]
            for other in (operand_anchor(holder, holder.inputs.index(x)), Anchor(y.name)):
                yield Couple(anchor, other, why=f"{holder.layer} updates it in place")
            continue
        widest = max(x, y, key=lambda end: problem.port_types.get(end.name, DType.BOOL).bits)
        allowed = _allowed(problem, widest, None)
        if state.is_variable and widest.name not in problem.port_types:
            allowed |= {FLOAT}  # Nobody sees it, so it may follow float layers.
        yield Allow(anchor, allowed, why="it is a state")


def _allowed(problem: Problem, port: Value, asked: DType | None) -> frozenset[Candidate]:
    """The types that the integer graph may have at a port. A later pass bridges what remains."""
    integers = frozenset(problem.candidates.values())
    if own := problem.port_types.get(port.name):
        return frozenset([problem.candidates.get(own, FLOAT)])
    if asked is None:
        least = problem.options.activations.bits
        return frozenset(each for each in integers if each.dtype.bits >= least)
    if asked is DType.FLOAT32:
        return integers | {FLOAT}
    return frozenset(each for each in integers if each.dtype.bits == asked.bits) or integers
