"""Writing small frozen TensorFlow graphs without TensorFlow."""

import numpy as np

from requant.formats.graphdef.parser import message_class

TYPES = {"float32": 1, "int32": 3, "string": 7, "int64": 9}


class GraphDef:
    def __init__(self):
        self.message = message_class("Graph")()

    def add(self, op, *inputs, name=None, **attributes):
        """An input that is not a name becomes a constant."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        node = self.message.node.add(
            name=name or f"{op}_{len(self.message.node)}", op=op, input=names
        )
        for key, value in attributes.items():
            _assign(node.attr.add(key=key).value, key, value)
        return node.name

    def input(self, *shape, name="x", dtype="float32"):
        return self.add("Placeholder", name=name, dtype=dtype, shape=shape)

    def constant(self, values):
        array = np.asarray(values)
        return self.add(
            "Const", value=array.astype("float32" if array.dtype.kind == "f" else "int32")
        )

    def save(self, path):
        path.write_bytes(self.message.SerializeToString())
        return path


def _assign(attribute, key, value):
    if key == "shape":
        _set_shape(attribute.shape, value)
    elif isinstance(value, np.ndarray):
        attribute.tensor.dtype = TYPES[value.dtype.name]
        attribute.tensor.tensor_content = value.tobytes()
        _set_shape(attribute.tensor.tensor_shape, value.shape)
    elif isinstance(value, list):
        attribute.list.i.extend(value)
    elif value in TYPES:
        attribute.type = TYPES[value]
    else:
        field = {bool: "b", int: "i", float: "f", str: "s"}[type(value)]
        setattr(attribute, field, value.encode() if field == "s" else value)


def _set_shape(message, shape):
    message.SetInParent()
    for length in shape:
        message.dim.add(size=length)
