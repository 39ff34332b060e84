"""Values, nodes, graphs and models. They never change, so passes share what they leave alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeGuard

import numpy as np
from typing_extensions import TypeVar

from requant.ir.op import Op
from requant.ir.types import TensorType
from requant.numerics.dtypes import Array, DType, Shape
from requant.numerics.quantization import Quantization
from requant.support.errors import UsageError, suggest

OpT = TypeVar("OpT", bound=Op, default=Op, covariant=True)


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor: a node's result, a constant (it has `data`), or a graph's input (neither).

    Its name is unique in its graph and survives rewrites, so it also identifies the tensor from
    one stage to the next.
    """

    name: str
    type: TensorType
    producer: "Node | None" = field(default=None, repr=False)
    data: Array | None = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_quantized(self) -> bool:
        return self.type.quantization is not None

    @property
    def has_one_scale(self) -> bool:
        return self.is_quantized and len(self.quantization.scales) == 1

    @property
    def array(self) -> Array:
        assert self.data is not None, f"{self.name} is not constant"
        return self.data

    @property
    def quantization(self) -> Quantization:
        assert self.type.quantization is not None, f"{self.name} is not quantized"
        return self.type.quantization

    @property
    def scale(self) -> float:
        return self.quantization.scale

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point


@dataclass(frozen=True, eq=False, slots=True)
class Node(Generic[OpT]):
    """One use of an operator. `layer` is what the user's model calls it; messages use that."""

    op: OpT
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    layer: str

    @classmethod
    def producing(
        cls,
        op: Op,
        inputs: Iterable[Value],
        results: Iterable[tuple[str, TensorType]],
        layer: str,
    ) -> "Node":
        """A node with new values, of these names and types, for its results."""
        node = Node(op, tuple(inputs), (), layer)
        # A node and its results refer to each other, so one of them has to be completed later.
        object.__setattr__(node, "outputs", tuple(Value(*each, node) for each in results))
        return node

    def reading(self, inputs: Iterable[Value]) -> "Node":
        """A copy with other operands, and so with results of its own."""
        results = ((value.name, value.type) for value in self.outputs)
        return self.producing(self.op, inputs, results, self.layer)

    @property
    def input(self) -> Value:
        """The first operand, which for most operators is the data."""
        return self.inputs[0]

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only


def is_a(node: Node | None, *classes: type[OpT]) -> TypeGuard[Node[OpT]]:
    """`isinstance` of a node's operator, in a form that tells the type checker about the node."""
    return node is not None and isinstance(node.op, classes)


@dataclass(frozen=True, eq=False)
class State:
    """An output that feeds an input at the next step. Both go by the names of their ports."""

    input: str
    output: str
    is_variable: bool = False
    """Whether the model's file keeps it inside, so that its user sees neither port."""
    initial: Array | None = field(default=None, repr=False)
    """Its real values at the first step, unless they are zeros."""

    def start(self, type: TensorType) -> Array:
        """What an input of this type holds at the first step."""
        values = np.zeros(type.shape, np.float32) if self.initial is None else self.initial
        if type.quantization:
            return type.quantization.quantize(values, type.dtype)
        return values.astype(type.dtype.numpy)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order, between named ports.

    A port's name is the signature's name for it, or the tensor's where there is no signature.
    `open_batch` names the inputs whose first dimension the model's user may resize. A graph with
    `states` is one step of a stream, and as pure a function of its inputs as any other.
    """

    inputs: Mapping[str, Value]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Value]
    name: str = "main"
    open_batch: frozenset[str] = frozenset()
    states: tuple[State, ...] = ()

    def values(self) -> Iterator[Value]:
        """Every value once, each before its first use."""
        ordered = list(self.inputs.values())
        for node in self.nodes:
            ordered += node.inputs + node.outputs
        return iter(dict.fromkeys([*ordered, *self.outputs.values()]))

    @cached_property
    def by_name(self) -> Mapping[str, Value]:
        return {value.name: value for value in self.values()}

    @cached_property
    def users(self) -> Mapping[Value, tuple[Node, ...]]:
        """For each value, the nodes that read it."""
        readers: dict[Value, list[Node]] = {value: [] for value in self.values()}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return {value: tuple(nodes) for value, nodes in readers.items()}

    @property
    def input_types(self) -> dict[str, TensorType]:
        return {port: value.type for port, value in self.inputs.items()}

    @property
    def output_types(self) -> dict[str, TensorType]:
        return {port: value.type for port, value in self.outputs.items()}

    @property
    def signals(self) -> dict[str, TensorType]:
        """The inputs that samples feed, as no state does."""
        carried = {state.input for state in self.states}
        return {port: x.type for port, x in self.inputs.items() if port not in carried}

    @cached_property
    def free_outputs(self) -> Mapping[str, Value]:
        """Those that feed no input."""
        carried = {state.output for state in self.states}
        return {port: y for port, y in self.outputs.items() if port not in carried}

    @property
    def results(self) -> Mapping[str, Value]:
        """The outputs that the model is run for. A lone recurrent cell gives only its state."""
        return self.free_outputs or self.public_outputs

    @property
    def public_inputs(self) -> dict[str, Value]:
        """Those that a file shows."""
        hidden = {state.input for state in self.states if state.is_variable}
        return {port: x for port, x in self.inputs.items() if port not in hidden}

    @property
    def public_types(self) -> tuple[dict[str, TensorType], dict[str, TensorType]]:
        """Of the inputs, and of the outputs."""
        inputs, outputs = self.public_inputs.items(), self.public_outputs.items()
        return {port: x.type for port, x in inputs}, {port: y.type for port, y in outputs}

    @property
    def public_outputs(self) -> dict[str, Value]:
        hidden = {state.output for state in self.states if state.is_variable}
        return {port: y for port, y in self.outputs.items() if port not in hidden}

    def with_state_as(self, *, variables: bool) -> Self:
        """The same graph, for a file that holds every state inside, or none."""
        return replace(self, states=tuple(replace(s, is_variable=variables) for s in self.states))

    def with_outputs(self, outputs: Mapping[str, Value]) -> Self:
        """The part of this graph that computes `outputs`, and its states."""
        carried = (state.output for state in self.states if state.output not in outputs)
        outputs = {**outputs, **{port: self.outputs[port] for port in carried}}
        live = set(outputs.values())
        kept = []
        for node in reversed(self.nodes):
            if node.op.has_effects or not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(node.inputs)
        return replace(self, nodes=tuple(reversed(kept)), outputs=outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle flat lists, as following producers would overflow the stack in a deep graph."""
        values = [(value.name, value.type, value.data) for value in self.values()]
        nodes = [(n.op, _names(n.inputs), _names(n.outputs), n.layer) for n in self.nodes]
        ports = [{port: v.name for port, v in side.items()} for side in (self.inputs, self.outputs)]
        return _unpickle, (values, nodes, *ports, self.name, self.open_batch, self.states)


def _names(values: tuple[Value, ...]) -> list[str]:
    return [value.name for value in values]


def _unpickle(
    values: list[tuple[str, TensorType, Array | None]],
    nodes: list[tuple[Op, list[str], list[str], str]],
    inputs: dict[str, str],
    outputs: dict[str, str],
    name: str,
    open_batch: frozenset[str],
    states: tuple[State, ...],
) -> Graph:
    known = {name: Value(name, type, data=data) for name, type, data in values}
    linked = []
    for op, operands, results, layer in nodes:
        types = [(each, known[each].type) for each in results]
        linked.append(Node.producing(op, (known[each] for each in operands), types, layer))
        known |= zip(results, linked[-1].outputs, strict=True)
    sources, sinks = (
        {port: known[key] for port, key in side.items()} for side in (inputs, outputs)
    )
    return Graph(sources, tuple(linked), sinks, name, open_batch, states)


@dataclass(frozen=True)
class Signature:
    """A named way into a graph. It lists the graph's ports in an order of its own."""

    key: str
    graph: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Model:
    """`graphs` are the entry points; the bodies of control flow travel inside their operators."""

    graphs: tuple[Graph, ...]
    signatures: tuple[Signature, ...] = ()
    description: str = ""
    metadata: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    attachments: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Files packed with the model, such as labels."""
    source: str = "the model"
    """What messages call it: its path, if it came from a file."""

    def graph(self, signature: str | None = None) -> Graph:
        """The graph behind a signature; by default the first graph."""
        if signature is None:
            return self.graphs[0]
        keys = {each.key: each.graph for each in self.signatures}
        if signature not in keys:
            hint = suggest(signature, keys) if keys else "It has none: leave the option out."
            raise UsageError(f"{self.source} has no signature {signature!r}. {hint}")
        return self.graphs[keys[signature]]

    def map(self, transform: Callable[[Graph], Graph]) -> Self:
        """This model with a pass applied to each graph."""
        return replace(self, graphs=tuple(map(transform, self.graphs)))
