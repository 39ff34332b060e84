"""From the old uint8 scheme to int8, which newer runtimes insist on."""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import DType, Graph, Node, Quantization, Rewriter, TensorType, Value, rebuild
from requant.support.diagnostics import note

BYTES = (DType.INT8, DType.UINT8)
_LARGEST_WEIGHT = 127


def as_byte(type: TensorType, dtype: DType) -> TensorType:
    """An 8-bit type as int8 or uint8, holding the same real values."""
    shift, grid = dtype.lowest - type.dtype.lowest, type.quantization
    grid = grid and replace(grid, zero_points=tuple(zero + shift for zero in grid.zero_points))
    return TensorType(dtype, type.shape, grid)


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
    converter = _Converter(graph)
    signed = rebuild(graph, converter.visit)
    if converter.rerounded:
        note(
            f"int8 weights have no zero point, so some channels of {converter.rerounded} layers"
            " were rounded again, on scales at most twice as coarse."
        )
    return signed


class _Converter:
    def __init__(self, graph: Graph) -> None:
        self.ports = set(graph.outputs.values())
        self.signed: dict[Value, Value] = {}  # for uint8 values of the new graph
        self.rerounded = 0

    def visit(self, node: Node, b: Rewriter) -> list[Value]:
        inputs = list(map(b.mapped, node.inputs))
        types = [value.type for value in node.outputs]
        if isinstance(node.op, ops.Opaque | ops.Cast):  # these read the codes themselves
            inputs = [
                _held_as(b, new, old.type) for old, new in zip(node.inputs, inputs, strict=True)
            ]
            return list(b.add_many(node.op, *inputs, like=types))
        types = [as_byte(v.type, DType.INT8) if is_unsigned(v) else v.type for v in node.outputs]
        if isinstance(node.op, ops.Weighted) and is_unsigned(node.input) and _has_constants(node):
            inputs[1:] = self._symmetric_parameters(node, b)
        inputs = [self._signed(b, value) for value in inputs]
        if isinstance(node.op, ops.Concat) and is_unsigned(node.output):  # only uint8's rescales
            inputs = [_held_as(b, value, replace(types[0], shape=value.shape)) for value in inputs]
        if isinstance(node.op, ops.Quantize) and inputs[0].type == types[0]:
            results: tuple[Value, ...] = (inputs[0],)
        else:
            results = b.add_many(node.op, *inputs, like=types)
        return [self._result(b, old, new) for old, new in zip(node.outputs, results, strict=True)]

    def _result(self, b: Rewriter, old: Value, new: Value) -> Value:
        port = _held_as(b, new, old.type) if old in self.ports else new
        self.signed[port] = new
        return port

    def _signed(self, b: Rewriter, value: Value) -> Value:
        if is_unsigned(value) and value not in self.signed:
            type = as_byte(value.type, DType.INT8)
            self.signed[value] = (
                b.constant(value.array ^ 0x80, type.dtype, type.quantization, name=value.name)
                if value.is_constant
                else _held_as(b, value, type)
            )
        return self.signed.get(value, value)

    def _symmetric_parameters(self, node: Node, b: Rewriter) -> list[Value]:
        (x, weights, *bias), axis = node.inputs, node.op.channel_axis
        scales, zeros = weights.quantization.broadcast(weights.rank)
        steps = weights.array - zeros
        others = tuple(other for other in range(weights.rank) if other != axis)
        stretch = np.maximum(np.abs(steps).max(others, keepdims=True) / _LARGEST_WEIGHT, 1)
        self.rerounded += bool((stretch > 1).any())
        grid = Quantization.per_channel(scales * stretch, axis)
        parameters = [b.constant(np.rint(steps / stretch), DType.INT8, grid, name=weights.name)]
        for old in bias:
            bias_grid = Quantization.per_channel(x.scale * np.array(grid.scales), 0)
            codes = np.rint(old.array / stretch.ravel())
            parameters.append(b.constant(codes, old.dtype, bias_grid, name=old.name))
        return parameters


def _has_constants(node: Node) -> bool:
    return node.inputs[1].is_quantized and all(value.is_constant for value in node.inputs[1:])


def _held_as(b: Rewriter, value: Value, type: TensorType) -> Value:
    return value if value.type == type else b.add(ops.Quantize(), value, like=type)
