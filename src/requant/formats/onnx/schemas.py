"""What the onnx package knows of each operator: its attributes, and how it is defined."""

from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, TypeProto, defs, helper

from requant.formats.onnx.call import Call
from requant.formats.onnx.functions import instantiate
from requant.formats.onnx.source import domain_of
from requant.formats.onnx.tensors import Declined, type_code
from requant.ir import Value, expect


def check_node(n: Call) -> None:
    """Hold a node to its schema. An attribute that we have not heard of may change its meaning."""
    schema = _schema(n)
    expect(schema.min_input <= len(n.operands) <= schema.max_input, "it has the wrong inputs")
    declared = schema.attributes
    for attribute in n.node.attribute:
        if attribute.name not in declared:
            raise Declined(f"its attribute {attribute.name} is not known")
        wanted = AttributeProto.AttributeType.Value(declared[attribute.name].type.name)
        fits = attribute.type == wanted and not attribute.ref_attr_name
        expect(fits, f"its attribute {attribute.name} has the wrong type")
    given = {attribute.name for attribute in n.node.attribute}
    for name, each in declared.items():
        expect(name in given or not each.required, f"its attribute {name} is missing")


def definition(n: Call) -> GraphProto:
    """The nodes that the standard defines an operator by, reading this node's own operands."""
    schema = _schema(n)
    for index in range(schema.min_input):
        n.operand(index)
    types = [_type_proto(x).SerializeToString() for x in n.operands]
    text = schema.get_context_dependent_function(n.node.SerializeToString(), types)
    function = FunctionProto.FromString(text)
    expect(function.node, "its inputs do not fit its attributes")
    defaults = [each.default_value for each in schema.attributes.values()]
    return instantiate(function, n.node, n.b.layer, defaults)


def _schema(n: Call) -> Any:
    """An OpSchema. The package's type stubs know only half of it."""
    newest = defs.onnx_opset_version()
    # The few operators that we take from other domains are early forms of standard ones.
    opset = newest if domain_of(n.node.domain) else min(max(n.opset, 0), newest)
    try:
        return defs.get_schema(n.kind, opset)
    except defs.SchemaError:
        raise Declined("the model's opset has no such operator") from None


def _type_proto(x: Value | None) -> TypeProto:
    return helper.make_tensor_type_proto(type_code(x.dtype), x.shape) if x else TypeProto()
