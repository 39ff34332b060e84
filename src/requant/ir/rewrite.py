"""The rewrite driver. A rule offers a replacement; the driver reconnects users and keeps names."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from requant.ir.builder import Builder
from requant.ir.graph import Graph, Node, OpT, Value
from requant.ir.op import Op
from requant.ir.types import TensorType

Replacement = Value | Sequence[Value]


class Rewriter(Builder):
    """A builder that is making a new graph from `source`, node by node."""

    def __init__(self, source: Graph) -> None:
        super().__init__()
        self.source = source
        self._taken.update(source.by_name)
        self._mapped: dict[Value, Value] = {}
        self._fresh: set[Value] = set()
        self._uses = Counter(value for node in source.nodes for value in node.inputs)
        self._uses.update(source.outputs.values())

    def mapped(self, value: Value) -> Value:
        """What stands in the new graph for a value of the source."""
        return self.current(self._mapped.get(value, value))

    def is_used(self, value: Value) -> bool:
        return self._uses[value] > 0

    def is_used_once(self, value: Value) -> bool:
        """Whether one operand reads `value`, and nothing else does: it can be fused away."""
        return self._uses[value] == 1

    def add_many(
        self,
        op: Op,
        *inputs: Value,
        like: Sequence[TensorType] | None = None,
        names: Sequence[str | None] = (),
    ) -> tuple[Value, ...]:
        self._uses.update(map(self.current, inputs))
        return super().add_many(op, *inputs, like=like, names=names)

    def reconnect(self, node: Node) -> Node:
        """Put a source node into the new graph, reading what has replaced its operands."""
        inputs = tuple(map(self.mapped, node.inputs))
        if inputs != node.inputs:
            outputs = node.outputs
            node = node.reading(inputs)
            for old, new in zip(outputs, node.outputs, strict=True):
                self.substitute(old, new)
        self.nodes.append(node)
        return node

    def substitute(self, old: Value, new: Value) -> None:
        """Let `new` stand for `old` from here on. A value that was just made takes its name."""
        new = self.current(new)
        if new is self.mapped(old):
            return
        if new in self._fresh:
            self._fresh.remove(new)
            new = self.relabel(new, name=old.name)
        self._uses[new] += self._uses[old]
        self._mapped[old] = new

    def begin(self, layer: str) -> None:
        """Start on the next layer. Values made so far have users, and keep their names."""
        self.layer = layer
        self._fresh.clear()

    def is_fresh(self, value: Value) -> bool:
        return self.current(value) in self._fresh

    def _adopt(self, value: Value) -> Value:
        self._fresh.add(value)
        return super()._adopt(value)

    def _succeed(self, old: Value, new: Value) -> None:
        self._uses[new] += self._uses[old]
        if old in self._fresh:
            self._fresh.add(new)
        super()._succeed(old, new)


def rebuild(
    graph: Graph,
    visit: Callable[[Node, Rewriter], Replacement],
    input_types: Mapping[str, TensorType] | None = None,
) -> Graph:
    """Make a graph anew, for passes that change types.

    `visit` gets each node of `graph` and returns what stands for its results; `b.mapped` gives
    what stands for its operands. `input_types` retypes inputs, by port.
    """
    b = Rewriter(graph)
    for port, value in graph.inputs.items():
        retyped = (input_types or {}).get(port)
        if retyped is None:
            b.inputs[port] = value
        else:
            b.substitute(value, b.input(value.name, retyped, port))
    for node in graph.nodes:
        b.begin(node.layer)
        for old, new in zip(node.outputs, _several(visit(node, b)), strict=True):
            b.substitute(old, new)
    outputs = {port: b.mapped(value) for port, value in graph.outputs.items()}
    return b.finish_as(graph, outputs)


def keep_output_names(new: Graph, old: Graph) -> Graph:
    """Files without signatures know an output by its tensor's name, so that must not change.

    A tensor that has such a name and no longer leaves the graph takes the other's in exchange.
    """
    names = {value: value.name for value in new.values()}
    holders = dict(new.by_name)
    settled = set(new.inputs.values())
    for port, value in new.outputs.items():
        name = old.outputs[port].name
        holder = holders.get(name)
        if value in settled or holder in settled:
            continue
        del holders[names[value]]
        if holder is not None:
            names[holder], holders[names[value]] = names[value], holder
        names[value], holders[name] = name, value
        settled.add(value)
    return _renamed(new, names)


def _renamed(graph: Graph, names: Mapping[Value, str]) -> Graph:
    if all(value.name == name for value, name in names.items()):
        return graph
    copies = {x: x if x.name == name else replace(x, name=name) for x, name in names.items()}
    nodes = []
    for node in graph.nodes:
        results = [(names[value], value.type) for value in node.outputs]
        nodes.append(Node.producing(node.op, (copies[x] for x in node.inputs), results, node.layer))
        copies |= zip(node.outputs, nodes[-1].outputs, strict=True)
    outputs = {port: copies[value] for port, value in graph.outputs.items()}
    return replace(graph, nodes=tuple(nodes), outputs=outputs)


Rewrite = Callable[[Node[OpT], Rewriter], Replacement | None]


@dataclass(frozen=True)
class Rule:
    """A rewrite, and the operators that it looks at."""

    ops: tuple[type[Op], ...]
    apply: Rewrite[Any]


def rewrite(*ops: type[OpT]) -> Callable[[Rewrite[OpT]], Rule]:
    """Declare a rule. It returns values equal to the node's results, or None to pass."""
    return lambda function: Rule(ops, function)


_MAX_SWEEPS = 1000


def apply_rules(graph: Graph, rules: Iterable[Rule]) -> Graph:
    """Rewrite from the inputs down, the first rule that applies winning, until none does."""
    ordered = tuple(rules)
    changed: list[str] = []

    def visit(source: Node, b: Rewriter) -> Replacement:
        node = b.reconnect(source)
        for rule in ordered:
            if isinstance(node.op, rule.ops) and (found := rule.apply(node, b)) is not None:
                changed.append(f"{rule.apply.__name__} at {node.layer}")
                for old, new in zip(node.outputs, _several(found), strict=True):
                    _match_types(old, new, b, changed[-1])
                return found
        return node.outputs

    for _ in range(_MAX_SWEEPS):
        changed.clear()
        graph = rebuild(graph, visit)
        if not changed:
            return graph
    raise AssertionError(f"rules undo each other: {changed[:5]}")


def _match_types(old: Value, new: Value, b: Rewriter, culprit: str) -> None:
    # Equal codes mean the same real values, so a rule need not repeat the result's scale.
    if b.is_fresh(new) and (new.dtype, new.shape) == (old.dtype, old.shape):
        b.relabel(new, type=old.type)
    new = b.current(new)
    assert new.type == old.type, f"{culprit} turned {old.type} into {new.type}"


def _several(replacement: Replacement) -> Sequence[Value]:
    return (replacement,) if isinstance(replacement, Value) else replacement
