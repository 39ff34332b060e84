"""The rewrite driver. A rule offers a replacement; the driver reconnects users and keeps names."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from requant.ir.builder import Builder
from requant.ir.graph import Graph, Node, Value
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
        return self._mapped.get(value, value)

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
        self._uses.update(inputs)
        return super().add_many(op, *inputs, like=like, names=names)

    def reconnect(self, node: Node) -> Node:
        """Put a source node into the new graph, reading what has replaced its operands."""
        inputs = tuple(map(self.mapped, node.inputs))
        if inputs != node.inputs:
            outputs = node.outputs
            node = Node(node.op, inputs, (), node.layer)
            node.outputs = tuple(Value(old.name, old.type, node) for old in outputs)
            for old, new in zip(outputs, node.outputs, strict=True):
                self.substitute(old, new)
        self.nodes.append(node)
        return node

    def substitute(self, old: Value, new: Value) -> None:
        """Let `new` stand for `old` from here on. A value that was just made takes its name."""
        if new is self.mapped(old):
            return
        if new in self._fresh:
            self._fresh.remove(new)
            new.name = old.name
        self._uses[new] += self._uses[old]
        self._mapped[old] = new

    def begin(self, layer: str) -> None:
        """Start on the next layer. Values made so far have users, and keep their names."""
        self.layer = layer
        self._fresh.clear()

    def is_fresh(self, value: Value) -> bool:
        return value in self._fresh

    def _value(
        self, name: str | None, role: str, type: TensorType, producer: Node | None = None
    ) -> Value:
        value = super()._value(name, role, type, producer)
        self._fresh.add(value)
        return value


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
    return b.finish(outputs, name=graph.name, open_batch=graph.open_batch)


Rewrite = Callable[[Node, Rewriter], Replacement | None]


@dataclass(frozen=True)
class Rule:
    """A rewrite, and the operators that it looks at."""

    ops: tuple[type[Op], ...]
    apply: Rewrite


def rewrite(*ops: type[Op]) -> Callable[[Rewrite], Rule]:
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
        new.type = old.type
    assert new.type == old.type, f"{culprit} turned {old.type} into {new.type}"


def _several(replacement: Replacement) -> Sequence[Value]:
    return (replacement,) if isinstance(replacement, Value) else replacement
