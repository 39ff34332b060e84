"""An ONNX file, parsed: its operator sets, its stored tensors, and which node makes what."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from requant.formats.onnx.functions import own_functions
from requant.formats.onnx.tensors import TensorStore
from requant.support import diagnostics
from requant.support.errors import ModelError

EXPORT_AGAIN = "Export the model again."


class Source:
    def __init__(self, path: Path, model: ModelProto) -> None:
        self.path = path
        self.model = model
        self.graph = model.graph
        self.opsets = {domain_of(each.domain): each.version for each in model.opset_import}
        self.functions = own_functions(model)
        self.tensors = TensorStore(path)
        self.initializers: dict[str, TensorProto] = {t.name: t for t in self.graph.initializer}

    @classmethod
    def parse(cls, data: bytes, path: Path) -> Self:
        try:
            model = ModelProto.FromString(data)
        except (DecodeError, UnicodeDecodeError):
            model = ModelProto()
        if not model.graph.output or not model.opset_import or _has_broken_text(model):
            raise ModelError(f"it is no ONNX model, or is damaged. {EXPORT_AGAIN}")
        source = cls(path, model)
        known = onnx.defs.onnx_opset_version()
        if (opset := source.opsets.get("", 0)) > known:
            diagnostics.warn(f"{path} has opset {opset}. It is read as opset {known}, the newest.")
        return source

    @cached_property
    def inputs(self) -> list[str]:
        """Old exporters list the weights as inputs too."""
        names = dict.fromkeys(each.name for each in self.graph.input)
        return [name for name in names if name not in self.initializers]

    @cached_property
    def declared(self) -> dict[str, ValueInfoProto]:
        """What the file says of its tensors' types. Only the inputs' are binding."""
        graph = self.graph
        return {each.name: each for each in (*graph.value_info, *graph.output, *graph.input)}

    @cached_property
    def minds_lengths_of_1(self) -> bool:
        """Whether some node may do one thing to a single sample and another to several."""
        bodies = [self.graph.node, *(function.node for function in self.functions.values())]
        return any(
            node.op_type == "If"
            or (node.op_type == "Squeeze" and not node.attribute and not any(node.input[1:]))
            for body in bodies
            for node in body
        )

    @cached_property
    def tensor_names(self) -> list[str]:
        results = [name for node in self.graph.node for name in node.output if name]
        return [*self.inputs, *results, *self.initializers]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def layer_name(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def operand_names(node: NodeProto) -> Iterator[str]:
    """What a node reads, including what its subgraphs read from around them."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from operand_names(inner)
        yield from (each.name for each in attribute.g.output)


def nodes_between(
    graph: GraphProto, inputs: Collection[str], outputs: Iterable[str]
) -> list[NodeProto]:
    """The nodes that compute `outputs` from `inputs`, in the file's order where that is sound."""
    nodes = list(graph.node)
    makers = {name: i for i, node in enumerate(nodes) for name in node.output if name not in inputs}
    needs = [[makers[name] for name in operand_names(node) if name in makers] for node in nodes]
    needed = _depth_first([makers[name] for name in outputs if name in makers], needs)
    return [nodes[index] for index in _depth_first(sorted(needed), needs)]


def _depth_first(starts: Sequence[int], needs: Sequence[Sequence[int]]) -> list[int]:
    """What `starts` need, each after its own needs. A cycle shows later, as a missing tensor."""
    seen: set[int] = set()
    ordered = []
    stack = [(index, False) for index in reversed(starts)]
    while stack:
        index, is_ready = stack.pop()
        if is_ready:
            ordered.append(index)
        elif index not in seen:
            seen.add(index)
            stack += [(index, True), *((each, False) for each in reversed(needs[index]))]
    return ordered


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
