"""Steps that give layers and ports wider types: which are allowed, and in what order they pay."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, DType, Node
from requant.quantizer.assignment import can_compute
from requant.quantizer.costs import work
from requant.quantizer.domains import calibrate_problem, domain_limits
from requant.quantizer.problem import Problem
from requant.quantizer.recipe import Entries, Entry
from requant.quantizer.recipe.matching import follow_entries, layers_matching
from requant.quantizer.refine.trial import Trial
from requant.quantizer.rules import LayerTypes, layer_name, operand_anchor
from requant.quantizer.sensitivity import NoiseSource
from requant.solver import Anchor

WideType = Literal[DType.INT16, DType.FLOAT32]
WIDE_TYPES: tuple[WideType, ...] = (DType.INT16, DType.FLOAT32)

_INT16 = LayerTypes(DType.INT16)
_INT8_WEIGHTS_COST = 0.25
"""They take no longer than int4 ones, but they are not free: they take twice the room."""


@dataclass(frozen=True)
class Widening:
    """Layers and ports go by the names of their tensors."""

    layers: Mapping[str, WideType] = field(default_factory=dict)
    ports: Mapping[str, WideType] = field(default_factory=dict)
    int8_weights: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.layers or self.ports or self.int8_weights)

    def __or__(self, other: "Widening") -> "Widening":
        weights = tuple(dict.fromkeys(self.int8_weights + other.int8_weights))
        return Widening(_wider(self.layers, other.layers), _wider(self.ports, other.ports), weights)

    @property
    def entries(self) -> Entries:
        weights = (name for name in self.int8_weights if self.layers.get(name) is not DType.FLOAT32)
        entries = [Entry(tuple(weights), weights=DType.INT8)]
        for dtype in WIDE_TYPES:
            entries.append(Entry(having(self.layers, dtype), activations=dtype))
            entries.append(Entry(having(self.ports, dtype), port_type=dtype))
        return tuple(entry for entry in entries if entry.match)


def _wider(old: Mapping[str, WideType], new: Mapping[str, WideType]) -> dict[str, WideType]:
    return {**old, **{name: t for name, t in new.items() if old.get(name) is not DType.FLOAT32}}


def having(types: Mapping[str, WideType], dtype: DType) -> tuple[str, ...]:
    return tuple(name for name, own in types.items() if own is dtype)


def with_entries(problem: Problem, entries: Entries, samples: Samples | None) -> Problem:
    """`follow_entries`, with the layers' forms and ranges that their new types call for."""
    typed = follow_entries(problem, entries)
    if samples is None:
        return typed
    cured = _cured_for_int16(typed)
    if cured is not typed:
        return replace(cured, statistics=calibrate_problem(replace(cured, statistics={}), samples))
    if domain_limits(typed) != domain_limits(problem):
        return replace(typed, statistics=calibrate_problem(typed, samples))
    return typed


def _cured_for_int16(problem: Problem) -> Problem:
    """A layer that lacks an int16 kernel is spelled out, as it would be under --activations."""
    description, graph = problem.description, problem.graph
    lacking = {
        node.layer
        for node in graph.nodes
        if problem.types.get(layer_name(node)) == _INT16 and description.declines(node, _INT16)
    }
    cured = description.limits.cure(graph, DType.INT16, lacking) if lacking else graph
    if cured.by_name.keys() == graph.by_name.keys():
        return problem
    new = {layer_name(node): _INT16 for node in cured.nodes if node.layer in lacking}
    return replace(problem, graph=cured, types=new | dict(problem.types))


def type_of(trial: Trial, node: Node) -> DType:
    """What a layer computes in. One that touches no real values counts as float: it rounds none."""
    results = (Anchor(value.name) for value in node.outputs)
    operands = (operand_anchor(node, index) for index in range(len(node.inputs)))
    clusters = filter(None, map(trial.solution.by_anchor.get, (*results, *operands)))
    first = next(clusters, None)
    if first is None or first.quantization is None:
        return DType.FLOAT32
    return DType.INT8 if first.candidate.dtype.bits <= 8 else DType.INT16


class Steps:
    """What may be widened in one problem. No type that the user named is."""

    def __init__(self, problem: Problem, demanded: Entries) -> None:
        options, description, graph = problem.options, problem.description, problem.graph
        self._description, self._graph = description, graph
        self._named = layers_matching(
            graph, [e for e in demanded if e.activations or e.range or e.scale]
        )
        self._named_weights = layers_matching(graph, [e for e in demanded if e.weights])
        if options.min_sqnr is None and options.names("weights"):
            self._named_weights |= {
                layer_name(node) for node in graph.nodes if isinstance(node.op, ops.Weighted)
            }
        unnamed = {value.name: None for value in (*graph.inputs.values(), *graph.outputs.values())}
        self.ports: dict[str, DType | None] = {
            **unnamed,
            **{graph.inputs[port].name: options.input_type for port in graph.signals},
            **{y.name: options.output_type for y in graph.free_outputs.values()},
            **problem.port_types,
        }
        """The type that was named for each, if any."""
        offered = {*description.storage, *([] if options.integer_only else [DType.FLOAT32])}
        self.ladder = [dtype for dtype in WIDE_TYPES if dtype in offered]
        """The types to widen to, the cheapest first. For a stream that is int16, in less memory."""
        if not graph.states:
            self.ladder.sort(key=description.costs.__getitem__)

    def cheapest(self, trial: Trial, source: NoiseSource) -> Widening | None:
        """For a port. That of a stream stays an integer, which only the floor itself overrules."""
        types = self.ladder[:1] if self._graph.states else self.ladder
        return next(filter(None, (self.removing(trial, source, t) for t in types)), None)

    def removing(self, trial: Trial, source: NoiseSource, dtype: WideType) -> Widening | None:
        """What takes a rounding away, or makes it far finer, with nothing wider than `dtype`."""
        if source.bits < 8:
            names = tuple(map(layer_name, source.weights))
            return Widening(int8_weights=names) if self._named_weights.isdisjoint(names) else None
        if source.is_prescribed or source.bits >= dtype.bits:
            return None
        if source.weights and not dtype.is_float:
            return None
        narrow = [node for node in source.layers if type_of(trial, node).bits < dtype.bits]
        ports = {name: self.ports[name] for name in source.tensors if name in self.ports}
        if any(named and named.bits < dtype.bits for named in ports.values()):
            return None
        if not all(self._may_take(trial.problem, node, dtype) for node in narrow):
            return None
        layers = [n for node in source.layers for n in self._names(node) if n not in self._named]
        free = [name for name, named in ports.items() if named is None]
        if not narrow and not free:
            return None
        return Widening(dict.fromkeys(layers, dtype), dict.fromkeys(free, dtype))

    def taking(self, problem: Problem, nodes: Sequence[Node], dtype: WideType) -> Widening:
        """What widens as many of these as may be. Those that only move values will follow."""
        own = (n for n in nodes if not problem.follows(n) and not self._leaves_npu(n, dtype))
        able = (node for node in own if self._may_take(problem, node, dtype))
        return Widening(dict.fromkeys(map(layer_name, able), dtype))

    def _leaves_npu(self, node: Node, dtype: WideType) -> bool:
        npu = self._description.limits.accelerator
        return bool(npu and npu.declines(node, dtype) and not npu.declines(node, DType.INT8))

    def _may_take(self, problem: Problem, node: Node, dtype: WideType) -> bool:
        name = layer_name(node)
        if name in self._named or (dtype.is_float and name in self._named_weights):
            return False
        if dtype is DType.INT16 and self._description.declines(node, _INT16):
            return node.layer not in self._without_int16
        return can_compute(problem, node, LayerTypes(dtype))

    @cached_property
    def _without_int16(self) -> set[str]:
        """The layers that have no such kernel, even when spelled out."""
        every = {node.layer for node in self._graph.nodes}
        cured = self._description.limits.cure(self._graph, DType.INT16, every)
        return {node.layer for node in cured.nodes if self._description.declines(node, _INT16)}

    def _names(self, node: Node) -> list[str]:
        """A recipe knows only the nodes of the graph that it starts from."""
        if layer_name(node) in self._graph.by_name:
            return [layer_name(node)]
        return [layer_name(each) for each in self._graph.nodes if each.layer == node.layer]

    def in_order(self, trial: Trial, steps: Sequence[Widening], gains: Array) -> Iterator[int]:
        """The most gain for its cost first. A step pays for no layer that an earlier one has."""
        nodes = {layer_name(node): node for node in trial.problem.graph.nodes}
        costs = self._description.costs

        def prices(step: Widening) -> dict[tuple[str, DType], float]:
            found: dict[tuple[str, DType], float] = {
                (name, DType.INT8): _INT8_WEIGHTS_COST * work(nodes[name])
                for name in step.int8_weights
            }
            for name, dtype in step.layers.items():
                rise = costs[dtype] - costs[type_of(trial, nodes[name])]
                found[name, dtype] = max(rise, 0) * work(nodes[name])
            return found

        unpaid = dict(enumerate(map(prices, steps)))
        while unpaid:
            left = list(unpaid)
            price = np.array([1e-9 + sum(unpaid[index].values()) for index in left])
            best = left[int((gains[left] / price).argmax())]
            paid = unpaid.pop(best)
            for own in unpaid.values():
                for key in paid.keys() & own.keys():
                    del own[key]
            yield best
