"""Changing element types: from uint8 to int8, and at a graph's ports."""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import (
    Builder,
    DType,
    Graph,
    Node,
    Quantization,
    Rewriter,
    TensorType,
    Value,
    is_a,
    rebuild,
)
from requant.ops import Dequantize, Quantize
from requant.passes.matching import made_by
from requant.support.diagnostics import note
from requant.support.errors import ModelError

BYTES = (DType.INT8, DType.UINT8)
_LARGEST_WEIGHT = 127


def as_byte(type: TensorType, dtype: DType) -> TensorType:
    """An 8-bit type as int8 or uint8, holding the same real values."""
    shift, quantization = dtype.lowest - type.dtype.lowest, type.quantization
    quantization = quantization and replace(
        quantization, zero_points=tuple(zero + shift for zero in quantization.zero_points)
    )
    return TensorType(dtype, type.shape, quantization)


def is_unsigned(value: Value) -> bool:
    return value.dtype is DType.UINT8 and value.is_quantized


def to_signed(graph: Graph) -> Graph:
    """Compute in int8 what `graph` computes in uint8. The ports keep their types.

    Activations keep their values exactly. Weights lose their zero point, which int8 kernels do not
    take, so a channel that reaches over 127 steps from zero is rounded again on a coarser scale.
    """
    inner = (node for node in graph.nodes if not isinstance(node.op, ops.Quantize | ops.Opaque))
    if not any(is_unsigned(value) for node in inner for value in node.inputs):
        return graph
    converter = _SignConverter(graph)
    signed = rebuild(graph, converter.visit)
    if converter.rerounded:
        note(
            f"int8 weights have no zero point, so some channels of {converter.rerounded} layers"
            " were rounded again, on scales at most twice as coarse."
        )
    return signed


class _SignConverter:
    def __init__(self, graph: Graph) -> None:
        self.ports = set(graph.outputs.values())
        self.signed: dict[Value, Value] = {}  # for uint8 values of the new graph
        self.rerounded = 0

    def visit(self, node: Node, b: Rewriter) -> list[Value]:
        inputs = list(map(b.mapped, node.inputs))
        types = [value.type for value in node.outputs]
        if isinstance(node.op, ops.Nesting | ops.Cast):  # these read the codes themselves
            inputs = [
                _requantized(b, new, old.type) for old, new in zip(node.inputs, inputs, strict=True)
            ]
            return list(b.add_many(node.op, *inputs, like=types))
        types = [as_byte(v.type, DType.INT8) if is_unsigned(v) else v.type for v in node.outputs]
        if is_a(node, ops.Weighted) and is_unsigned(node.input) and _has_constants(node):
            inputs[1:] = self._symmetric_parameters(node, b)
        inputs = [self._signed(b, value) for value in inputs]
        if isinstance(node.op, ops.Concat) and is_unsigned(node.output):  # only uint8's rescales
            inputs = [
                _requantized(b, value, replace(types[0], shape=value.shape)) for value in inputs
            ]
        if isinstance(node.op, ops.Quantize) and inputs[0].type == types[0]:
            results: tuple[Value, ...] = (inputs[0],)
        else:
            results = b.add_many(node.op, *inputs, like=types)
        return [self._result(b, old, new) for old, new in zip(node.outputs, results, strict=True)]

    def _result(self, b: Rewriter, old: Value, new: Value) -> Value:
        port = _requantized(b, new, old.type) if old in self.ports else new
        self.signed[port] = new
        return port

    def _signed(self, b: Rewriter, value: Value) -> Value:
        if is_unsigned(value) and value not in self.signed:
            type = as_byte(value.type, DType.INT8)
            self.signed[value] = (
                b.constant(value.array ^ 0x80, type.dtype, type.quantization, name=value.name)
                if value.is_constant
                else _requantized(b, value, type)
            )
        return self.signed.get(value, value)

    def _symmetric_parameters(self, node: Node[ops.Weighted], b: Rewriter) -> list[Value]:
        (x, weights, *bias), axis = node.inputs, node.op.channel_axis
        scales, zeros = weights.quantization.broadcast(weights.rank)
        steps = weights.array - zeros
        others = tuple(other for other in range(weights.rank) if other != axis)
        coarsening = np.maximum(np.abs(steps).max(others, keepdims=True) / _LARGEST_WEIGHT, 1)
        self.rerounded += bool((coarsening > 1).any())
        quantization = Quantization.per_channel(scales * coarsening, axis)
        parameters = [
            b.constant(np.rint(steps / coarsening), DType.INT8, quantization, name=weights.name)
        ]
        for old in bias:
            bias_quantization = Quantization.per_channel(x.scale * np.array(quantization.scales), 0)
            codes = np.rint(old.array / coarsening.ravel())
            parameters.append(b.constant(codes, old.dtype, bias_quantization, name=old.name))
        return parameters


def _has_constants(node: Node) -> bool:
    return node.inputs[1].is_quantized and all(value.is_constant for value in node.inputs[1:])


def _requantized(b: Rewriter, value: Value, type: TensorType) -> Value:
    return value if value.type == type else b.add(ops.Quantize(), value, like=type)


def set_io_types(graph: Graph, input_type: DType | None, output_type: DType | None) -> Graph:
    """None keeps the types as they are. Ports for plain integers, such as indices, always stay.

    So do those of a state, which must be alike.
    """
    if input_type is not None:
        graph = _retype_inputs(graph, input_type)
    if output_type is not None:
        graph = _retype_outputs(graph, output_type)
    return graph


def _must_change(port: Value, dtype: DType) -> bool:
    return port.dtype is not dtype and (port.is_quantized or port.dtype is DType.FLOAT32)


def _reach(port: str, dtype: DType, inner: list[TensorType]) -> TensorType:
    """The type with `dtype` that holds the same values as one of `inner`: the widest that can."""
    if dtype is DType.FLOAT32:
        return TensorType(dtype, inner[0].shape)
    family = BYTES if dtype in BYTES else (dtype,)
    quantized = [type for type in inner if type.quantization]
    if usable := [type for type in quantized if type.dtype in family]:
        widest = max(usable, key=lambda type: type.quantization.scales if type.quantization else ())
        return as_byte(widest, dtype) if dtype in BYTES else widest
    found = (quantized or inner)[0].dtype
    advice = f"Ask for {found} or float32" if quantized else "Quantize the model, or keep float32"
    raise ModelError(f"{port} cannot be {dtype}: the model computes there in {found}.\n{advice}.")


def _convert(b: Builder, x: Value, type: TensorType, name: str) -> Value:
    if x.type == type:
        return x
    if (x.dtype, type.dtype) == (DType.UINT8, DType.INT16):  # no kernel does it in one step
        x = b.add(Quantize(), x, like=as_byte(x.type, DType.INT8))
    return b.add(Quantize() if type.quantization else Dequantize(), x, like=type, name=name)


def _is_boundary(node: Node) -> bool:
    """Whether a node only changes how values are stored. A requantize may also clip them."""
    if not isinstance(node.op, Quantize | Dequantize):
        return False
    x, result = node.input, node.output
    if x.dtype in BYTES and result.dtype in BYTES:
        return as_byte(x.type, result.dtype) == result.type
    return DType.FLOAT32 in (x.dtype, result.dtype) and (x.is_quantized or result.is_quantized)


def _copy(b: Builder, node: Node, mapped: dict[Value, Value], names: list[str]) -> None:
    b.layer = node.layer
    inputs = (mapped.get(value, value) for value in node.inputs)
    results = b.add_many(node.op, *inputs, like=[v.type for v in node.outputs], names=names)
    mapped.update(zip(node.outputs, results, strict=True))


def _retype_inputs(graph: Graph, dtype: DType) -> Graph:
    b, mapped, bypassed = Builder(graph.by_name), dict[Value, Value](), set[Node]()
    for port, old in graph.inputs.items():
        if port not in graph.signals or not _must_change(old, dtype):
            b.inputs[port] = old
            continue
        b.layer = old.name
        boundary = [node for node in graph.users[old] if _is_boundary(node)]
        type = _reach(port, dtype, [*(node.output.type for node in boundary), old.type])
        new = b.input(old.name, type, port)
        mapped[old] = _convert(b, new, old.type, f"{old.name}/{old.dtype}")
        for node in boundary:
            mapped[node.output] = _convert(b, new, node.output.type, node.output.name)
        bypassed.update(boundary)
    for node in graph.nodes:
        if node not in bypassed:
            _copy(b, node, mapped, [value.name for value in node.outputs])
    outputs = {port: mapped.get(value, value) for port, value in graph.outputs.items()}
    return b.finish_as(graph, outputs)


def _retype_outputs(graph: Graph, dtype: DType) -> Graph:
    """The tensor at a port keeps its name, so the one that it is now made from gets another."""
    free = graph.free_outputs
    changing = {v: port for port, v in free.items() if _must_change(v, dtype)}
    sources = {value: _inside_boundary(value) for value in changing}
    types = {v: _reach(port, dtype, [sources[v].type, v.type]) for v, port in changing.items()}
    names = {value: f"{value.name}/{value.dtype}" for value in changing if value.producer}
    ports = set(graph.outputs.values())
    for value, source in sources.items():
        if source.type == types[value] and source.producer and source not in ports:
            names[source] = value.name

    b, mapped = Builder(graph.by_name), dict[Value, Value]()
    b.inputs = dict(graph.inputs)
    for node in graph.nodes:
        _copy(b, node, mapped, [names.get(value, value.name) for value in node.outputs])
    outputs = {}
    for port, value in graph.outputs.items():
        source = sources.get(value, value) if port in free else value
        outputs[port] = mapped.get(source, source)
        if port in free and value in changing:
            b.layer = value.name
            name = value.name if value.producer else f"{value.name}/{dtype}"
            outputs[port] = _convert(b, outputs[port], types[value], name)
    return replace(graph, nodes=tuple(b.nodes)).with_outputs(outputs)


def _inside_boundary(value: Value) -> Value:
    conversion = made_by(value, Quantize, Dequantize)
    return conversion.input if conversion and _is_boundary(conversion) else value
