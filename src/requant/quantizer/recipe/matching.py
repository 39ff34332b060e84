"""Turning a recipe's entries into the types and facts of a problem."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from requant import ops
from requant.ir import Graph, Node, Quantization, Value
from requant.quantizer.problem import Problem
from requant.quantizer.recipe.document import Entry, Recipe
from requant.quantizer.rules import LayerTypes, layer_name
from requant.solver import Anchor, Constraint, Fixed, Range, Salience
from requant.support.errors import UsageError, suggest


class _Names:
    """What each name in a graph stands for: layers' and tensors' names, and those of ports."""

    def __init__(self, graph: Graph) -> None:
        self._ports = {*graph.inputs.values(), *graph.outputs.values()}
        self.nodes: dict[str, list[Node]] = defaultdict(list)
        # A layer may have become several nodes. Its results are those of the last.
        self.tensors: dict[str, Sequence[Value]] = {n.layer: n.outputs for n in graph.nodes}
        computed = {value.name: value for value in graph.values() if not value.is_constant}
        for name, value in {**graph.inputs, **graph.outputs, **computed}.items():
            self.tensors[name] = [value]
            if value.producer:
                self.nodes[name].append(value.producer)
        for node in graph.nodes:
            self.nodes[node.layer].append(node)

    def matching(self, patterns: Sequence[str]) -> Iterator[str]:
        for pattern in patterns:
            if pattern in self.tensors:
                yield pattern
            else:
                yield from (name for name in self.tensors if fnmatchcase(name, pattern))

    def typed(self, patterns: Sequence[str]) -> list[Node]:
        return [node for name in self.matching(patterns) for node in self.nodes[name]]

    def ports(self, patterns: Sequence[str]) -> list[Value]:
        return [value for value in self.ranged(patterns) if value in self._ports]

    def ranged(self, patterns: Sequence[str]) -> list[Value]:
        values = (value for name in self.matching(patterns) for value in self.tensors[name])
        return [value for value in values if value.dtype.is_float and not value.is_constant]


def check_patterns(recipe: Recipe, graphs: Sequence[Graph]) -> None:
    """Each pattern must match, in some graph, something that its entry can act on."""
    everywhere = [_Names(graph) for graph in graphs]
    for number, entry in enumerate(recipe.layers, 1):
        for pattern in entry.match:
            if complaint := _complaint(entry, pattern, everywhere):
                raise UsageError(f"{recipe.source}, [[layer]] {number}: {pattern!r} {complaint}")


def _complaint(entry: Entry, pattern: str, everywhere: Sequence[_Names]) -> str | None:
    nodes = [node for names in everywhere for node in names.typed([pattern])]
    tensors = [value for names in everywhere for value in names.ranged([pattern])]
    if not nodes and not tensors:
        known = dict.fromkeys(name for names in everywhere for name in names.tensors)
        return f"matches no layer or input. {suggest(pattern.strip('*'), known)}"
    if entry.activations and not nodes:
        return "matches only inputs. Give their type as input-type."
    if entry.port_type and not any(names.ports([pattern]) for names in everywhere):
        return "matches no input or output with real values. Name one."
    if entry.weights and not any(isinstance(node.op, ops.Weighted) for node in nodes):
        return "matches no layer with weights. Name a convolution or a dense layer."
    if (entry.range or entry.scale) and not tensors:
        return "matches no real values, which a range or a scale needs. Name another layer."
    return None


def layers_matching(graph: Graph, entries: Sequence[Entry]) -> set[str]:
    """By `layer_name`."""
    names = _Names(graph)
    return {layer_name(node) for entry in entries for node in names.typed(entry.match)}


def follow_entries(problem: Problem, entries: Sequence[Entry]) -> Problem:
    names = _Names(problem.graph)
    usual = LayerTypes(problem.options.activations, problem.options.weights)
    types, ports = dict(problem.types), dict(problem.port_types)
    facts: dict[Value, Constraint] = {}
    for entry in entries:
        if entry.activations or entry.weights:
            for name in map(layer_name, names.typed(entry.match)):
                activations, weights = types.get(name, usual)
                types[name] = LayerTypes(entry.activations or activations, entry.weights or weights)
        if entry.port_type:
            ports |= {value.name: entry.port_type for value in names.ports(entry.match)}
        if entry.range or entry.scale:
            facts |= {value: _fact(entry, value) for value in names.ranged(entry.match)}
    return replace(problem, types=types, port_types=ports, facts=(*problem.facts, *facts.values()))


def _fact(entry: Entry, value: Value) -> Constraint:
    anchor, why = Anchor(value.name), "the recipe says so"
    if entry.range:
        return Range(anchor, *entry.range, Salience.RECIPE, why=why)
    assert entry.scale is not None
    grid = Quantization.per_tensor(entry.scale, entry.zero_point or 0)
    return Fixed(anchor, grid, Salience.RECIPE, why=why)
