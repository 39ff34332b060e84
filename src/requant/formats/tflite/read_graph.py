"""From a TFLite subgraph to a graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from requant.formats.tflite.call import Layer
from requant.formats.tflite.carried import Carried, result_types
from requant.formats.tflite.read_operators import READERS
from requant.formats.tflite.schema import (
    ABSENT,
    InexpressibleError,
    MalformedError,
    Table,
    listed,
    operator_name,
    require,
    text,
)
from requant.formats.tflite.tensors import read_contents, read_type, stored_bytes
from requant.ir import Array, Builder, DType, Graph, Node, Shape, ShapeError, TensorType, Value
from requant.ops import Dequantize, FakeQuant, Opaque
from requant.passes.constants import fold
from requant.support.limits import MAX_RANK

_SEVERAL_RESULTS = ("SPLIT", "SPLIT_V", "UNPACK")


@dataclass(frozen=True)
class Region:
    """The part of a subgraph to read. Ports map names to tensor indices."""

    file: Table
    subgraph: Table
    inputs: Mapping[str, int]
    operators: Sequence[Table]
    outputs: Mapping[str, int]

    def tensor(self, index: int) -> Table:
        return self.subgraph.tensors[index]

    def name(self, index: int) -> str:
        return text(self.tensor(index).name) or f"tensor_{index}"

    def layer(self, operator: Table) -> str:
        """TFLite's operators have no names, so they go by their first result's."""
        results = listed(operator.outputs)
        return self.name(results[0]) if results else str(self.kind(operator)).lower()

    def kind(self, operator: Table) -> str | None:
        return operator_name(self.file.operatorCodes[operator.opcodeIndex])


def read_graph(region: Region, shapes: Mapping[str, Shape]) -> Graph:
    """`shapes` has each input's shape."""
    return _GraphReader(region).read(shapes)


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except (MalformedError, ShapeError) as error:
        raise MalformedError(f"{place}: {error}") from None


class _GraphReader:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.b = Builder(map(region.name, range(len(listed(region.subgraph.tensors)))))
        self.values: dict[int, Value] = {}
        self._types: dict[int, TensorType] = {}
        self.known: dict[Value, Value] = {}  # results of shape arithmetic, as constants

    def read(self, shapes: Mapping[str, Shape]) -> Graph:
        region = self.region
        for port, index in region.inputs.items():
            type = replace(self._type(index), shape=shapes[port])
            self.values[index] = self.b.input(region.name(index), type, port)
        for operator in region.operators:
            self.b.layer = region.layer(operator)
            with _at(self.b.layer):
                self._read_operator(operator)
        outputs = {port: self._value(index) for port, index in region.outputs.items()}
        return self.b.finish(outputs, name=text(region.subgraph.name) or "main")

    def _read_operator(self, operator: Table) -> None:
        results = self._translate(operator) or self._carry(operator)
        for index, value in zip(listed(operator.outputs), results, strict=True):
            self.values.setdefault(index, value)  # a cut may have made it an input

    def _translate(self, operator: Table) -> Sequence[Value] | None:
        """The results as our operators compute them, or None where they cannot."""
        kind = self.region.kind(operator)
        inputs, outputs = listed(operator.inputs), listed(operator.outputs)
        present = [index for index in inputs + outputs if index != ABSENT]
        if kind not in READERS or not all(map(self._is_ordinary, present)):
            return None
        if not outputs or (len(outputs) > 1 and kind not in _SEVERAL_RESULTS):
            return None
        operands = [None if index == ABSENT else self._value(index) for index in inputs]
        names, types = list(map(self.region.name, outputs)), list(map(self._type, outputs))
        first = len(self.b.nodes)
        try:
            results = READERS[kind](Layer(self.b, operator, operands, names, types))
        except InexpressibleError:
            return None  # any steps that it took are dead, and drop out of the graph
        return self._fold_shape_arithmetic(self.b.nodes[first:], results)

    def _is_ordinary(self, index: int) -> bool:
        type = self.values[index].type if index in self.values else self._type(index)
        return type.dtype is not DType.FOREIGN and not self.region.tensor(index).isVariable

    def _fold_shape_arithmetic(
        self, nodes: Sequence[Node], results: Sequence[Value]
    ) -> list[Value]:
        """Shapes are attributes here, so what computes them is evaluated straight away."""
        for node in nodes:
            inputs = tuple(self.known.get(value, value) for value in node.inputs)
            if all(_may_be_shape(value, node) for value in node.outputs):
                arrays = fold(replace(node, inputs=inputs)) or ()
                for value, data in zip(node.outputs, arrays, strict=False):
                    self.known[value] = Value(value.name, value.type, data=data)
        return [self.known.get(value, value) for value in results]

    def _carry(self, operator: Table) -> Sequence[Value]:
        region, outputs = self.region, listed(operator.outputs)
        computed = tuple(i for i in listed(operator.inputs) if i != ABSENT and not self._is_own(i))
        operands = list(map(self._value, computed))
        carried = Carried(region.file, region.subgraph, operator, computed)
        types = result_types(carried, operands, self.b.layer)
        op = Opaque(
            str(region.kind(operator)),
            tuple(value.shape for value in operands),
            tuple(type.shape for type in types),
            carried,
        )
        return self.b.add_many(op, *operands, like=types, names=list(map(region.name, outputs)))

    def _is_own(self, index: int) -> bool:
        """Whether an operand travels inside its operator, being stored in the file or state."""
        if index in self.region.inputs.values():
            return False
        is_state = self.region.tensor(index).isVariable and index not in self.values
        return is_state or self._stored(index) is not None

    def _type(self, index: int) -> TensorType:
        if index not in self._types:
            with _at(self.region.name(index)):
                self._types[index] = read_type(self.region.tensor(index))
        return self._types[index]

    def _stored(self, index: int) -> Array | None:
        with _at(self.region.name(index)):
            return stored_bytes(self.region.file, self.region.tensor(index))

    def _value(self, index: int) -> Value:
        if index not in self.values:
            name, type, stored = self.region.name(index), self._type(index), self._stored(index)
            with _at(name):
                require(stored is not None or not type.size, "it is read, but nothing computes it")
                require(type.dtype is not DType.FOREIGN, "requant cannot hold its type")
                stored = np.zeros(0, np.uint8) if stored is None else stored
                data = read_contents(self.region.tensor(index), type, stored)
            self.values[index] = self.b.constant(data, type.dtype, type.quantization, name=name)
        return self.values[index]


def _may_be_shape(value: Value, node: Node) -> bool:
    """Lengths are few, and may pass through floats to be scaled. Stored weights stay as stored."""
    is_conversion = isinstance(node.op, Dequantize | FakeQuant)
    return value.type.size <= 2 * MAX_RANK and not (value.is_quantized or is_conversion)
