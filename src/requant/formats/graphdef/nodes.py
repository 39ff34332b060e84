"""A GraphDef's nodes: their attributes, their constants and the order among them."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from requant.formats.graphdef.messages import message_class
from requant.ir import Array, DType, ShapeError, TensorType, expect
from requant.support.errors import ModelError
from requant.support.limits import MAX_NODES

# By TensorFlow's number: how values are stored, the field that lists them, and our type.
_TYPES = {
    1: ("<f4", "float_val", DType.FLOAT32),
    2: ("<f8", "double_val", DType.FLOAT32),
    3: ("<i4", "int_val", DType.INT32),
    4: ("u1", "int_val", DType.UINT8),
    5: ("<i2", "int_val", DType.INT16),
    6: ("i1", "int_val", DType.INT8),
    9: ("<i8", "int64_val", DType.INT64),
    10: ("u1", "bool_val", DType.BOOL),
    19: ("<f2", "half_val", DType.FLOAT32),
}
OPEN = -1
_FLOAT = 1


class DeclinedError(Exception):
    """A node is sound, but beyond us. The argument is the reason."""


@dataclass(frozen=True, eq=False)
class SourceNode:
    """An attribute that is absent has its default, as exporters strip those."""

    name: str
    op: str
    inputs: tuple[str, ...]
    """Tensor names, without control dependencies."""
    attributes: Mapping[str, Any]

    def get(self, key: str, field: str, default: Any) -> Any:
        return getattr(self.attributes[key], field) if key in self.attributes else default

    def integer(self, key: str, default: int = 0) -> int:
        return int(self.get(key, "i", default))

    def real(self, key: str, default: float) -> float:
        return float(self.get(key, "f", default))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, "b", default))

    def text(self, key: str, default: str = "") -> str:
        return str(self.get(key, "s", default.encode()).decode(errors="replace"))

    def integers(self, key: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        return tuple(self.attributes[key].list.i) if key in self.attributes else default

    def dtype(self, key: str, default: int = _FLOAT) -> DType:
        return _type(self.get(key, "type", default))[2]

    def declared_shape(self, index: int = 0) -> tuple[int, ...] | None:
        """The shape that the file gives a result, if any. Unknown lengths are `OPEN`."""
        shapes = []
        if "shape" in self.attributes:
            shapes = [self.attributes["shape"].shape]
        elif "_output_shapes" in self.attributes:
            shapes = self.attributes["_output_shapes"].list.shape[index:]
        if not shapes or shapes[0].unknown_rank:
            return None
        return tuple(max(each.size, OPEN) for each in shapes[0].dim)

    def constant(self) -> Array:
        expect("value" in self.attributes, "it has no value")
        tensor = self.attributes["value"].tensor
        stored, field, dtype = _type(tensor.dtype)
        shape = tuple(each.size for each in tensor.tensor_shape.dim)
        if flaw := TensorType(dtype, shape).flaw():
            raise ShapeError(flaw)
        if tensor.tensor_content:
            values = np.frombuffer(tensor.tensor_content, stored)
        else:
            listed = np.array(getattr(tensor, field) or [0])
            values = listed.astype("<u2").view(stored) if field == "half_val" else listed
        values, size = values.astype(dtype.numpy), math.prod(shape)
        if len(values) == 1:
            return np.broadcast_to(values[0], shape)
        if not tensor.tensor_content and len(values) < size:  # the last value repeats to the end
            values = np.pad(values, (0, size - len(values)), "edge")
        expect(len(values) == size, f"its {len(values)} values do not fill {list(shape)}")
        return values.reshape(shape)


def _type(number: int) -> tuple[str, str, DType]:
    if number not in _TYPES:
        raise DeclinedError(f"TensorFlow's element type {number} is not supported")
    return _TYPES[number]


def tensor_name(reference: str) -> str:
    """A node's first result goes by the node's name, the others by `name:index`."""
    return reference.removesuffix(":0")


def split_name(tensor: str) -> tuple[str, int]:
    node, _, index = tensor.rpartition(":")
    return (node, int(index)) if node and index.isdecimal() and len(index) < 9 else (tensor, 0)


def parse_nodes(data: bytes) -> dict[str, SourceNode]:
    try:
        graph = message_class("Graph").FromString(data)
    except DecodeError:
        graph = None
    if graph is None or not graph.node or not all(node.name and node.op for node in graph.node):
        raise ModelError(
            "it is cut off, damaged, or not a frozen TensorFlow graph in binary form. "
            "Copy or export it again."
        )
    if len(graph.node) > MAX_NODES:
        raise ModelError(f"it is over the limit of {MAX_NODES:,} operators. Split it.")
    return {
        node.name: SourceNode(
            node.name,
            node.op,
            tuple(tensor_name(each) for each in node.input if not each.startswith("^")),
            {entry.key: entry.value for entry in node.attr},
        )
        for node in graph.node
    }


def nodes_between(
    nodes: Mapping[str, SourceNode], inputs: Container[str], outputs: Iterable[str]
) -> list[SourceNode]:
    """The nodes that compute `outputs` from `inputs`, operands first. A loop's back edge is cut."""
    ordered, seen = [], set()
    stack = [(tensor, False) for tensor in reversed(list(outputs))]
    while stack:
        tensor, is_ready = stack.pop()
        name, _ = split_name(tensor)
        if is_ready:
            ordered.append(nodes[name])
        elif tensor not in inputs and name not in seen:
            if name not in nodes:
                raise ModelError(f"nothing computes {name!r}. Export the model again.")
            seen.add(name)
            stack += [(name, True), *((each, False) for each in reversed(nodes[name].inputs))]
    return ordered
