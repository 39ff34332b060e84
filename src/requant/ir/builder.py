"""The one way to make graphs. It infers types as it goes, so a graph is sound when finished."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import numpy.typing as npt

from requant.ir.graph import Graph, Node, Value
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

    def input(self, name: str, type: TensorType, port: str | None = None) -> Value:
        value = self._value(name, "input", type)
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
        value = self._value(name, "constant", TensorType(dtype, array.shape, quantization))
        value.data = array.astype(dtype.numpy, copy=False)
        return value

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
        node = Node(op, inputs, (), layer)
        names = list(names) or [None] * len(shapes)
        node.outputs = tuple(
            self._value(name, op.name.lower(), TensorType(t.dtype, shape, t.quantization), node)
            for name, shape, t in zip(names, shapes, like, strict=True)
        )
        self.nodes.append(node)
        return node.outputs

    def finish(
        self,
        outputs: Mapping[str, Value] | Sequence[Value],
        *,
        name: str = "main",
        open_batch: Iterable[str] = (),
    ) -> Graph:
        """The graph of the nodes that `outputs` need."""
        ports = outputs if isinstance(outputs, Mapping) else {each.name: each for each in outputs}
        graph = Graph(dict(self.inputs), tuple(self.nodes), ports, name, frozenset(open_batch))
        return graph.with_outputs(ports)

    def _value(
        self, name: str | None, role: str, type: TensorType, producer: Node | None = None
    ) -> Value:
        if not name or name in self._taken:
            name = self._new_name(name or (f"{self.layer}/{role}" if self.layer else role))
        if flaw := type.flaw():
            raise _malformed(name, flaw)
        self._taken.add(name)
        return Value(name, type, producer)

    def _new_name(self, stem: str) -> str:
        name = stem
        while name in self._taken or name in self._reserved:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        return name


def _malformed(place: str, cause: str) -> ModelError:
    return ModelError(f"{place}: {cause}.\nCheck the input shapes, or export the model again.")
