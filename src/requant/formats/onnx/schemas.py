"""What the onnx package knows of each operator: its attributes, and the types of its results."""

from collections.abc import Mapping

import onnx
from onnx import NodeProto, TypeProto, defs, helper, numpy_helper, shape_inference

from requant.formats.onnx.source import Source, domain_of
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
        fits = attribute.type == declared[attribute.name].type.value and not attribute.ref_attr_name
        expect(fits, f"its attribute {attribute.name} has the wrong type")
    given = {attribute.name for attribute in node.attribute}
    for name, each in declared.items():
        expect(name in given or not each.required, f"its attribute {name} is missing")


def result_types(
    node: NodeProto, source: Source, operands: Mapping[str, Value]
) -> dict[str, TensorType]:
    """The fixed types of a node's results, as far as the file or the schema tells them."""
    protos = {name: source.declared[name].type for name in node.output if name in source.declared}
    found = [*protos.items(), *_inferred(node, source, operands).items()]
    return {name: type for name, proto in found if (type := _fixed_type(proto))}


def _schema(node: NodeProto, source: Source) -> defs.OpSchema | None:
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
    types = {
        name: helper.make_tensor_type_proto(type_code(x.dtype), x.shape)
        for name, x in operands.items()
    }
    settings = {
        name: numpy_helper.from_array(x.array, name)
        for name, x in operands.items()
        if x.is_constant and x.type.size <= _LONGEST_SETTING
    }
    try:
        return shape_inference.infer_node_outputs(schema, node, types, settings)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        return {}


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
