"""Translating a graph node by node, and carrying on past those that cannot be, to list them all."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from requant import ops
from requant.formats.onnx import schemas
from requant.formats.onnx.call import Call, OnnxBuilder
from requant.formats.onnx.functions import callee, instantiate
from requant.formats.onnx.operators import WITH_BODIES, apply_reader, check_known
from requant.formats.onnx.source import (
    EXPORT_AGAIN,
    Source,
    domain_of,
    layer_name,
    nodes_between,
    operand_names,
)
from requant.formats.onnx.tensors import Declined, element
from requant.ir import Array, DType, Graph, ShapeError, TensorType, Value
from requant.support.errors import ModelError, Refusal, UnsupportedError


class _UnknownError(Exception):
    """A node reads what a declined node would have made, and nothing says what that is."""


class Translation:
    def __init__(self, source: Source, inputs: Mapping[str, TensorType]) -> None:
        self._source = source
        self._b = OnnxBuilder(reserved=source.tensor_names)
        self._values = {name: self._b.input(name, type) for name, type in inputs.items()}
        self._named = set(self._values)
        self._unknown = set(source.inputs) - set(inputs)
        self._outputs: set[str] = set()
        self._may_guess = True
        self._refusals: list[Refusal] = []
        for name, type in inputs.items():
            if not type.size:
                self._refusals.append(Refusal(name, "input", "it has no elements"))

    def graph(self, outputs: Sequence[str]) -> Graph:
        self._outputs = set(outputs)
        self._translate(self._source.graph, outputs)
        ports = {name: value for name in outputs if (value := self._output(name))}
        if self._refusals:
            raise UnsupportedError(
                f"{self._source.path} has nodes that cannot be read:",
                self._refusals,
                "Cut them off with --inputs or --outputs, or export the model without them.",
            )
        return self._b.finish(ports)

    def types_of(self, names: Sequence[str]) -> dict[str, TensorType]:
        """The types of those of some tensors that can be worked out."""
        self._may_guess = False
        self._translate(self._source.graph, names)
        return {name: self._value(name).type for name in names if name in self._values}

    def _translate(self, graph: GraphProto, outputs: Sequence[str]) -> None:
        nodes = nodes_between(graph, self._b.inputs, outputs)
        read = {name for node in nodes for name in operand_names(node)}.union(outputs)
        for node in nodes:
            self._b.layer = layer_name(node)
            try:
                self._translate_node(node, read)
            except Declined as reason:
                self._refusals.append(Refusal(layer_name(node), node.op_type, str(reason)))
                self._stand_in(node)
            except _UnknownError:
                self._unknown.update(node.output)
            except ModelError:
                if not self._refusals:
                    raise
                self._unknown.update(node.output)  # A stand-in's guessed type may be the cause.

    def _translate_node(self, node: NodeProto, read: set[str]) -> None:
        if function := self._source.functions.get(callee(node)):
            body = instantiate(function, node, layer_name(node), function.attribute_proto)
            self._translate(body, [name for name in node.output if name in read])
            return
        check_known(node)
        operands = [self._value(name) if name else None for name in node.input]
        opset = self._source.opsets.get(domain_of(node.domain), 0)
        call = Call(node, opset, operands, self._b, self._source.tensors)
        try:
            schemas.check_node(call)
            with np.errstate(all="ignore"):
                results = self._inline(call) if node.op_type in WITH_BODIES else apply_reader(call)
        except (ShapeError, ValueError, IndexError, ArithmeticError) as error:
            # All but the first come from NumPy, which computes on whatever constants the file has.
            raise ModelError(
                f"{layer_name(node)} ({node.op_type}): {error}.\n"
                "Check the input shapes, or export the model again."
            ) from None
        for name in node.output[len(results) :]:
            if name in read:
                raise Declined(f"its further output {name} is not supported")
        for name, value in zip(node.output, results, strict=False):
            self._bind(name, value)

    def _inline(self, call: Call) -> Sequence[Value]:
        if call.kind == "If":  # Exporters leave conditions on shapes, which are settled by now.
            body = call.attribute("then_branch" if call.constant(0).item() else "else_branch")
        else:
            body = schemas.definition(call)
        for tensor in body.initializer:
            self._store(tensor, self._source.tensors.decode(tensor))
        outputs = [each.name for each in body.output]
        self._translate(body, outputs)
        return [self._value(name) if name else call.x for name in outputs]

    def _value(self, name: str) -> Value:
        if name in self._unknown:
            raise _UnknownError
        if name not in self._values:
            tensor = self._source.initializers.get(name)
            if tensor is None:
                if any(each.values.name == name for each in self._source.graph.sparse_initializer):
                    raise Declined(f"{name} is stored sparse")
                raise ModelError(f"nothing computes {name!r} before it is read. {EXPORT_AGAIN}")
            self._store(tensor, self._source.tensors.initializer(tensor))
        return self._b.current(self._values[name])

    def _store(self, tensor: TensorProto, data: Array) -> None:
        value = self._b.constant(data, name=tensor.name)
        self._b.elements[value] = element(tensor.data_type)
        self._values[tensor.name] = value
        self._named.add(value.name)

    def _bind(self, name: str, value: Value) -> None:
        """Except at a port, the name goes inside any transposes of ours, which will not last."""
        if not name or name in self._b.inputs:
            return
        self._values[name] = core = self._b.current(value)
        while (node := core.producer) and isinstance(node.op, ops.Transpose | ops.Quantize):
            if node.input.name in self._named or name in self._outputs:
                break
            self._named.add(core.name)
            core = node.input
        if core.name not in self._named:
            self._named.add(self._b.rename(core, name).name)

    def _output(self, name: str) -> Value | None:
        try:
            return self._value(name)
        except Declined as reason:
            self._refusals.append(Refusal(name, "output", str(reason)))
            return None
        except _UnknownError:
            return None

    def _stand_in(self, node: NodeProto) -> None:
        """Guess a declined node's results, so that the nodes below it are still judged."""
        first = self._values.get(node.input[0]) if node.input and self._may_guess else None
        if first is None:
            self._unknown.update(node.output)
            return
        for name in filter(None, node.output):
            self._values[name] = Value(name, TensorType(DType.FLOAT32, first.shape))
            self._named.add(name)
