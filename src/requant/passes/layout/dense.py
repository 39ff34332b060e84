"""A dense layer after a flattened picture can read the picture as it lies."""

import math

import numpy as np

from requant import ops
from requant.ir import Node, Rewriter, Value, rewrite
from requant.passes.layout.orders import inverse, plain
from requant.passes.layout.rearranging import channel_axis, reshaped, restored, stored_weights

_LONGEST_PATH = 8


@rewrite(ops.FullyConnected)
def absorb_transpose(node: Node, b: Rewriter) -> Value | None:
    """Reorder the weights' columns in place of each row of the data."""
    x, weights, *bias = node.inputs
    stored, path = stored_weights(weights), _path_from_transpose(x)
    if stored is None or channel_axis(weights) not in (None, 0) or not path:
        return None
    transpose, *steps = path
    shape, order = transpose.output.shape, transpose.op.order
    depth = weights.shape[1]
    outer = next((n for n in range(len(shape)) if math.prod(shape[n:]) == depth), None)
    if outer is None or order[:outer] != plain(outer):
        return None

    rows = np.arange(depth).reshape((1,) * outer + shape[outer:])
    columns = rows.transpose(inverse(order)).ravel()
    data = transpose.input
    for step in steps:
        if isinstance(step.op, ops.Reshape):
            data = reshaped(b, data, step.output.shape)
        else:
            data = b.add(step.op, data, like=step.output.type)
    reordered = restored(b, weights, stored.array[:, columns], channel_axis(weights))
    return b.add(node.op, reshaped(b, data, x.shape), reordered, *bias, like=node.output.type)


def _path_from_transpose(x: Value) -> list[Node]:
    """The nodes from a transpose down to `x`, if none of the others minds where a value lies."""
    path: list[Node] = []
    while (node := x.producer) and channel_axis(x) is None and len(path) < _LONGEST_PATH:
        path.insert(0, node)
        if isinstance(node.op, ops.Transpose):
            return path
        is_per_tensor = isinstance(node.op, ops.FakeQuant) and node.op.grid.axis is None
        if not is_per_tensor and not isinstance(node.op, ops.Reshape | ops.Pointwise):
            break
        x = node.input
    return []
