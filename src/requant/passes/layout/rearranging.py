"""Transposes and reshapes that leave no node behind where none is needed."""

import math
from dataclasses import replace

from requant.ir import Array, Builder, Node, Quantization, Shape, TensorType, Value
from requant.ops import FakeQuant, Reshape, Transpose
from requant.passes.layout.orders import Order, lie_alike, permute, plain

COMMON_RANK = 4  # the highest that every kernel of every target takes


def stored_weights(value: Value) -> Value | None:
    """The constant that `value` is, whether directly or on a trained grid."""
    match value.producer:
        case Node(op=FakeQuant(), inputs=(source,)) if source.is_constant:
            return source
    return value if value.is_constant else None


def transposed(b: Builder, x: Value, order: Order) -> Value:
    """`x` transposed. Weights are rearranged at once, and their per-channel scales follow."""
    if order == plain(x.rank):
        return x
    if weights := stored_weights(x):
        axis = channel_axis(x)
        data = weights.array.transpose(order)
        return _weights_like(b, x, data, None if axis is None else order.index(axis))
    return b.add(Transpose(order), x, like=permuted_type(x.type, order))


def reshaped(b: Builder, x: Value, shape: Shape, name: str | None = None) -> Value:
    """`x` reshaped. Weights are rearranged at once, and their per-channel scales follow."""
    shape = Reshape(shape).shape(x.shape)
    if shape == x.shape:
        return x
    weights, axis = stored_weights(x), channel_axis(x)
    new_axis = None if axis is None else _same_axis(x.shape, axis, shape)
    if weights and (axis is None or new_axis is not None):
        return _weights_like(b, x, weights.array.reshape(shape), new_axis)
    if x.producer and isinstance(x.producer.op, Reshape) and axis is None:
        x = x.producer.input
    return x if shape == x.shape else b.add(Reshape(shape), x, name=name)


def cheaply_transposed(b: Builder, x: Value, order: Order) -> Value:
    """`x` transposed by a reshape if that will do, and otherwise at a rank that targets accept."""
    if stored_weights(x) or channel_axis(x) is not None:
        return transposed(b, x, order)
    shape = permute(x.shape, order)
    if lie_alike(x.shape, order, plain(x.rank)):
        return reshaped(b, x, shape)
    if x.rank > COMMON_RANK:
        merged, order = _merge_neighbours(x.shape, order)
        x = reshaped(b, x, merged)
    return reshaped(b, transposed(b, x, order), shape)


def _weights_like(b: Builder, weights: Value, data: Array, axis: int | None) -> Value:
    """Weights like `weights` that hold `data`, with any per-channel scales along `axis`."""
    if weights.producer is None:
        grid = weights.type.quantization
        return b.constant(data, weights.dtype, grid and _along(grid, axis), name=weights.name)
    snap: FakeQuant = weights.producer.op
    constant = b.constant(data, name=weights.producer.input.name)
    return b.add(replace(snap, grid=_along(snap.grid, axis)), constant, name=weights.name)


def channel_axis(x: Value) -> int | None:
    """The axis along which the scales of weights or of codes vary."""
    if x.producer and stored_weights(x):
        snap: FakeQuant = x.producer.op
        return snap.grid.axis
    return x.quantization.axis if x.is_quantized else None


def permuted_grid(grid: Quantization, order: Order) -> Quantization:
    return grid if grid.axis is None else _along(grid, order.index(grid.axis))


def permuted_type(type: TensorType, order: Order) -> TensorType:
    grid = type.quantization
    return TensorType(type.dtype, permute(type.shape, order), grid and permuted_grid(grid, order))


def _along(grid: Quantization, axis: int | None) -> Quantization:
    return replace(grid, axis=axis)


def _same_axis(before: Shape, axis: int, after: Shape) -> int | None:
    """Where a reshape puts an axis, if it leaves it whole."""
    outer = math.prod(before[:axis])
    places = (
        place
        for place, length in enumerate(after)
        if length == before[axis] and math.prod(after[:place]) == outer
    )
    return next(places, None)


def _merge_neighbours(shape: Shape, order: Order) -> tuple[Shape, Order]:
    """The same transpose, with axes that travel together taken as one."""
    long_axes = [axis for axis, length in enumerate(shape) if length != 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in order if shape[axis] != 1):
        if runs and long_axes.index(axis) == long_axes.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    ascending = sorted(runs)
    merged = tuple(math.prod(shape[axis] for axis in run) for run in ascending)
    return merged, tuple(ascending.index(run) for run in runs)
