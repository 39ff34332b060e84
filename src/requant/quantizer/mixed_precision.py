"""Which layers get int4 weights and which keep int8, as a recipe's entries."""

from collections.abc import Sequence
from functools import cached_property, reduce
from operator import or_

from requant import ops
from requant.data import Samples
from requant.ir import DType, Graph, Node
from requant.quantizer.problem import Problem
from requant.quantizer.recipe import Entries, Entry
from requant.quantizer.recipe.matching import follow_entries, layers_matching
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
from requant.support.wording import counted, some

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


class Narrowing:
    """Layers go to int4 to save flash: first those that add the least noise for their size."""

    def __init__(self, problem: Problem, samples: Samples, demanded: Entries) -> None:
        self._problem, self._samples, self._demanded = problem, samples, demanded
        self._taken: list[Node] = []

    @property
    def entries(self) -> Entries:
        names = tuple(map(layer_name, self._taken))
        return (Entry(names, weights=DType.INT4),) if names else ()

    def save(self, nbytes: int) -> bool:
        """Take enough further layers, or all that are left. Whether there were any."""
        before = len(self._taken)
        while nbytes > 0 and self._waiting:
            source = self._waiting.pop()
            self._taken += source.layers
            nbytes -= _size(source) // 2
        return len(self._taken) > before

    def report(self, trial: Trial) -> None:
        """The floor may have taken some back."""
        narrow = {layer_name(n) for x in weight_sources(trial) if x.bits < 8 for n in x.layers}
        if layers := dict.fromkeys(n.layer for n in self._taken if layer_name(n) in narrow):
            note(
                f"For --flash, {counted(len(layers), 'layer')} got int4 weights: {some(layers)}. "
                "--weights int8 forbids that, and leaves only slower, smaller code to try."
            )

    @cached_property
    def _waiting(self) -> list[NoiseSource]:
        """The most sensitive first. Depthwise layers would lose much and save little."""
        problem, options = self._problem, self._problem.options
        if options.names("weights") and options.weights is DType.INT8:
            return []
        named = layers_matching(problem.graph, [e for e in self._demanded if e.weights])
        wide = {x.layers[0] for x in weight_sources(Trial(problem)) if x.bits == 8}
        free = {
            node
            for node in wide.intersection(Trial(problem).untrained_layers)
            if layer_name(node) not in named and not isinstance(node.op, ops.DepthwiseConv2D)
        }
        narrow = follow_entries(problem, [Entry(tuple(map(layer_name, free)), weights=DType.INT4)])
        sources = [x for x in weight_sources(Trial(narrow)) if x.bits < 8 and x.layers[0] in free]
        noises = _with_noises(problem, sources, self._samples)
        return [x for x, _ in sorted(noises, key=lambda pair: -pair[1] / _size(pair[0]))]


def _size(source: NoiseSource) -> int:
    return sum(node.inputs[1].type.size for node in source.weights)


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
    all_noise = sum(noise for _, noise in noises)
    all_size = sum(_size(source) for source, _ in noises)
    allowance = _ALLOWANCE
    chosen: list[Node] = []
    for source, noise in sorted(noises, key=lambda pair: -pair[1] / _size(pair[0])):
        share = _size(source) / all_size
        if noise / all_noise >= max(_DISPROPORTION * share, _LEAST_SHARE) and share <= allowance:
            allowance -= share
            chosen += source.layers
    return chosen
