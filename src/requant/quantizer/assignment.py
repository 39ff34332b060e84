"""Which types each layer may compute in: those asked for, or the nearest that have a kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

from requant import ops
from requant.ir import DType, Node
from requant.legalize import has_computed_parameters
from requant.quantizer.problem import Problem
from requant.quantizer.rules import Layer, LayerTypes, layer_name
from requant.quantizer.softmax import is_flat_softmax
from requant.quantizer.trained import storage_for_weights, trained_grid
from requant.solver import FLOAT, Candidate, Interval
from requant.support.errors import Refusal, UnsupportedError

IN_FLOAT = LayerTypes(DType.FLOAT32)


@dataclass(frozen=True)
class Assignment:
    layer: Layer
    allowed: frozenset[Candidate]
    """The solver chooses among these. Only a layer that follows its neighbours has several."""
    wanted: LayerTypes
    obstacle: str | None = None
    """Why it did not get the types that were wanted."""


def assign_types(problem: Problem) -> dict[Node, Assignment]:
    """An assignment for each node that reads or writes real values."""
    assignments, refusals = {}, []
    for node in problem.graph.nodes:
        if any(value.dtype.is_float for value in node.inputs + node.outputs):
            found = _assign(problem, node)
            if isinstance(found, Refusal):
                refusals.append(found)
            else:
                assignments[node] = found
    if refusals:
        headline = f"{problem.description.name} cannot run these layers, in integers or in float:"
        advice = "Cut them off with --inputs or --outputs, or choose another target."
        if any("--integer-only" in each.reason for each in refusals):
            advice = "Cut them off with --inputs or --outputs, or leave --integer-only out."
        raise UnsupportedError(headline, refusals, advice)
    return assignments


def _assign(problem: Problem, node: Node) -> Assignment | Refusal:
    if trained_grid(node):
        plain = LayerTypes(problem.options.activations)
        layer = Layer(node, plain, _candidate(problem, plain))
        return Assignment(layer, frozenset([layer.candidate]), plain)

    wanted = _wanted(problem, node)
    viable = (each for each in _fallbacks(problem, wanted) if not _obstacle(problem, node, each))
    types = next(viable, None)
    obstacle = None if types == wanted else _obstacle(problem, node, wanted)
    if types is None:
        reasons = dict.fromkeys([obstacle, _obstacle(problem, node, IN_FLOAT)])
        return Refusal(node.layer, node.op.name, "; ".join(map(str, reasons)))

    layer = Layer(node, types, _candidate(problem, types))
    allowed = {layer.candidate}
    is_named = layer_name(node) in problem.types
    # A table of embeddings may be most of a model, so it does not widen for its readers' sake.
    is_table = isinstance(node.op, ops.Gather) and node.input.is_constant and node.input.rank > 1
    if problem.follows(node) and not is_named and not is_table:
        allowed |= {_candidate(problem, each) for each in viable}
    return Assignment(layer, frozenset(allowed), wanted, obstacle)


def _wanted(problem: Problem, node: Node) -> LayerTypes:
    options = problem.options
    asked = problem.types.get(layer_name(node), LayerTypes(options.activations, options.weights))
    if isinstance(node.op, ops.Scan) and not asked.activations.is_float:
        return LayerTypes(problem.loop_type)
    if not isinstance(node.op, ops.Weighted) or asked.activations.is_float:
        return LayerTypes(asked.activations)
    if trained := problem.trained.get(node.inputs[1].name):
        narrowest = asked._replace(weights=storage_for_weights(trained, node.inputs[1]))
        return LayerTypes(asked.activations) if _obstacle(problem, node, narrowest) else narrowest
    return asked


def _fallbacks(problem: Problem, wanted: LayerTypes) -> Iterator[LayerTypes]:
    """Wider weights, then the other activation type, then float."""
    yield wanted
    if wanted != IN_FLOAT:
        order = dict.fromkeys([wanted.activations, *problem.candidates, DType.FLOAT32])
        yield from (LayerTypes(dtype) for dtype in order if LayerTypes(dtype) != wanted)


def _candidate(problem: Problem, types: LayerTypes) -> Candidate:
    return FLOAT if types == IN_FLOAT else problem.candidates[types.activations]


def can_compute(problem: Problem, node: Node, types: LayerTypes) -> bool:
    return not trained_grid(node) and not _obstacle(problem, node, types)


def _obstacle(problem: Problem, node: Node, types: LayerTypes) -> str | None:
    description = problem.description
    if types == IN_FLOAT and problem.options.integer_only:
        return "--integer-only forbids float"
    if types == IN_FLOAT:
        return description.declines(node, types)
    if types.activations not in description.storage:
        return f"{description.name} has no {types.activations} activations"
    if types.weights not in description.weights:
        return f"{description.name} has no {types.weights} weights"
    return (
        _lacks_integer_form(problem, node)
        or description.declines(node, types)
        or _is_out_of_reach(problem, node, types)
        or _is_too_coarse(problem, node, types)
    )


def _is_too_coarse(problem: Problem, node: Node, types: LayerTypes) -> str | None:
    can_widen = types.activations is DType.INT8 and DType.INT16 in problem.candidates
    if can_widen and is_flat_softmax(problem, node):
        return "its probabilities are too small for the 256ths of int8"
    return None


def _is_out_of_reach(problem: Problem, node: Node, types: LayerTypes) -> str | None:
    """Some kernels take only small scales."""
    if not problem.limits_scale(node, types):
        return None
    seen = Interval.hull(problem.observed(each) for each in node.inputs if each.dtype.is_float)
    if not seen.is_finite:
        return None
    scale = _candidate(problem, types).scale_for(seen)
    if problem.description.limits.declines(node, *types, scale=scale):
        return f"its {types.activations} kernel cannot take values from {seen}"
    return None


def _lacks_integer_form(problem: Problem, node: Node) -> str | None:
    match node.op:
        case ops.Conversion():
            return "it converts plain values, which have no scale"
        case ops.Weighted() if has_computed_parameters(node):
            return "its weights or its bias are computed, not constant"
        case ops.Div() if not node.inputs[1].is_constant:
            divisor = problem.observed(node.inputs[1])
            if divisor.is_finite and divisor.low < 0 < divisor.high:
                return "its divisor takes both signs, so it would round to zero"
    return None
