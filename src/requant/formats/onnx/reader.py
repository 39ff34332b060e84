"""An ONNX model as a source graph: its ports' types, and nodes that hold or stand for others."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, ValueInfoProto

from requant.formats.importer import (
    OPEN,
    DeclinedError,
    Dimensions,
    ImportBuilder,
    Importer,
    InputType,
    SourceGraph,
    SourceNode,
    fixed_inputs,
    import_model,
    is_open,
    probe,
    reading,
    show_shape,
)
from requant.formats.onnx.call import OnnxCall
from requant.formats.onnx.functions import callee, instantiate, own_functions
from requant.formats.onnx.operators import apply_reader, check_known
from requant.formats.onnx.operators.control_flow import WITH_BODIES
from requant.formats.onnx.parser import domain_of, infer_types, parse_model, source_nodes
from requant.formats.onnx.tensors import TensorStore, element
from requant.ir import Array, DType, Model, Shape, TensorType, Value
from requant.options import ReadOptions
from requant.support import diagnostics
from requant.support.errors import ModelError, UsageError
from requant.support.files import read_file

_Importer = Importer[str, NodeProto]


def read_onnx(path: Path, options: ReadOptions, exported: bytes | None = None) -> Model:
    """The model in `path`, or `exported` from it, with constants folded and pictures NHWC."""
    data = exported or read_file(path)
    with reading(str(path)):
        return import_model(_OnnxGraph(data, path, options), options)


class _OnnxGraph(SourceGraph[str, NodeProto]):
    def __init__(self, data: bytes, path: Path, options: ReadOptions) -> None:
        self._model = model = parse_model(data, path)
        graph = model.graph
        self._options = options
        self._opsets = {domain_of(each.domain): each.version for each in model.opset_import}
        self._functions = own_functions(model)
        self._store = TensorStore(path)
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._declared = {i.name: i for i in (*graph.value_info, *graph.output, *graph.input)}

        nodes = source_nodes(graph)
        # Old exporters list the weights as inputs too.
        inputs = {i.name: i.name for i in graph.input if i.name not in self._initializers}
        outputs = {each.name: each.name for each in graph.output}
        names = [*inputs, *(name for n in nodes for name in n.outputs), *self._initializers]
        super().__init__(str(path), nodes, {name: name for name in names}, inputs, outputs)
        if _minds_lengths_of_1(graph.node, self._functions.values()):
            self.trial_batches = (1, 2)

    def convert(self, node: SourceNode[str, NodeProto], importer: _Importer) -> Mapping[str, Value]:
        proto = node.raw
        if function := self._functions.get(callee(proto)):
            body = instantiate(function, proto, node.name, function.attribute_proto)
            wanted = [name for name in node.outputs if name in importer.read]
            importer.inline(source_nodes(body), wanted)
            return {name: importer.value(name) for name in wanted}
        check_known(proto)
        operands = [importer.value(name) if name else None for name in proto.input]
        for name in proto.input:
            if name in importer.inputs and not importer.value(name).type.size:
                raise DeclinedError(f"its input {name} must be constant, as it has no elements")
        opset = self._opsets.get(domain_of(proto.domain), 0)
        call = OnnxCall(node.kind, operands, importer.b, proto, opset, self._store)
        call.check_schema()
        if node.kind in WITH_BODIES:
            results = WITH_BODIES[node.kind](call, partial(self._inline, call, importer))
        else:
            results = apply_reader(call)
        return {name: value for name, value in zip(proto.output, results, strict=False) if name}

    def _inline(
        self, call: OnnxCall, importer: _Importer, body: GraphProto, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        for tensor in body.initializer:
            importer.define(tensor.name, _constant(call.b, tensor, self._store.decode(tensor)))
        for declared, value in zip(body.input, inputs, strict=bool(inputs)):
            importer.define(declared.name, value)
        outputs = [each.name for each in body.output]
        importer.inline(source_nodes(body), outputs)
        return [importer.value(name) if name else call.x for name in outputs]

    def stored(self, key: str, b: ImportBuilder) -> Value | None:
        if tensor := self._initializers.get(key):
            return _constant(b, tensor, self._store.initializer(tensor))
        if any(each.values.name == key for each in self._model.graph.sparse_initializer):
            raise DeclinedError(f"{key} is stored sparse")
        return None

    def guess(self, operand: Value) -> TensorType:
        return TensorType(DType.FLOAT32, operand.shape)

    def input_type(self, port: str, key: str, given: Shape | None) -> InputType:
        if key not in self.inputs:
            return self._inner_types[key]
        dtype, declared, _ = _declared_type(key, self._declared.get(key))
        if declared is None:
            return InputType(dtype, None)
        if given is not None and not _fits(given, declared):
            raise UsageError(
                f"--input-shape: {key} is {show_shape(declared)} in {self.path}, "
                f"which {list(given)} does not fit. Change only the open lengths."
            )
        return InputType(dtype, self._with_named_lengths(declared))

    def _with_named_lengths(self, shape: Dimensions) -> Dimensions:
        """A length that --input-shape fixes holds for every input that calls it by that name."""
        lengths: dict[int | str, int] = {
            symbol: length
            for name, given in self._options.input_shape.items()
            for symbol, length in zip(_shape(self._declared.get(name)) or (), given, strict=False)
            if isinstance(symbol, str) and symbol.isidentifier()
        }
        return tuple(lengths.get(length, length) for length in shape)

    @cached_property
    def _inner_types(self) -> dict[str, InputType]:
        """Of the cuts: as reading up to them shows, or else as ONNX infers or the file declares."""
        names = [name for name in self._options.inputs if name not in self.inputs]
        inputs = fixed_inputs(self, self._options)
        found = probe(self, inputs, names)
        types = {name: InputType(value.dtype, value.shape) for name, value in found.items()}
        if missing := [name for name in names if name not in found]:
            declared = self._declared | infer_types(self._model, inputs)
            for name in missing:
                dtype, shape, _ = _declared_type(name, declared.get(name))
                types[name] = InputType(dtype, shape and self._with_named_lengths(shape))
        return types


def _constant(b: ImportBuilder, tensor: TensorProto, data: Array) -> Value:
    value = b.constant(data, name=tensor.name)
    b.elements[value] = element(tensor.data_type)
    return value


def _minds_lengths_of_1(nodes: Iterable[NodeProto], functions: Iterable[FunctionProto]) -> bool:
    """Whether some node may do one thing to a single sample and another to several."""
    return any(
        node.op_type == "If"
        or (node.op_type == "Squeeze" and not node.attribute and not any(node.input[1:]))
        for body in (nodes, *(function.node for function in functions))
        for node in body
    )


def _declared_type(name: str, info: ValueInfoProto | None) -> InputType:
    if info and info.type.WhichOneof("value") not in (None, "tensor_type"):
        raise ModelError(f"the input {name} is no tensor. Start after it with --inputs.")
    try:
        dtype, bits = element((info.type.tensor_type.elem_type if info else 0) or TensorProto.FLOAT)
    except DeclinedError as reason:
        raise ModelError(f"the input {name}: {reason}. Start after it with --inputs.") from None
    if bits != dtype.bits:
        diagnostics.note(f"The input {name} is now {dtype}.")
    return InputType(dtype, _shape(info))


def _shape(info: ValueInfoProto | None) -> Dimensions | None:
    if not info or not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or OPEN
        for dim in info.type.tensor_type.shape.dim
    )


def _fits(given: Shape, declared: Dimensions) -> bool:
    pairs = zip(given, declared, strict=False)
    return len(given) == len(declared) and all(is_open(old) or new == old for new, old in pairs)
