"""Quantizing a model, from the float graphs to the integer ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from requant.errors import SamplesError
from requant.formats.samples import Samples
from requant.ir import Graph, Model, Signature, verify
from requant.passes import set_io_types
from requant.quantize.application import apply_solution
from requant.quantize.assignment import assign_types
from requant.quantize.bounds import derive_ranges
from requant.quantize.calibration import calibrate, observed_values
from requant.quantize.departures import report_departures
from requant.quantize.description import Description
from requant.quantize.heads import split_outputs
from requant.quantize.options import QuantizeOptions
from requant.quantize.preparation import prepare
from requant.quantize.problem import Problem
from requant.quantize.statement import solve_problem
from requant.quantize.statistics import TensorStatistics
from requant.solver import Solution, UnknownRangeError

_MOST_TENSORS_LISTED = 40


@dataclass(frozen=True, eq=False)
class Quantized:
    model: Model
    source: Model
    """The float model that it was made from, with the same tensor names and ports."""
    problems: tuple[Problem, ...]
    """One for each graph, with its statistics. So too for `solutions`."""
    solutions: tuple[Solution, ...]


def quantize_model(
    model: Model,
    samples: Sequence[Samples | None] | None,
    description: Description,
    options: QuantizeOptions,
    *,
    assume: tuple[float, float] | None = None,
) -> Quantized:
    """Quantize each graph on its own samples.

    Without samples, ranges must come from training or a recipe, unless each tensor is to `assume`
    one: that tells the types and the refusals, and nothing about accuracy.
    """
    problems = [prepare(graph, description, options) for graph in model.graphs]
    for problem in problems:
        assign_types(problem)  # refuse now, rather than after calibration
    finished, signatures = [], model.signatures
    for index, own in enumerate(samples or [None] * len(problems)):
        problem = _observe(problems[index], own, assume)
        if options.split_outputs:
            problem, successors = split_outputs(problem)
            signatures = _rename_outputs(signatures, index, successors)
        finished.append(_quantize_graph(problem, own))
    settled, solutions, graphs = zip(*finished, strict=True)
    source = replace(model, graphs=tuple(each.graph for each in settled), signatures=signatures)
    return Quantized(replace(source, graphs=graphs), source, settled, solutions)


def _observe(
    problem: Problem, samples: Samples | None, assume: tuple[float, float] | None
) -> Problem:
    graph = problem.graph
    if samples is not None:
        statistics = calibrate(graph, samples, threads=problem.options.threads)
    elif assume:
        assumed = TensorStatistics(*assume, origin="assumed")
        statistics = {value.name: assumed for value in observed_values(graph)}
    else:
        statistics = derive_ranges(graph)
    return replace(problem, statistics=statistics)


def _quantize_graph(problem: Problem, samples: Samples | None) -> tuple[Problem, Solution, Graph]:
    try:
        solution = solve_problem(problem)
    except UnknownRangeError as error:
        raise error if samples else _needs_samples(problem.graph, error) from None
    report_departures(problem, solution)
    graph, options = apply_solution(problem, solution), problem.options
    return problem, solution, verify(set_io_types(graph, options.input_type, options.output_type))


def _needs_samples(graph: Graph, error: UnknownRangeError) -> SamplesError:
    lacking = set(error.tensors)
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
