"""Mixed precision: which layers need wider types than the rest, as a recipe's entries.

To reach an SQNR, each rounding's noise is measured alone. That orders the steps, most noise removed
per layer first; a bisection on whole, refined models then finds how many of them it takes.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from requant import ops
from requant.data import Samples
from requant.ir import DType, Graph, Node
from requant.quantizer.problem import Problem
from requant.quantizer.recipe import Entries, Entry
from requant.quantizer.recipe.matching import follow_entries
from requant.quantizer.refine.search import split_samples
from requant.quantizer.refine.trial import Evaluator, Refined, Trial, has_weights, without_heads
from requant.quantizer.rules import LayerTypes, layer_name
from requant.quantizer.sensitivity import (
    NoiseSource,
    activation_sources,
    measure_noises,
    weight_sources,
)
from requant.support.diagnostics import note
from requant.support.errors import ModelError

_MOST_SAMPLES = 512
_WIDER_WEIGHTS = Entry((), weights=DType.INT8)
_WIDER_ACTIVATIONS = Entry((), activations=DType.INT16)
_FLOAT = Entry((), activations=DType.FLOAT32)
_TITLES = {_WIDER_WEIGHTS: "int8 weights", _WIDER_ACTIVATIONS: "int16", _FLOAT: "float"}

_ALLOWANCE = 0.1
"""The share of the int4 weights that sensitive layers may take back."""
_DISPROPORTION = 3
"""A layer is very sensitive if its share of the noise is this many times its share of the size."""
_LEAST_SHARE = 0.02
"""Below this share of the noise, a layer is not worth naming, however small it is."""


@dataclass(frozen=True)
class _Widening:
    change: Entry
    layers: tuple[str, ...]
    noise: float


def widen_to_reach(
    goal: float, samples: Samples, attempt: Callable[[Entries], Refined]
) -> tuple[Entries, Refined]:
    """The entries that it takes, and what `attempt` makes of them."""
    attempt = lru_cache(maxsize=2)(attempt)
    trial = attempt(()).trial
    # Fitting flatters the samples that it used, so the others must reach the goal by themselves.
    parts = [part.spread(_MOST_SAMPLES) for part in split_samples(samples) if len(part)]
    evaluators = [
        Evaluator(trial.problem.graph, part, trial.problem.options.threads) for part in parts
    ]

    @cache
    def sqnr(steps: tuple[_Widening, ...]) -> float:
        trial = attempt(_entries(steps)).trial
        runtime = trial.runtime(trial.finished)
        return min(each.score(runtime).worst_db for each in evaluators)

    taken: tuple[_Widening, ...] = ()
    best = sqnr(taken)
    for offer in (_integer_steps, _float_steps):
        if best >= goal:
            break
        steps = _in_order(list(offer(attempt(_entries(taken)).trial, samples)))
        plans = [taken + steps[:count] for count in range(len(steps) + 1)]
        if sqnr(plans[-1]) >= goal:
            del plans[bisect_left(plans, True, key=lambda plan: sqnr(plan) >= goal) + 1 :]
        taken = plans[-1]
        best = max(best, sqnr(taken))
    if best < goal:
        raise ModelError(
            f"--min-sqnr {goal:g} is out of reach: with its layers as wide as "
            f"{trial.problem.description.name} allows, the model gives {best:.1f} dB.\n"
            "Ask for less, or for wider types with --input-type and --output-type."
        )
    note(_account(goal, best, _entries(taken)))
    return _entries(taken), attempt(_entries(taken))


def _integer_steps(trial: Trial, samples: Samples) -> Iterator[_Widening]:
    narrow = [each for each in weight_sources(trial) if each.bits < 8]
    yield from _steps(trial, samples, narrow, _WIDER_WEIGHTS)
    if DType.INT16 in trial.problem.description.storage:
        narrow = [each for each in activation_sources(trial) if each.bits < 16]
        yield from _steps(trial, samples, narrow, _WIDER_ACTIVATIONS)


def _float_steps(trial: Trial, samples: Samples) -> Iterator[_Widening]:
    """A port with no type of its own takes its layer's. Beside a float one it would be narrow."""
    graph, options = trial.problem.graph, trial.problem.options
    ends = (graph.inputs, options.input_type), (graph.outputs, options.output_type)
    untyped = {value.name for ports, dtype in ends if dtype is None for value in ports.values()}
    activations = activation_sources(trial)
    held = {node for each in activations if untyped & each.tensors.keys() for node in each.layers}
    for sources in (weight_sources(trial), activations):
        inner = [replace(r, layers=tuple(n for n in r.layers if n not in held)) for r in sources]
        yield from _steps(trial, samples, inner, _FLOAT)


def _steps(
    trial: Trial, samples: Samples, sources: Sequence[NoiseSource], change: Entry
) -> Iterator[_Widening]:
    problem = trial.problem
    types = LayerTypes(change.activations or problem.options.activations)

    def can_change(node: Node) -> bool:
        return not problem.follows(node) and not problem.description.declines(node, types)

    possible = [each for each in sources if any(map(can_change, each.layers))]
    noises = measure_noises(problem.graph, possible, samples, problem.options.threads)
    for source, noise in noises:
        yield _Widening(change, tuple(map(layer_name, filter(can_change, source.layers))), noise)


def _in_order(steps: list[_Widening]) -> tuple[_Widening, ...]:
    """A step costs only the layers that earlier ones have not widened alike."""
    ordered: list[_Widening] = []
    while steps:
        best = max(steps, key=lambda step: step.noise / len(step.layers))
        ordered.append(best)
        steps = [
            replace(step, layers=tuple(n for n in step.layers if n not in best.layers))
            if step.change == best.change
            else step
            for step in steps
        ]
        steps = [step for step in steps if step.layers]
    return tuple(ordered)


def _entries(steps: Sequence[_Widening]) -> Entries:
    """An entry for each kind of change. A layer that ends in float is in no other."""

    def layers(change: Entry) -> list[str]:
        return [name for step in steps if step.change == change for name in step.layers]

    in_float = set(layers(_FLOAT))
    entries = []
    for change in _TITLES:
        names = [name for name in layers(change) if change == _FLOAT or name not in in_float]
        if names:
            entries.append(replace(change, match=tuple(names)))
    return tuple(entries)


def _account(goal: float, reached: float, entries: Entries) -> str:
    changes = [
        f"{len(entry.match)} to {_TITLES[replace(entry, match=())]}: {', '.join(entry.match)}"
        for entry in entries
    ]
    what = f"Widened {'; '.join(changes)}." if changes else "No layer had to be widened."
    return f"--min-sqnr {goal:g} is met with {reached:.1f} dB. {what}"


def keep_in_int8(problem: Problem, samples: Samples | None, demanded: Entries) -> Entries:
    """Entries for the layers that should not be int4."""
    kept = {
        kind: tuple(map(layer_name, nodes))
        for kind, nodes in _unfit_for_int4(problem, samples).items()
        if nodes
    }
    overruled = follow_entries(problem, [entry for entry in demanded if entry.weights]).types
    for kind, names in kept.items():
        if listed := ", ".join(name for name in names if name not in overruled):
            note(f"These {kind} layers keep int8 weights: {listed}.")
    return tuple(Entry(names, weights=DType.INT8) for names in kept.values())


def _unfit_for_int4(problem: Problem, samples: Samples | None) -> dict[str, list[Node]]:
    graph = problem.graph
    layers = [n for n in graph.nodes if has_weights(n) and n.inputs[1].name not in problem.trained]
    first = _first_layers(graph)
    kept: dict[str, list[Node]] = {
        "first": [node for node in layers if node in first],
        "depthwise": [
            n for n in layers if isinstance(n.op, ops.DepthwiseConv2D) and n not in first
        ],
    }
    if samples is not None:
        rest = set(layers).difference(*kept.values())
        sources = [
            each
            for each in weight_sources(Trial(problem))
            if each.bits < 8 and rest.issuperset(each.layers)
        ]
        noises = measure_noises(without_heads(graph), sources, samples, problem.options.threads)
        kept["very sensitive"] = _very_sensitive(noises)
    return kept


def _first_layers(graph: Graph) -> set[Node]:
    """The weighted layers that read an input with no others between."""
    raw, first = set(graph.inputs.values()), set[Node]()
    for node in graph.nodes:
        if all(value in raw or value.is_constant for value in node.inputs):
            if has_weights(node):
                first.add(node)
            else:
                raw.update(node.outputs)
    return first


def _very_sensitive(noises: Sequence[tuple[NoiseSource, float]]) -> list[Node]:
    def size(source: NoiseSource) -> int:
        return sum(node.inputs[1].type.size for node in source.weights)

    all_noise = sum(noise for _, noise in noises)
    all_size = sum(size(source) for source, _ in noises)
    allowance = _ALLOWANCE
    chosen: list[Node] = []
    for source, noise in sorted(noises, key=lambda pair: -pair[1] / size(pair[0])):
        share = size(source) / all_size
        if noise / all_noise >= max(_DISPROPORTION * share, _LEAST_SHARE) and share <= allowance:
            allowance -= share
            chosen += source.layers
    return chosen
