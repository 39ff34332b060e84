"""How much noise each rounding causes at the outputs, as the only one in the float graph."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, Graph, Node, Rewriter, Value, rebuild
from requant.quantizer.refine.trial import Trial, has_weights
from requant.quantizer.rules import layer_name, operand_anchor, port_anchor
from requant.quantizer.trained import span
from requant.solver import Anchor, Cluster, Salience
from requant.support.diagnostics import progress

Item = TypeVar("Item")

_MOST_TRIALS, _MOST_SINGLED_OUT = 96, 32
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

    @property
    def is_prescribed(self) -> bool:
        """Whether training or a recipe chose its grid."""
        clusters = *self.weights.values(), *self.tensors.values()
        return any(each.salience in (Salience.TRAINED, Salience.RECIPE) for each in clusters)

    @property
    def key(self) -> Hashable:
        """It is the same for the same rounding in another trial."""
        weights = [(layer_name(node), each.quantization) for node, each in self.weights.items()]
        return tuple(weights), tuple((n, each.quantization) for n, each in self.tensors.items())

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
        if not value.is_constant and (cluster := _coarsest(trial, value)):
            members.setdefault(cluster, []).append(value)
    sources = []
    for cluster, values in members.items():
        around = (node for value in values for node in (value.producer, *graph.users[value]))
        layers = tuple(dict.fromkeys(filter(None, around)))
        sources.append(NoiseSource(layers, {}, {value.name: cluster for value in values}))
    return sources


def _coarsest(trial: Trial, value: Value) -> Cluster | None:
    """A tensor may be rounded where it is made, and again for a reader or a port."""
    graph = trial.problem.graph
    anchors = [Anchor(value.name)]
    anchors += [operand_anchor(node, node.inputs.index(value)) for node in graph.users[value]]
    anchors += [port_anchor(port, value.name) for port, y in graph.outputs.items() if y is value]
    clusters = filter(None, map(trial.solution.by_anchor.get, anchors))
    scales = {each: max(each.quantization.scales) for each in clusters if each.quantization}
    return max(scales, key=scales.__getitem__, default=None)


def in_runs(items: Sequence[Item]) -> list[Sequence[Item]]:
    """Each alone or, if they are many, with its neighbours. That keeps the time linear."""
    length = max(-(-len(items) // _MOST_TRIALS), 1)
    return [items[start : start + length] for start in range(0, len(items), length)]


def measure_in_runs(
    items: Sequence[Item], measure: Callable[[Sequence[Sequence[Item]]], Array]
) -> tuple[list[Sequence[Item]], Array]:
    """Runs, and a row of noise for each. The noisiest are split: often one item is to blame."""
    runs = in_runs(items)
    noises = measure(runs)
    noisiest = np.argsort(-noises.sum(axis=1))[: _MOST_SINGLED_OUT // len(runs[0])]
    apart = [index for index in noisiest if len(runs[index]) > 1]
    if not apart:
        return runs, noises
    singles: list[Sequence[Item]] = [[item] for index in apart for item in runs[index]]
    whole = [run for index, run in enumerate(runs) if index not in apart]
    return whole + singles, np.concatenate([np.delete(noises, apart, 0), measure(singles)])


def some_for(graph: Graph, samples: Samples) -> Samples:
    """As many as each of many trials can afford."""
    values = sum(value.type.size for value in graph.values() if not value.is_constant)
    return samples.spread(np.clip(_VALUES_PER_TRIAL // max(values, 1), *_SAMPLES))


def measure_noises(
    graph: Graph, sources: Sequence[NoiseSource], measure: Callable[[Graph], Item]
) -> list[Item]:
    """What `measure` finds in the graph, with each source as its only rounding."""
    measured = []
    with progress("Measuring layers", len(sources)) as advance:
        for source in sources:
            measured.append(measure(with_only(source, graph)))
            advance(1)
    return measured


def with_only(source: NoiseSource, graph: Graph, *, clips: bool = True) -> Graph:
    """Unless it `clips`, what lies beyond a tensor's range is kept: only the steps count."""
    snapped_inputs: dict[Value, Value] = {}

    def snap(value: Value, new: Value, b: Rewriter) -> Value:
        cluster = source.tensors.get(value.name)
        if cluster is None:
            return new
        snapped = b.add(_grid(cluster), new)
        if clips:
            return snapped
        held = b.add(ops.Clamp(*span(_grid(cluster))), new)
        return b.add(ops.Add(), snapped, b.add(ops.Sub(), new, held))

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
