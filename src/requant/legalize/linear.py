"""Dense layers and convolutions in other forms, which sum the same products."""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import DType, Node, Quantization, Rewriter, Value
from requant.numerics.windows import Window
from requant.passes.layout.permutations import reshaped


def group_count(node: Node[ops.Conv2D]) -> int:
    return node.input.shape[3] // node.inputs[1].shape[3]


def flatten_rows(node: Node[ops.FullyConnected], b: Rewriter) -> Value:
    x, weights, *bias = node.inputs
    rows = reshaped(b, x, (-1, weights.shape[1]))
    product = b.add(replace(node.op, keep_dims=False), rows, weights, *bias, like=node.output.type)
    return reshaped(b, product, node.output.shape)


def dense_by_convolution(node: Node[ops.FullyConnected], b: Rewriter) -> Value | None:
    x, weights, *bias = node.inputs
    if not weights.is_constant:
        return None
    pixels = b.add(ops.Reshape((-1, 1, 1, weights.shape[1])), x)
    kernel = b.constant(weights.array[:, None, None], weights.dtype, weights.type.quantization)
    op = ops.Conv2D(Window((1, 1)), activation=node.op.activation)
    product = b.add(op, pixels, kernel, *bias, like=node.output.type)
    return b.add(ops.Reshape(node.output.shape), product)


def convolve_each_group(node: Node[ops.Conv2D], b: Rewriter) -> Value | None:
    (x, *parameters), groups, like = node.inputs, group_count(node), node.output.type
    if not all(value.is_constant for value in parameters):
        return None
    parts = b.add_many(ops.Split(3, (x.shape[3] // groups,) * groups), x)
    size, results = node.output.shape[3] // groups, []
    for group, part in enumerate(parts):
        own = (_channels(b, x, slice(group * size, (group + 1) * size)) for x in parameters)
        results.append(b.add(node.op, part, *own, like=like))
    return b.add(ops.Concat(3), *results, like=like)


def _channels(b: Rewriter, constant: Value, channels: slice) -> Value:
    grid = constant.type.quantization
    if grid and grid.axis is not None:
        grid = Quantization(grid.scales[channels], grid.zero_points[channels], grid.axis)
    return b.constant(constant.array[channels], constant.dtype, grid)


def add_zero_bias(node: Node[ops.Weighted], b: Rewriter) -> Value:
    """For int16 activations."""
    (x, weights), channels = node.inputs, node.output.shape[-1]
    scales = x.scale * np.broadcast_to(weights.quantization.scales, channels)
    bias = b.constant(np.zeros(channels), DType.INT64, Quantization.per_channel(scales, 0))
    return b.add(node.op, x, weights, bias, like=node.output.type)
