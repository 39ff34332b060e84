"""Passes to the HTP's types, unsigned activations and int32 biases, and to ONNX's layout."""

from dataclasses import dataclass, replace

import numpy as np

from requant import ops
from requant.ir import (
    DType,
    Graph,
    Node,
    Op,
    Quantization,
    Rewriter,
    Shape,
    TensorType,
    Value,
    apply_rules,
    rebuild,
    rewrite,
)
from requant.passes.layout import TO_NCHW, TO_NHWC, picture_ports, propagate_layout, transpose_ports
from requant.passes.layout.permutations import permute, plain
from requant.passes.matching import made_by
from requant.support import diagnostics
from requant.targets.qnn.cures import one

_UNSIGNED = {DType.INT8: DType.UINT8, DType.INT16: DType.UINT16}
_SIGNED = {unsigned: signed for signed, unsigned in _UNSIGNED.items()}


def to_unsigned(graph: Graph) -> Graph:
    """The same real values, from port to port. Weights keep their type."""
    constants: dict[Value, Value] = {}

    def operand(value: Value, b: Rewriter) -> Value:
        type = _shifted(value.type, _UNSIGNED)
        if not value.is_constant or type == value.type:
            return b.mapped(value)
        if value not in constants:
            codes = value.array.astype(np.int32) - value.dtype.lowest
            constants[value] = b.constant(codes, type.dtype, type.quantization)
        return constants[value]

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        if isinstance(node.op, ops.Weighted):
            operands = [operand(node.input, b), b.mapped(node.inputs[1]), *_bias(node, b)]
        else:
            operands = [operand(value, b) for value in node.inputs]
        like = [_shifted(y.type, _UNSIGNED) for y in node.outputs]
        return b.add_many(node.op, *operands, like=like)

    inputs = {port: _shifted(type, _UNSIGNED) for port, type in graph.input_types.items()}
    return rebuild(graph, visit, inputs)


def with_signed_ports(graph: Graph, *, inputs: bool, outputs: bool) -> Graph:
    """An unsigned graph with a requantize at each quantized input, or output, or both."""
    b = Rewriter(graph)
    for port, value in graph.inputs.items():
        b.begin(port)
        type = _shifted(value.type, _SIGNED) if inputs else value.type
        if type == value.type:
            b.inputs[port] = value
        else:
            b.substitute(value, b.add(ops.Quantize(), b.input(port, type, port), like=value.type))
    for node in graph.nodes:
        b.reconnect(node)
    results = {}
    for port, value in graph.outputs.items():
        b.begin(port)
        y = b.mapped(value)
        type = _shifted(value.type, _SIGNED) if outputs else value.type
        results[port] = y if type == value.type else b.add(ops.Quantize(), y, like=type)
    return b.finish_as(graph, results)


def _shifted(type: TensorType, twins: dict[DType, DType]) -> TensorType:
    grid, twin = type.quantization, twins.get(type.dtype)
    if grid is None or twin is None:
        return type
    zero_points = tuple(zero + twin.lowest - type.dtype.lowest for zero in grid.zero_points)
    return TensorType(twin, type.shape, replace(grid, zero_points=zero_points))


def _bias(node: Node, b: Rewriter) -> list[Value]:
    """ONNX reads a bias by its own scale, which must then be the accumulator's."""
    x, weights, *bias = map(b.mapped, node.inputs)
    if not (bias and bias[0].is_constant and x.is_quantized and weights.is_quantized):
        return bias
    codes, scales = bias[0].array, x.scale * np.array(weights.quantization.scales)
    if weights.quantization.axis is None:
        grid = Quantization.per_tensor(scales[0])
    else:
        grid = Quantization.per_channel(scales, axis=0)
    fits = np.array_equal(codes, codes.astype(np.int32))
    return [b.constant(codes, DType.INT32 if fits else bias[0].dtype, grid)]


def compute_every_output(graph: Graph) -> Graph:
    """The provider takes no Identity on codes, so an output that merely repeats is times one."""
    b = Rewriter(graph)
    b.inputs, b.nodes = dict(graph.inputs), list(graph.nodes)
    outputs, claimed = {}, set()
    for port, y in graph.outputs.items():
        b.begin(port)
        repeats = y.is_quantized and (y.producer is None or y in claimed)
        outputs[port] = b.add(ops.Mul(), y, one(b, y)) if repeats else y
        claimed.add(y)
    return b.finish_as(graph, outputs)


_PICTURE_OPS = (
    ops.Conv2D,
    ops.DepthwiseConv2D,
    ops.TransposeConv2D,
    ops.Pool,
    ops.Resize,
    ops.DepthShuffle,
)


@dataclass(frozen=True)
class ChannelsFirst(Op):
    """A picture operator whose data and result are NCHW. Its weights lie as they always do."""

    inner: Op

    def shape(self, x: Shape, *parameters: Shape) -> Shape:
        return permute(self.inner.shape(permute(x, TO_NHWC), *parameters), TO_NCHW)


def to_channels_first(graph: Graph, *, keep_layout: bool) -> Graph:
    """ONNX's picture operators take NCHW. All between them follows, so that data rarely moves."""
    inputs, outputs = ([], []) if keep_layout else picture_ports(graph, plain(4))
    if inputs or outputs:
        graph = transpose_ports(graph, TO_NCHW, inputs, outputs)
        ports = {**graph.inputs, **graph.outputs}
        listed = ", ".join(f"{port} {list(ports[port].shape)}" for port in inputs + outputs)
        diagnostics.note(
            f"Pictures are NCHW in the ONNX model: {listed}. --keep-layout keeps the source's."
        )
    graph = propagate_layout(apply_rules(graph, [rewrite(*_PICTURE_OPS)(_wrap)]))
    return propagate_layout(apply_rules(graph, [_normalize_in_place, _flatten_in_place]))


def _wrap(node: Node, b: Rewriter) -> Value:
    x = b.add(ops.Transpose(TO_NCHW), node.input)
    y = b.add(ChannelsFirst(node.op), x, *node.inputs[1:], like=node.output.type)
    return b.add(ops.Transpose(TO_NHWC), y)


@rewrite(ops.Normalization)
def _normalize_in_place(node: Node, b: Rewriter) -> Value | None:
    """ONNX normalizes along any axis, so a picture need not move for it."""
    transpose = made_by(node.input, ops.Transpose)
    return _wrap(node, b) if transpose and transpose.op.order == TO_NHWC else None


@rewrite(ops.FullyConnected)
def _flatten_in_place(node: Node, b: Rewriter) -> Value | None:
    """Reorder the weights in place of the picture. The layout pass does so only for floats."""
    x, weights, *bias = node.inputs
    reshape = made_by(x, ops.Reshape)
    if not reshape or not (transpose := made_by(reshape.input, ops.Transpose)):
        return None
    if transpose.op.order != TO_NHWC or transpose.output.shape[0] != x.shape[0]:
        return None
    codes = weights.array.reshape(-1, *transpose.output.shape[1:]).transpose(TO_NCHW)
    reordered = b.constant(codes.reshape(weights.shape), weights.dtype, weights.quantization)
    rows = b.add(reshape.op, transpose.input)
    return b.add(node.op, rows, reordered, *bias, like=node.output.type)
