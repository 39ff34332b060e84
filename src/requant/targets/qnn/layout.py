"""ONNX's picture operators take NCHW. All that lies between follows, so that data rarely moves."""

from dataclasses import dataclass

from requant import ops
from requant.ir import Graph, Node, Op, Rewriter, Shape, Value, apply_rules, rewrite
from requant.passes.layout import TO_NCHW, TO_NHWC, picture_ports, propagate_layout, transpose_ports
from requant.passes.layout.permutations import permute, plain
from requant.passes.matching import made_by
from requant.support import diagnostics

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
