"""Rewrites on primitives that leave a back end fewer cases, and better ones."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from requant import ops, prims
from requant.ir import Graph, Node, Op, Rewriter, Rule, Value, apply_rules, rewrite
from requant.numerics.windows import Window


def canonicalize(graph: Graph, rules: Iterable[Rule] = ()) -> Graph:
    """With a back end's own `rules` too."""
    return apply_rules(graph, (*_RULES, *rules))


@rewrite(Op)
def _drop_empty(node: Node, b: Rewriter) -> Value | None:
    """Nothing is computed for no values, and a sum of no products is 0."""
    is_empty_sum = isinstance(node.op, prims.MatMul) and not node.input.type.size
    if node.output.type.size and not is_empty_sum:
        return None
    return b.constant(np.zeros(node.output.shape, node.output.dtype.numpy), node.output.dtype)


@rewrite(ops.Reshape)
def _merge_reshapes(node: Node, b: Rewriter) -> Value | None:
    if node.input.type == node.output.type:
        return node.input
    match node.input.producer:
        case Node(op=ops.Reshape(), inputs=(source,)):
            return b.add(ops.Reshape(node.output.shape), source, like=node.output.type)
    return None


@rewrite(prims.Rescale, prims.Clip, prims.Lookup, prims.Convert)
def _reshape_afterwards(node: Node, b: Rewriter) -> Value | None:
    """A reshape between a product and its rescale would keep them from sharing a kernel."""
    match node.input.producer:
        case Node(op=ops.Reshape(), inputs=(source,)) if b.is_used_once(node.input):
            same_channels = source.shape[-1:] == node.input.shape[-1:]
            if same_channels and source.producer and source.dtype.bits > node.output.dtype.bits:
                result = b.add(node.op, source, *node.inputs[1:])
                return b.add(ops.Reshape(node.output.shape), result)
    return None


@rewrite(prims.Conv, prims.DepthwiseConv)
def _absorb_padding(node: Node[prims.WindowProduct], b: Rewriter) -> Value | None:
    match node.input.producer:
        case Node(op=ops.Pad(amounts=((0, 0), rows, columns, (0, 0))), inputs=(source, fill)):
            if fill.is_constant and fill.array.item() == node.op.x_zero and source.type.size:
                (top, bottom), (left, right) = np.add(node.op.window.padding, (rows, columns))
                padding = (int(top), int(bottom)), (int(left), int(right))
                padded = replace(node.op, window=replace(node.op.window, padding=padding))
                return b.add(padded, source, *node.inputs[1:])
    return None


@rewrite(prims.DepthwiseConv)
def _remove_multiplier(node: Node[prims.DepthwiseConv], b: Rewriter) -> Value | None:
    x, weights, bias = node.inputs
    multiplier = weights.shape[3] // x.shape[3]
    if multiplier == 1:
        return None
    if x.shape[3] == 1:
        filters = b.constant(weights.array.transpose(3, 1, 2, 0), weights.dtype)
        return b.add(_with_window(prims.Conv, node.op.window, node.op), x, filters, bias)
    apart = b.add(ops.Reshape((*x.shape, 1)), x)
    repeated = b.add(ops.Tile((1, 1, 1, 1, multiplier)), apart)
    return b.add(node.op, b.add(ops.Reshape((*x.shape[:3], -1)), repeated), weights, bias)


@rewrite(prims.Conv)
def _find_depthwise(node: Node[prims.Conv], b: Rewriter) -> Value | None:
    x, weights, bias = node.inputs
    if weights.shape[3] > 1 or x.shape[3] == 1:
        return None
    filters = b.constant(weights.array.transpose(3, 1, 2, 0), weights.dtype)
    return b.add(_with_window(prims.DepthwiseConv, node.op.window, node.op), x, filters, bias)


@rewrite(prims.MatMul)
def _find_dense(node: Node[prims.MatMul], b: Rewriter) -> Value | None:
    x, matrix = node.inputs
    if not matrix.is_constant or len(matrix.array) > 1:
        return None
    filters = b.constant(matrix.array[0].T[:, None, None], matrix.dtype)
    bias = b.constant(np.zeros(matrix.shape[2], int), node.op.accumulator)
    dense = _with_window(prims.Conv, Window((1, 1)), node.op)
    sums = b.add(dense, b.add(ops.Reshape((1, *x.shape)), x), filters, bias)
    return b.add(ops.Reshape(node.output.shape), sums)


def _with_window(
    kind: type[prims.WindowProduct], window: Window, op: prims.Product
) -> prims.WindowProduct:
    return kind(window, x_zero=op.x_zero, weight_zero=op.weight_zero, accumulator=op.accumulator)


_RULES = (
    _drop_empty,
    _merge_reshapes,
    _reshape_afterwards,
    _absorb_padding,
    _remove_multiplier,
    _find_depthwise,
    _find_dense,
)
