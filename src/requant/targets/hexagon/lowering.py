"""From a legal graph to the library's nodes."""

from requant.ir import DType, Graph, Quantization, TensorType, Value
from requant.targets.hexagon.emitter import Emitter, Tensor
from requant.targets.hexagon.graph import HexagonGraph, as_4d
from requant.targets.hexagon.operators import OPERATORS
from requant.targets.hexagon.ranges import Range


def emit_graph(graph: Graph) -> HexagonGraph:
    e = Emitter()
    inputs = list(graph.inputs.values())
    types = [TensorType(DType.UINT8, as_4d(value.shape)) for value in inputs]
    for value, ref, type in zip(inputs, e.append("INPUT", [], types), types, strict=True):
        e.tensors[value] = Tensor(ref, type.shape, Range.of(value.type))

    for node in graph.nodes:
        e.layer = node.layer
        emit = OPERATORS.find(node.op)
        assert emit is not None
        emitted = emit(node, e)
        results = emitted if isinstance(emitted, list) else [emitted]
        for value, result in zip(node.outputs, results, strict=True):
            ranged = e.requantized(result, Range.of(value.type)) if value.is_quantized else result
            e.tensors[value] = e.reshaped(ranged, value.shape)

    e.layer = ""
    e.append("OUTPUT", [e.tensor(value) for value in graph.outputs.values()], [])
    return HexagonGraph(
        tuple(e.nodes),
        {port: _port_type(value) for port, value in graph.inputs.items()},
        {port: _port_type(value) for port, value in graph.outputs.items()},
    )


def _port_type(value: Value) -> TensorType:
    if not value.is_quantized:
        return TensorType(DType.INT32, value.shape)
    grid = Quantization.per_tensor(value.scale, value.zero_point - value.dtype.lowest)
    return TensorType(DType.UINT8, value.shape, grid)
