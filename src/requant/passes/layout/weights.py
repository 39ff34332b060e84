"""Transposes that only reorder a layer's channels, which reordering its weights does as well.

They arise where a picture is flattened for a dense layer, where a dense layer's result becomes a
picture, and in a pixel shuffle.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import Array, Node, Quantization, Rewriter, Value, rewrite
from requant.passes.layout.permutations import channel_axis, plain, reshaped, stored_weights
from requant.passes.matching import fusable, is_float, made_by

_LONGEST_PATH = 8


class _Unshuffled(NamedTuple):
    """A value is `rows[..., columns]`."""

    rows: Value
    columns: Array


@rewrite(ops.FullyConnected)
def absorb_transpose_before(node: Node, b: Rewriter) -> Value | None:
    x, weights, *bias = node.inputs
    if not is_float(node) or not stored_weights(weights) or x.shape[-1:] != weights.shape[1:]:
        return None
    if (found := _unshuffled(b, x, _LONGEST_PATH, {})) is None:
        return None
    b.layer = node.layer
    return b.add(node.op, found.rows, _picked(b, weights, 1, np.argsort(found.columns)), *bias)


@rewrite(ops.Transpose)
def absorb_transpose_after(node: Node[ops.Transpose], b: Rewriter) -> Value | None:
    steps, x = [], node.input
    while (step := fusable(x, b, ops.Reshape, ops.Pointwise, ops.FakeQuant)) and _is_blind(step):
        steps.append(step)
        x = step.input
    layer = fusable(x, b, ops.FullyConnected, ops.Conv2D, ops.TransposeConv2D)
    if not layer or not all(map(stored_weights, layer.inputs[1:])):
        return None
    data, *parameters = layer.inputs
    is_grouped = isinstance(layer.op, ops.Conv2D) and data.shape[3] != parameters[0].shape[3]
    if is_grouped or (columns := _columns(node, x.shape[-1])) is None:
        return None
    b.layer = layer.layer
    y = b.add(layer.op, data, *(_picked(b, each, 0, columns) for each in parameters))
    for step in reversed(steps):
        y = y if isinstance(step.op, ops.Reshape) else _repeated(b, step, y)
    return reshaped(b, y, node.output.shape)


def _is_blind(node: Node) -> bool:
    """Whether a node with one operand does the same to a value wherever it lies."""
    return not isinstance(node.op, ops.FakeQuant) or node.op.grid.axis is None


def _columns(transpose: Node[ops.Transpose], width: int) -> Array | None:
    """What a transpose does to each run of `width` values, if it mixes none with another."""
    shape, order = transpose.input.shape, transpose.op.order
    outer = next((n for n in range(len(shape)) if math.prod(shape[n:]) == width), None)
    if outer is None or order[:outer] != plain(outer):
        return None
    return np.arange(width).reshape((1,) * outer + shape[outer:]).transpose(order).ravel()


def _unshuffled(
    b: Rewriter, x: Value, reach: int, known: dict[Value, _Unshuffled | None]
) -> _Unshuffled | None:
    """`x` computed without the transposes that lie just above it."""
    node, width = x.producer, x.shape[-1]
    if x in known or not node or not reach or not is_float(node):
        return known.get(x)

    def above(value: Value) -> _Unshuffled | None:
        return _unshuffled(b, value, reach - 1, known)

    found = None
    variables = [each for each in node.inputs if not stored_weights(each)]
    if isinstance(node.op, ops.Reshape | ops.Transpose):
        transpose = made_by(x, ops.Transpose) or made_by(node.input, ops.Transpose)
        if transpose and (columns := _columns(transpose, width)) is not None:
            found = _Unshuffled(reshaped(b, transpose.input, x.shape), columns)
    elif node.op == ops.Concat(x.rank - 1):
        found = _joined(b, node, [above(part) for part in node.inputs])
    elif isinstance(node.op, ops.Pointwise | ops.FakeQuant | ops.Binary) and _is_blind(node):
        fits = [each.shape for each in variables] == [x.shape]
        if fits and (inner := above(variables[0])):
            found = inner._replace(rows=_repeated(b, node, inner.rows, np.argsort(inner.columns)))
    known[x] = found
    return found


def _joined(b: Rewriter, concat: Node, found: list[_Unshuffled | None]) -> _Unshuffled | None:
    if not any(found):
        return None
    parts, columns, start = [], [], 0
    for x, each in zip(concat.inputs, found, strict=True):
        rows, own = each or _Unshuffled(x, np.arange(x.shape[-1]))
        parts.append(rows)
        columns.append(own + start)
        start += len(own)
    b.layer = concat.layer
    return _Unshuffled(b.add(concat.op, *parts), np.concatenate(columns))


def _repeated(b: Rewriter, node: Node, x: Value, columns: Array | None = None) -> Value:
    """An elementwise node on `x` instead, with the columns of any constant picked to match."""

    def operand(value: Value) -> Value:
        if not stored_weights(value):
            return x
        if columns is None or value.shape[-1:] != columns.shape:
            return value
        return _picked(b, value, value.rank - 1, columns)

    b.layer = node.layer
    return b.add(node.op, *map(operand, node.inputs))


def _picked(b: Rewriter, weights: Value, axis: int, indices: Array) -> Value:
    """Weights reordered along an axis, with their trained scales."""
    stored = stored_weights(weights)
    assert stored is not None
    result = b.constant(stored.array.take(indices, axis), name=stored.name)
    if not (trained := made_by(weights, ops.FakeQuant)):
        return result
    fake_quant = trained.op
    if channel_axis(weights) == axis:
        scales, zeros = (
            np.take(each, indices) for each in (fake_quant.grid.scales, fake_quant.grid.zero_points)
        )
        fake_quant = replace(fake_quant, grid=Quantization.per_channel(scales, axis, zeros))
    return b.add(fake_quant, result, name=weights.name)
