"""A GraphDef's nodes, attributes and constants, read without TensorFlow."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from requant.formats.importer import DeclinedError, SourceNode
from requant.ir import Array, DType, ShapeError, TensorType, expect
from requant.support.errors import ModelError
from requant.support.limits import MAX_NODES

_Field = descriptor_pb2.FieldDescriptorProto

# By message and field: its number and its type, which is in a list if the field repeats.
# A map is a list of entries on the wire, and an enum is an int32.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Graph": {"node": (1, ["Node"])},
    "Node": {
        "name": (1, "string"),
        "op": (2, "string"),
        "input": (3, ["string"]),
        "attr": (5, ["Entry"]),
    },
    "Entry": {"key": (1, "string"), "value": (2, "Attribute")},
    "Attribute": {
        "list": (1, "List"),
        "s": (2, "bytes"),
        "i": (3, "int64"),
        "f": (4, "float"),
        "b": (5, "bool"),
        "type": (6, "int32"),
        "shape": (7, "Shape"),
        "tensor": (8, "Tensor"),
    },
    "List": {"i": (3, ["int64"]), "shape": (7, ["Shape"])},
    "Shape": {"dim": (2, ["Dimension"]), "unknown_rank": (3, "bool")},
    "Dimension": {"size": (1, "int64")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "Shape"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, ["float"]),
        "double_val": (6, ["double"]),
        "int_val": (7, ["int32"]),
        "int64_val": (10, ["int64"]),
        "bool_val": (11, ["bool"]),
        "half_val": (13, ["int32"]),
    },
}


@cache
def message_class(name: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="graphdef.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            field.label = _Field.LABEL_REPEATED if isinstance(kind, list) else _Field.LABEL_OPTIONAL
            element = kind[0] if isinstance(kind, list) else kind
            if element in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{element}"
            else:
                field.type = getattr(_Field, f"TYPE_{element.upper()}")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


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
_FLOAT = 1


@dataclass(frozen=True)
class Attributes:
    """A node's. One that is absent has its default, as exporters strip those."""

    stored: Mapping[str, Any]

    def get(self, key: str, field: str, default: Any) -> Any:
        return getattr(self.stored[key], field) if key in self.stored else default

    def integer(self, key: str, default: int = 0) -> int:
        return int(self.get(key, "i", default))

    def real(self, key: str, default: float) -> float:
        return float(self.get(key, "f", default))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, "b", default))

    def text(self, key: str, default: str = "") -> str:
        return str(self.get(key, "s", default.encode()).decode(errors="replace"))

    def integers(self, key: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        return tuple(self.stored[key].list.i) if key in self.stored else default

    def dtype(self, key: str, default: int = _FLOAT) -> DType:
        return _type(self.get(key, "type", default))[2]

    def result_dtype(self) -> DType:
        return self.dtype(next((k for k in ("dtype", "DstT", "out_type") if k in self.stored), "T"))

    def declared_shape(self, index: int = 0) -> tuple[int, ...] | None:
        """The shape that the file gives a result, if any. Unknown lengths are negative."""
        shapes = []
        if "shape" in self.stored:
            shapes = [self.stored["shape"].shape]
        elif "_output_shapes" in self.stored:
            shapes = self.stored["_output_shapes"].list.shape[index:]
        if not shapes or shapes[0].unknown_rank:
            return None
        return tuple(each.size for each in shapes[0].dim)

    def constant(self) -> Array:
        expect("value" in self.stored, "it has no value")
        tensor = self.stored["value"].tensor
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


NodeDef = SourceNode[str, Attributes]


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


def parse_nodes(data: bytes, cuts: Iterable[str]) -> list[NodeDef]:
    """A node does not list its results: it has its first, and those that nodes or `cuts` name."""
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
    nodes = {node.name: node for node in graph.node}
    operands = {
        name: tuple(tensor_name(each) for each in node.input if not each.startswith("^"))
        for name, node in nodes.items()
    }
    further = defaultdict[str, list[str]](list)
    for tensor in dict.fromkeys(chain(cuts, *operands.values())):
        if tensor not in nodes:
            further[split_name(tensor)[0]].append(tensor)
    return [
        SourceNode(
            name,
            node.op,
            operands[name],
            (name, *further[name]),
            Attributes({entry.key: entry.value for entry in node.attr}),
        )
        for name, node in nodes.items()
    ]
