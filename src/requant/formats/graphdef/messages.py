"""The fields of TensorFlow's protobuf messages that we read, so that TensorFlow is not needed."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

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
