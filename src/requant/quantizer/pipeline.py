"""Quantizing a model, from the float graphs to the integer ones."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from requant.data import Samples
from requant.ir import DType, Graph, Model, Signature
from requant.options import QuantizeOptions
from requant.passes.simplification import widen_halves
from requant.quantizer.assignment import assign_types, can_compute
from requant.quantizer.bounds import derive_ranges
from requant.quantizer.calibration import TensorStatistics, observed_values
from requant.quantizer.casts import tabulate_casts, with_index_inputs
from requant.quantizer.concatenations import split_outputs
from requant.quantizer.diagnostics import diagnose_solution
from requant.quantizer.domains import calibrate_problem
from requant.quantizer.energies import widen_energies
from requant.quantizer.floor import hold_to_floor, widens
from requant.quantizer.loops import quantize_loops
from requant.quantizer.masks import tame_masks
from requant.quantizer.measurement import Measurement
from requant.quantizer.mixed_precision import Narrowing, keep_in_int8
from requant.quantizer.preparation import prepare
from requant.quantizer.problem import Description, Problem
from requant.quantizer.recipe import Entries, Recipe, read_recipe
from requant.quantizer.recipe.matching import check_patterns, follow_entries
from requant.quantizer.refine import Refined, Trial, refine, shared_layers
from requant.quantizer.rules import LayerTypes, layer_name
from requant.quantizer.trained import trained_grid
from requant.quantizer.variances import steady_variances
from requant.quantizer.widening import Widening, with_entries
from requant.runtime.batches import blas_threads
from requant.solver import Solution, UnknownRangeError
from requant.support.diagnostics import collect_remarks, note, repeat
from requant.support.errors import SamplesError

_MOST_TENSORS_LISTED = 40

_Settled = tuple[Widening, Refined, Measurement | None]


@dataclass(frozen=True, eq=False)
class Quantized:
    model: Model
    source: Model
    """The float model that it was made from, with the same tensor names and ports."""
    problems: tuple[Problem, ...]
    """One for each graph, with its statistics. So too for `solutions`."""
    solutions: tuple[Solution, ...]
    layers: Entries
    """What was decided about single layers. As a recipe, it gives this model again."""
    measurements: tuple[Measurement | None, ...] = ()
    """One for each graph, if it was measured."""


@blas_threads(1)
def quantize_model(
    model: Model,
    samples: Sequence[Samples | None] | None,
    description: Description,
    options: QuantizeOptions,
    *,
    assume: tuple[float, float] | None = None,
    measure: bool = True,
    excess: Callable[[Graph], int] | None = None,
) -> Quantized:
    """Quantize each graph on its own samples.

    Without samples, ranges must come from training or a recipe, unless each tensor is to `assume`
    one: that tells the types and the refusals, and nothing about accuracy. Unless it is to
    `measure`, the result is measured only where the floor needs that. `excess` tells by how
    many bytes an integer graph is too large, which int4 weights then save.
    """
    recipe = read_recipe(options.recipe) if options.recipe else Recipe()
    samples = samples or [None] * len(model.graphs)
    problems = list(map(partial(_prepare, description, options), model.graphs, samples))
    samples = [
        own and own.retyped(problem.graph.input_types)
        for own, problem in zip(samples, problems, strict=True)
    ]
    problems = [_sharing_variables(problem, model) for problem in problems]
    # Refuse now, rather than after calibration.
    check_patterns(recipe, [problem.graph for problem in problems])
    for problem in problems:
        assign_types(follow_entries(problem, recipe.layers))

    signatures = model.signatures
    for index, own in enumerate(samples):
        problems[index] = _observe(problems[index], own, assume)
        if options.split_outputs:
            problems[index], successors = split_outputs(problems[index])
            signatures = _rename_outputs(signatures, index, successors)
    source = replace(model, graphs=tuple(each.graph for each in problems), signatures=signatures)

    decide = partial(_decide, recipe.layers, measure or widens(options), excess)
    decided = map(decide, problems, samples, shared_layers(source.graphs))
    choices, trials, measurements = zip(*decided, strict=True)
    return Quantized(
        replace(source, graphs=tuple(trial.finished for trial in trials)),
        source,
        tuple(trial.problem for trial in trials),
        tuple(trial.solution for trial in trials),
        (*chain.from_iterable(choices), *recipe.layers),
        measurements,
    )


def _prepare(
    description: Description, options: QuantizeOptions, graph: Graph, samples: Samples | None
) -> Problem:
    graph = steady_variances(tame_masks(widen_halves(graph), samples), samples)
    graph = with_index_inputs(graph, options, samples)
    return tabulate_casts(prepare(graph, description, options), samples)


def _sharing_variables(problem: Problem, model: Model) -> Problem:
    """Entry points are quantized apart, so a variable that several have must stay in float."""
    owners = Counter(s.input for graph in model.graphs for s in graph.states if s.is_variable)
    shared = {x.name: DType.FLOAT32 for port, x in problem.graph.inputs.items() if owners[port] > 1}
    return replace(problem, port_types=shared) if shared else problem


def _observe(
    problem: Problem, samples: Samples | None, assume: tuple[float, float] | None
) -> Problem:
    graph = problem.graph
    if samples is not None:
        statistics = calibrate_problem(problem, samples)
    elif assume:
        assumed = TensorStatistics(*assume, origin="assumed")
        statistics = {value.name: assumed for value in observed_values(graph)}
    else:
        statistics = derive_ranges(graph)
    observed = replace(problem, statistics=statistics)
    return quantize_loops(observed, samples, partial(_observe, assume=assume))


def _decide(
    demanded: Entries,
    measure: bool,
    excess: Callable[[Graph], int] | None,
    problem: Problem,
    samples: Samples | None,
    shared: frozenset[str],
) -> tuple[Entries, Trial, Measurement | None]:
    """What was given other types, the trial, and its error. A recipe has the last word."""
    chosen = Entries()
    if problem.options.weights is DType.INT4:
        chosen = keep_in_int8(problem, samples, demanded)
    if samples is not None:
        chosen += widen_energies(problem, demanded)

    def settle(chosen: Entries) -> _Settled:
        def attempt(widened: Entries) -> Refined:
            typed = with_entries(problem, chosen + widened + demanded, samples)
            return refine(typed, samples, shared)

        if samples is not None and measure:
            return hold_to_floor(problem, samples, demanded, attempt)
        if (problem.options.min_sqnr or 0) > 0:
            raise SamplesError("--min-sqnr has nothing to measure on. Give --samples.")
        return Widening(), attempt(()), None

    if excess and samples is not None:
        typed = with_entries(problem, chosen + demanded, samples)
        narrowed, (widening, refined, measurement) = _within_flash(
            typed, samples, demanded, excess, lambda narrowed: settle(chosen + narrowed)
        )
        chosen += narrowed
    else:
        widening, refined, measurement = settle(chosen)
    trial = refined.trial
    try:
        diagnose_solution(trial.problem, trial.solution, _accounted_for(problem, widening))
    except UnknownRangeError as error:
        raise error if samples else _needs_samples(problem, error) from None
    for message in refined.notes:
        note(message)
    return chosen + widening.entries, trial, measurement


def _accounted_for(problem: Problem, widening: Widening) -> set[str]:
    """The layers that the floor has widened, and those that merely follow them."""
    asked = LayerTypes(problem.options.activations)
    return {
        node.layer
        for node in (problem.graph.nodes if widening else ())
        if layer_name(node) in widening.layers
        or (problem.follows(node) and can_compute(problem, node, asked))
    }


def _within_flash(
    problem: Problem,
    samples: Samples,
    demanded: Entries,
    excess: Callable[[Graph], int],
    settle: Callable[[Entries], _Settled],
) -> tuple[Entries, _Settled]:
    """Plain trials, which are quick, find the layers. Whatever the floor adds then takes more."""
    narrowing, trial = Narrowing(problem, samples, demanded), Trial(problem)
    while narrowing.save(excess(trial.finished)):
        trial = Trial(follow_entries(problem, narrowing.entries))
    while True:
        with collect_remarks() as remarks:
            settled = settle(narrowing.entries)
        trial = settled[1].trial
        if not narrowing.save(excess(trial.finished)):
            repeat(remarks)
            narrowing.report(trial)
            return narrowing.entries, settled


def _needs_samples(problem: Problem, error: UnknownRangeError) -> SamplesError:
    graph, lacking = problem.graph, set(error.tensors)
    if not (problem.trained or problem.options.recipe or any(map(trained_grid, graph.nodes))):
        return SamplesError("The model has no trained ranges. Give --samples to measure them.")
    lines = [f"  {name}" for name in graph.by_name if name in lacking]
    if (rest := len(lines) - _MOST_TENSORS_LISTED) > 0:
        lines[_MOST_TENSORS_LISTED:] = [f"  and {rest} more"]
    advice = "Give --samples to measure them, or their ranges in a recipe."
    return SamplesError("\n".join(["These tensors have no trained range:", *lines, advice]))


def _rename_outputs(
    signatures: Sequence[Signature], graph: int, successors: Mapping[str, list[str]]
) -> tuple[Signature, ...]:
    return tuple(
        replace(each, outputs=tuple(new for old in each.outputs for new in successors[old]))
        if each.graph == graph
        else each
        for each in signatures
    )
