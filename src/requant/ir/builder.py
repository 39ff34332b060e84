"""The one way to make graphs. It infers types as it goes, so a graph is sound when finished."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from requant.ir.graph import Graph, Node, State, Value
from requant.ir.op import Op, ShapeError
from requant.ir.types import TensorType
from requant.numerics.dtypes import DType
from requant.numerics.quantization import Quantization
from requant.support.errors import ModelError
from requant.support.limits import MAX_NODES


class Builder:
    """Collects nodes in order. Set `layer` to the source layer that the next nodes come from."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        """Names that the builder makes up avoid `reserved`; an explicit name may take one."""
        self.layer = ""
        self.nodes: list[Node] = []
        self.inputs: dict[str, Value] = {}
        self._reserved = set(reserved)
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._made_at: dict[Value, int] = {}
        self._successors: dict[Value, Value] = {}

    def input(self, name: str, type: TensorType, port: str | None = None) -> Value:
        value = self._adopt(Value(*self._label(name, "input", type)))
        self.inputs[value.name if port is None else port] = value
        return value

    def constant(
        self,
        data: npt.ArrayLike,
        dtype: DType | None = None,
        quantization: Quantization | None = None,
        *,
        name: str | None = None,
    ) -> Value:
        """Without `dtype` an array keeps its own, except that float64 becomes float32."""
        array = np.asarray(data)
        if dtype is None:
            dtype = DType.FLOAT32 if array.dtype == np.float64 else DType.of(array)
        label = self._label(name, "constant", TensorType(dtype, array.shape, quantization))
        return self._adopt(Value(*label, data=array.astype(dtype.numpy, copy=False)))

    def add(
        self, op: Op, *inputs: Value, like: TensorType | None = None, name: str | None = None
    ) -> Value:
        """Apply `op`. The result has the element type and scale of `like`, if that is given."""
        (result,) = self.add_many(op, *inputs, like=[like] if like else None, names=[name])
        return result

    def add_many(
        self,
        op: Op,
        *inputs: Value,
        like: Sequence[TensorType] | None = None,
        names: Sequence[str | None] = (),
    ) -> tuple[Value, ...]:
        inputs = tuple(map(self.current, inputs))
        layer = self.layer or next(filter(None, names), op.name.lower())
        if len(self.nodes) >= MAX_NODES:
            raise ModelError(f"The graph is over the limit of {MAX_NODES:,} operators. Split it.")
        try:
            shapes = op.shapes(*(value.shape for value in inputs))
            dtype = op.dtype(*(value.dtype for value in inputs))
        except ShapeError as error:
            operands = ", ".join(f"{value.dtype}{list(value.shape)}" for value in inputs)
            raise _malformed(layer, f"{op.name} of {operands}: {error}") from None
        if like is None:
            like = [TensorType(dtype, ()) if dtype else inputs[0].type] * len(shapes)
        names = list(names) or [None] * len(shapes)
        results = [
            self._label(name, op.name.lower(), TensorType(t.dtype, shape, t.quantization))
            for name, shape, t in zip(names, shapes, like, strict=True)
        ]
        node = Node.producing(op, inputs, results, layer)
        for value in node.outputs:
            self._adopt(value)
        self.nodes.append(node)
        return node.outputs

    def relabel(
        self, value: Value, *, name: str | None = None, type: TensorType | None = None
    ) -> Value:
        """Put a copy with another name or type in the place of a value that was made here."""
        value = self.current(value)
        label = name or value.name, type or value.type
        if label == (value.name, value.type):
            return value
        if old := value.producer:
            results = (label if each is value else (each.name, each.type) for each in old.outputs)
            new = Node.producing(old.op, old.inputs, results, old.layer)
            position = self.nodes.index(old, self._made_at[value])
            self._replace_node(position, new)
            self._update_readers(position + 1)
        else:
            self.replace(value, replace(value, name=label[0], type=label[1]))
        return self.current(value)

    def replace(self, old: Value, new: Value) -> None:
        """Let whatever reads `old`, a value that was made here, read `new`."""
        self._succeed(old, new)
        self._update_readers(self._made_at[old])
        if not old.producer and not old.is_constant:
            self.inputs = {port: self.current(value) for port, value in self.inputs.items()}

    def current(self, value: Value) -> Value:
        """`value`, or what has taken its place since."""
        while value in self._successors:
            value = self._successors[value]
        return value

    def finish(
        self,
        outputs: Mapping[str, Value] | Sequence[Value],
        *,
        name: str = "main",
        open_batch: Iterable[str] = (),
        states: Iterable[State] = (),
    ) -> Graph:
        """The graph of the nodes that `outputs` need."""
        ports = outputs if isinstance(outputs, Mapping) else {each.name: each for each in outputs}
        ports = {port: self.current(value) for port, value in ports.items()}
        graph = Graph(dict(self.inputs), tuple(self.nodes), ports, name, frozenset(open_batch))
        return replace(graph, states=tuple(states)).with_outputs(ports)

    def finish_as(self, source: Graph, outputs: Mapping[str, Value]) -> Graph:
        """A new form of `source`, with ports of the same names and roles."""
        return self.finish(
            outputs, name=source.name, open_batch=source.open_batch, states=source.states
        )

    def _update_readers(self, start: int) -> None:
        for position, node in enumerate(self.nodes[start:], start):
            if (inputs := tuple(map(self.current, node.inputs))) != node.inputs:
                self._replace_node(position, node.reading(inputs))

    def _replace_node(self, position: int, node: Node) -> None:
        for old, new in zip(self.nodes[position].outputs, node.outputs, strict=True):
            self._succeed(old, new)
        self.nodes[position] = node

    def _succeed(self, old: Value, new: Value) -> None:
        self._successors[old] = new
        self._made_at.setdefault(new, self._made_at.get(old, 0))

    def _adopt(self, value: Value) -> Value:
        self._made_at[value] = len(self.nodes)
        return value

    def _label(self, name: str | None, role: str, type: TensorType) -> tuple[str, TensorType]:
        if not name or name in self._taken:
            name = self._new_name(name or (f"{self.layer}/{role}" if self.layer else role))
        if flaw := type.flaw():
            raise _malformed(name, flaw)
        self._taken.add(name)
        return name, type

    def _new_name(self, stem: str) -> str:
        name = stem
        while name in self._taken or name in self._reserved:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        return name


def _malformed(place: str, cause: str) -> ModelError:
    return ModelError(f"{place}: {cause}.\nCheck the input shapes, or export the model again.")
