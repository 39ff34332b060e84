"""How much noise each rounding causes at the outputs, as the only one in the float graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Graph, Node, Rewriter, Value, rebuild
from requant.quantizer.refine.trial import Evaluator, Trial, has_weights
from requant.runtime.litert import LiteRTRuntime
from requant.solver import Anchor, Cluster
from requant.support.diagnostics import progress

_MOST_TRIALS = 96
"""Beyond this many, neighbours are measured together, which keeps the time linear."""
_VALUES_PER_TRIAL = 2**25
_SAMPLES = (4, 64)


@dataclass(frozen=True)
class NoiseSource:
    """One rounding, and the layers that must all widen for it to go."""

    layers: tuple[Node, ...]
    weights: Mapping[Node, Cluster]
    tensors: Mapping[str, Cluster]

    @property
    def bits(self) -> int:
        clusters = *self.weights.values(), *self.tensors.values()
        return min(cluster.candidate.dtype.bits for cluster in clusters)

    def __or__(self, other: "NoiseSource") -> "NoiseSource":
        layers = tuple(dict.fromkeys(self.layers + other.layers))
        return NoiseSource(
            layers, {**self.weights, **other.weights}, {**self.tensors, **other.tensors}
        )


def weight_sources(trial: Trial) -> list[NoiseSource]:
    layers = filter(has_weights, trial.problem.graph.nodes)
    coded = [node for node in layers if trial.weights(node).quantization]
    return [NoiseSource((node,), {node: trial.weights(node)}, {}) for node in coded]


def activation_sources(trial: Trial) -> list[NoiseSource]:
    """One for each set of tensors that share a scale, in the order of the graph."""
    graph = trial.problem.graph
    members: dict[Cluster, list[Value]] = {}
    for value in graph.values():
        cluster = trial.solution.by_anchor.get(Anchor(value.name))
        if cluster and cluster.quantization:
            members.setdefault(cluster, []).append(value)
    sources = []
    for cluster, values in members.items():
        around = (node for value in values for node in (value.producer, *graph.users[value]))
        layers = tuple(dict.fromkeys(filter(None, around)))
        sources.append(NoiseSource(layers, {}, {value.name: cluster for value in values}))
    return sources


def measure_noises(
    graph: Graph, sources: Sequence[NoiseSource], samples: Samples, threads: int | None
) -> list[tuple[NoiseSource, float]]:
    """Each rounding, or run of neighbours, with the share of noise that it adds to the outputs."""
    values = sum(value.type.size for value in graph.values() if not value.is_constant)
    evaluator = Evaluator(
        graph, samples.spread(np.clip(_VALUES_PER_TRIAL // values, *_SAMPLES)), threads
    )
    run_length = -(-len(sources) // _MOST_TRIALS)
    measured = []
    with progress("Measuring layers", len(sources)) as advance:
        for start in range(0, len(sources), run_length or 1):
            run = sources[start : start + run_length]
            source = reduce(or_, run)
            score = evaluator.score(LiteRTRuntime(_with_only(source, graph), threads))
            measured.append((source, score.noise))
            advance(len(run))
    return measured


def _with_only(source: NoiseSource, graph: Graph) -> Graph:
    snapped_inputs: dict[Value, Value] = {}

    def snap(value: Value, new: Value, b: Rewriter) -> Value:
        cluster = source.tensors.get(value.name)
        return b.add(_grid(cluster), new) if cluster else new

    def visit(node: Node, b: Rewriter) -> Sequence[Value]:
        for value in node.inputs:
            if value.producer is None and value not in snapped_inputs:
                snapped_inputs[value] = snap(value, value, b)
        operands = [snapped_inputs.get(value) or b.mapped(value) for value in node.inputs]
        if cluster := source.weights.get(node):
            operands[1] = b.constant(_grid(cluster).evaluate(operands[1].array))
        results = b.add_many(node.op, *operands, like=[value.type for value in node.outputs])
        return [snap(old, new, b) for old, new in zip(node.outputs, results, strict=True)]

    return rebuild(graph, visit)


def _grid(cluster: Cluster) -> ops.FakeQuant:
    grid, storage = cluster.quantization, cluster.candidate
    assert grid is not None
    signed = replace(grid, zero_points=tuple(each - storage.centre for each in grid.zero_points))
    return ops.FakeQuant(signed, storage.lowest - storage.centre, storage.highest - storage.centre)
