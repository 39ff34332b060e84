"""Which layers keep int8 weights where the rest get int4, as a recipe's entries."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from requant import ops
from requant.data import Samples
from requant.ir import DType, Graph, Node
from requant.quantizer.problem import Problem
from requant.quantizer.recipe import Entries, Entry
from requant.quantizer.recipe.matching import follow_entries
from requant.quantizer.refine.trial import Evaluator, Trial, has_weights, without_heads
from requant.quantizer.rules import layer_name
from requant.quantizer.sensitivity import (
    NoiseSource,
    in_runs,
    measure_noises,
    some_for,
    weight_sources,
)
from requant.runtime.litert import LiteRTRuntime
from requant.support.diagnostics import note

_ALLOWANCE = 0.1
"""The share of the int4 weights that sensitive layers may take back."""
_DISPROPORTION = 3
"""A layer is very sensitive if its share of the noise is this many times its share of the size."""
_LEAST_SHARE = 0.02
"""Below this share of the noise, a layer is not worth naming, however small it is."""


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
        kept["very sensitive"] = _very_sensitive(_with_noises(problem, sources, samples))
    return kept


def _with_noises(
    problem: Problem, sources: Sequence[NoiseSource], samples: Samples
) -> list[tuple[NoiseSource, float]]:
    graph, threads = without_heads(problem.graph), problem.options.threads
    evaluator = Evaluator(graph, some_for(graph, samples), threads)
    runs = [reduce(or_, run) for run in in_runs(sources)]
    scores = measure_noises(graph, runs, lambda x: evaluator.score(LiteRTRuntime(x, threads)))
    return [(source, score.noise) for source, score in zip(runs, scores, strict=True)]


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
