"""Telling the user where the solution departs from what was asked for, or trained."""

from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np

from requant import ops
from requant.ir import Node, Quantization, is_a
from requant.quantizer.assignment import IN_FLOAT, Assignment, assign_types
from requant.quantizer.concatenations import warn_of_lost_parts
from requant.quantizer.floor import widens
from requant.quantizer.problem import Problem
from requant.quantizer.rules import layer_name, operand_anchor
from requant.quantizer.trained import span, trained_grid
from requant.quantizer.weights import bias_room
from requant.solver import FLOAT, Anchor, Cluster, Fixed, Interval, Range, Salience, Solution
from requant.support.diagnostics import note, warn
from requant.support.wording import some

_SLIGHT = 0.01
"""The share of a range that may be cut off without a word."""

_DEEP = 100
"""A logarithm is flagged if its operand falls to this many times less than a step."""


def diagnose_solution(problem: Problem, solution: Solution, widened: Container[str] = ()) -> None:
    """The floor gives its own account of the layers that it `widened`."""
    assignments = {n: a for n, a in assign_types(problem).items() if n.layer not in widened}
    for (outcome, in_float), layers in _retyped(assignments, solution).items():
        names = dict.fromkeys(layers)
        if in_float:
            warn(f"{outcome}: {', '.join(names)}.")
        else:
            note(f"{outcome}: {some(names)}.")
    for find in (_changed_grids, _trimmed_biases, _overridden, _clipped, _floored_logarithms):
        for message in find(problem, solution):
            warn(message)
    _note_requantizes(solution)
    warn_of_lost_parts(problem, solution)


def _retyped(
    assignments: Mapping[Node, Assignment], solution: Solution
) -> dict[tuple[str, bool], list[str]]:
    """The layers that lack the types asked for: by outcome, and whether that is float."""
    outcomes: dict[tuple[str, bool], list[str]] = {}
    for node, assignment in assignments.items():
        layer, obstacle = assignment.layer, assignment.obstacle
        in_float = solution[(layer.results + layer.operands)[0]].candidate == FLOAT
        if assignment.wanted == IN_FLOAT:
            outcome, in_float = "Left in float, as asked", False
        elif in_float:
            outcome = (
                f"{node.op.name} stays in float ({obstacle or 'it lies between float layers'})"
            )
        elif obstacle and layer.types.activations is assignment.wanted.activations:
            outcome = f"{node.op.name} keeps {layer.types.weights} weights ({obstacle})"
        elif obstacle:
            outcome = f"{node.op.name} computes in {layer.types.activations} ({obstacle})"
        else:
            continue
        outcomes.setdefault((outcome, in_float), []).append(node.layer)
    return outcomes


def _changed_grids(problem: Problem, solution: Solution) -> Iterator[str]:
    by_cause: dict[str, list[str]] = {}
    for anchor, trained in _trained_anchors(problem):
        cluster = solution[anchor]
        if cluster.quantization and (change := _change(trained.grid, cluster.quantization)):
            why = _causes(cluster, Salience.TRAINED) or (
                f"{problem.description.name} cannot hold its grid in {cluster.candidate} "
                "under these options"
            )
            by_cause.setdefault(why, []).append(f"  {anchor.tensor} ({span(trained)}): {change}")
    for why, lines in by_cause.items():
        yield "\n".join([f"These trained ranges had to change, as {why}:", *dict.fromkeys(lines)])


def _trained_anchors(problem: Problem) -> Iterator[tuple[Anchor, ops.FakeQuant]]:
    for node in problem.graph.nodes:
        if trained := trained_grid(node):
            is_result = node.output.dtype.is_float
            yield Anchor(layer_name(node)) if is_result else operand_anchor(node, 0), trained
        for index, value in enumerate(node.inputs):
            if value.name in problem.trained:
                yield operand_anchor(node, index), problem.trained[value.name]


def _change(trained: Quantization, solved: Quantization) -> str | None:
    """How the steps differ. A zero point may move freely: it only renumbers the codes."""
    old, new = np.array(trained.scales), np.array(solved.scales)
    if old.size == new.size == 1:
        return None if old == new else f"from scale {trained.scale:.6g} to {solved.scale:.6g}"
    if old.size != new.size and min(old.size, new.size) > 1:
        return "to scales along another axis"
    changed = old != new
    return f"in {changed.sum()} of {changed.size} channels" if changed.any() else None


def _trimmed_biases(problem: Problem, solution: Solution) -> Iterator[str]:
    """Where a bias is cut, to spare the trained scale of its weights."""
    for node in problem.graph.nodes:
        if not is_a(node, ops.Weighted) or len(node.inputs) < 3:
            continue
        if node.inputs[1].name not in problem.trained:
            continue
        data, weights, bias = (solution[operand_anchor(node, index)] for index in range(3))
        if weights.quantization and bias.quantization:
            codes = weights.quantization.quantize(node.inputs[1].array, weights.candidate.dtype)
            room = bias_room(problem, node.op, data.candidate.dtype, codes)
            cuts = np.abs(node.inputs[2].array) - room * np.array(bias.quantization.scales)
            if (cuts > 0).any():
                yield (
                    f"{node.layer}: its bias is cut by up to {cuts.max():.2g} "
                    f"in {(cuts > 0).sum()} of {cuts.size} channels, "
                    "where it would overflow the accumulator."
                )


def _overridden(problem: Problem, solution: Solution) -> Iterator[str]:
    """What a recipe demanded in vain."""
    for fact in problem.facts:
        if isinstance(fact, Range | Fixed) and fact.salience is Salience.RECIPE:
            cluster = solution[fact.anchor]
            if cluster.quantization is None:
                yield f"{fact.anchor}: it stays in float, so it cannot have {fact}."
            elif why := _causes(cluster, Salience.RECIPE):
                yield f"{fact.anchor}: it has {cluster.quantization} instead of {fact}: {why}."


def _clipped(problem: Problem, solution: Solution) -> Iterator[str]:
    """Where the samples overran a grid that a kernel insists on."""
    for cluster in solution.clusters:
        for fact in cluster.deciders:
            seen = problem.statistics.get(fact.anchor.tensor)
            if isinstance(fact, Fixed) and fact.salience is Salience.REQUIRED and seen:
                storage = cluster.candidate
                held = Interval.of_codes(fact.quantization, storage.lowest, storage.highest)
                if not held.holds(seen.range, slack=_SLIGHT * held.width):
                    yield f"{fact.anchor}: {seen.range} is clipped to {held}, as {fact.why}."


def _floored_logarithms(problem: Problem, solution: Solution) -> Iterator[str]:
    """Codes are evenly spaced, so they lack most of the decades that a spectrum spans."""
    if widens(problem.options):
        return
    for node in problem.graph.nodes:
        if not isinstance(node.op, ops.Log):
            continue
        seen = problem.observed(node.input)
        coded = solution[Anchor(node.input.name)] if seen.is_finite else None
        if coded and coded.quantization and 0 < seen.low * _DEEP < coded.quantization.scale:
            yield (
                f"{node.layer}: it takes logarithms of values from {seen}, but in "
                f"{coded.candidate.dtype} all below {coded.quantization.scale:.3g} count as that. "
                "If they matter, --min-sqnr widens the layers that it takes."
            )


def _causes(cluster: Cluster, salience: Salience) -> str:
    """Why a fact of this salience did not decide a cluster."""
    above = [fact for fact in cluster.deciders if fact.salience > salience]
    return _join(each.why for each in (*above, *cluster.raised_by))


def _note_requantizes(solution: Solution) -> None:
    """Where a trained tensor has to meet another scale."""
    tensors = []
    for link in solution.conversions:
        ends = [solution[anchor] for anchor in link.anchors]
        if all(end.quantization for end in ends) and Salience.TRAINED in (e.salience for e in ends):
            tensors.append(link.source.tensor)
    if tensors:
        listed = some(dict.fromkeys(tensors))
        note(f"To keep trained ranges where scales must meet, these are requantized: {listed}.")


def _join(reasons: Iterable[str]) -> str:
    return "; ".join(sorted(set(reasons)))
