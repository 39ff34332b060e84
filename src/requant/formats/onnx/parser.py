"""An ONNX file, parsed, and what the onnx package can infer of its tensors."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, shape_inference

from requant.formats.importer import SourceNode, require
from requant.formats.onnx.tensors import type_code
from requant.ir import TensorType
from requant.support import diagnostics
from requant.support.processes import Child, RuntimeFailedError

_LONGEST_SETTING = 64  # elements of a constant that may decide a shape
_INFERENCE_SECONDS = 60


def parse_model(data: bytes, path: Path) -> ModelProto:
    try:
        model = ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        model = ModelProto()
    is_sound = model.graph.output and model.opset_import and not _has_broken_text(model)
    require(is_sound, "it is no ONNX model, or is damaged")
    opset = max((o.version for o in model.opset_import if not domain_of(o.domain)), default=0)
    if opset > (known := onnx.defs.onnx_opset_version()):
        diagnostics.warn(f"{path} has opset {opset}. It is read as opset {known}, the newest.")
    return model


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def source_nodes(graph: GraphProto) -> list[SourceNode[str, NodeProto]]:
    nodes = []
    for node in graph.node:
        outputs = tuple(filter(None, node.output))
        name = node.name or next(iter(outputs), node.op_type)
        nodes.append(SourceNode(name, node.op_type, tuple(_operand_names(node)), outputs, node))
    return nodes


def _operand_names(node: NodeProto) -> Iterator[str]:
    """What a node reads, including what its subgraphs read from around them."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _operand_names(inner)
        yield from (each.name for each in attribute.g.output)


def _has_broken_text(model: ModelProto) -> bool:
    """Whether a name is not UTF-8. Protobuf hands such a field over as bytes."""
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        for field in message.DESCRIPTOR.fields:
            if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or "doc" in field.name:
                continue
            value = getattr(message, field.name)
            if isinstance(value, Message):
                pending += [value] if message.HasField(field.name) else []
            elif field.type == field.TYPE_MESSAGE:
                pending += value
            elif not isinstance(value, str) and not _is_text_list(value):
                return True
    return False


def _is_text_list(value: bytes | Iterable[object]) -> bool:
    return not isinstance(value, bytes) and all(isinstance(each, str) for each in value)


def infer_types(model: ModelProto, inputs: Mapping[str, TensorType]) -> dict[str, ValueInfoProto]:
    """ONNX's own account of the inner tensors, for those below operators that we cannot read.

    It runs in a child process, because it aborts on some malformed nodes.
    """
    describe = helper.make_tensor_value_info
    declared = {each.name: each for each in model.graph.input}
    declared |= {name: describe(name, type_code(t.dtype), t.shape) for name, t in inputs.items()}
    graph = GraphProto(node=model.graph.node, value_info=model.graph.value_info)
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= _LONGEST_SETTING and not tensor.external_data:
            graph.initializer.append(tensor)
            declared.pop(tensor.name, None)
        else:
            declared[tensor.name] = describe(tensor.name, tensor.data_type, tensor.dims)
    graph.input.extend(declared.values())
    outline = ModelProto(ir_version=10, opset_import=model.opset_import, graph=graph)
    try:
        with closing(Child(_INFERENCE_SECONDS)) as child:
            inferred = child.call(shape_inference.infer_shapes, outline, data_prop=True)
    except (RuntimeFailedError, OSError):
        return {}
    return {each.name: each for each in inferred.graph.value_info}


def external_files(data: bytes, path: Path) -> set[Path]:
    """Those beside a model that hold its weights."""
    with diagnostics.collect_remarks():
        pending, found = [parse_model(data, path).graph], set()
    for graph in pending:
        attributes = [each for node in graph.node for each in node.attribute]
        pending += (each.g for each in attributes if each.HasField("g"))
        for tensor in (*graph.initializer, *(each.t for each in attributes)):
            found |= {path.parent / e.value for e in tensor.external_data if e.key == "location"}
    return found
