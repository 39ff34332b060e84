"""What the onnx package knows of each operator: its attributes, and the types of its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    TypeProto,
    ValueInfoProto,
    defs,
    helper,
    numpy_helper,
    shape_inference,
)

from requant.formats.onnx.source import Source, domain_of, layer_name
from requant.formats.onnx.tensors import Declined, element, type_code
from requant.ir import TensorType, Value, expect

_LONGEST_SETTING = 64  # elements of a constant operand that may decide a shape


def check_node(node: NodeProto, source: Source) -> None:
    """Hold a node to its schema. An attribute that we have not heard of may change its meaning."""
    schema = _schema(node, source)
    if schema is None:
        raise Declined("the model's opset has no such operator")
    expect(schema.min_input <= len(node.input) <= schema.max_input, "it has the wrong inputs")
    declared = schema.attributes
    for attribute in node.attribute:
        if attribute.name not in declared:
            raise Declined(f"its attribute {attribute.name} is not known")
        wanted = AttributeProto.AttributeType.Value(declared[attribute.name].type.name)
        fits = attribute.type == wanted and not attribute.ref_attr_name
        expect(fits, f"its attribute {attribute.name} has the wrong type")
    given = {attribute.name for attribute in node.attribute}
    for name, each in declared.items():
        expect(name in given or not each.required, f"its attribute {name} is missing")


def definition(node: NodeProto, source: Source, operands: Sequence[Value | None]) -> GraphProto:
    """The nodes that the standard defines an operator by, reading this node's own operands."""
    schema = _schema(node, source)
    types = [(_type_proto(x) if x else TypeProto()).SerializeToString() for x in operands]
    text = schema.get_context_dependent_function(node.SerializeToString(), types)
    function = FunctionProto.FromString(text)
    expect(function.node, "its inputs do not fit its attributes")

    given = {each.name: each for each in node.attribute}
    outer = dict.fromkeys(["", *function.input], "")
    outer |= zip(function.input, node.input, strict=False)
    outer |= {
        inner: name for inner, name in zip(function.output, node.output, strict=False) if name
    }
    stem = "/".join([*node.output, node.op_type])
    for inner in function.node:
        inner.name = layer_name(node)
        for names in inner.input, inner.output:
            names[:] = [outer.get(name, f"{stem}/{name}") for name in names]
        for attribute in list(inner.attribute):
            if name := attribute.ref_attr_name:
                own = attribute.name
                attribute.CopyFrom(given.get(name, schema.attributes[name].default_value))
                attribute.name = own
    outputs = [ValueInfoProto(name=name) for name in node.output]
    return GraphProto(node=function.node, output=outputs)


def result_types(
    node: NodeProto, source: Source, operands: Mapping[str, Value]
) -> dict[str, TensorType]:
    """The fixed types of a node's results, as far as the file or the schema tells them."""
    protos = {name: source.declared[name].type for name in node.output if name in source.declared}
    found = [*protos.items(), *_inferred(node, source, operands).items()]
    return {name: type for name, proto in found if (type := _fixed_type(proto))}


def _schema(node: NodeProto, source: Source) -> Any:
    """An OpSchema or None. The package's type stubs know only half of it."""
    newest = defs.onnx_opset_version()
    # The few operators that we take from other domains are early forms of standard ones.
    opset = newest if domain_of(node.domain) else min(max(source.opsets.get("", 0), 0), newest)
    try:
        return defs.get_schema(node.op_type, opset)
    except defs.SchemaError:
        return None


def _inferred(
    node: NodeProto, source: Source, operands: Mapping[str, Value]
) -> dict[str, TypeProto]:
    schema = _schema(node, source)
    has_operands = all(name in operands for name in node.input if name)
    has_body = any(attribute.HasField("g") for attribute in node.attribute)
    if schema is None or domain_of(node.domain) or has_body or not has_operands:
        return {}
    types = {name: _type_proto(x) for name, x in operands.items()}
    settings = {
        name: numpy_helper.from_array(x.array, name)
        for name, x in operands.items()
        if x.is_constant and x.type.size <= _LONGEST_SETTING
    }
    try:
        return shape_inference.infer_node_outputs(schema, node, types, settings)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        return {}


def _type_proto(x: Value) -> TypeProto:
    return helper.make_tensor_type_proto(type_code(x.dtype), x.shape)


def _fixed_type(proto: TypeProto) -> TensorType | None:
    tensor = proto.tensor_type
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)
    if not tensor.HasField("shape") or not all(shape):
        return None
    try:
        type = TensorType(element(tensor.elem_type).dtype, shape)
    except Declined:
        return None
    return None if type.flaw() else type
