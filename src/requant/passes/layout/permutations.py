"""Axis orders, and the transposes and reshapes that bring a tensor from one to another."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from requant.ir import Array, Builder, Node, Quantization, Shape, TensorType, Value, is_a
from requant.ops import FakeQuant, Reshape, Transpose

Order = tuple[int, ...]
Item = TypeVar("Item")

TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)


def plain(rank: int) -> Order:
    return tuple(range(rank))


def permute(items: Sequence[Item], order: Order) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


def relative(current: Order, wanted: Order) -> Order:
    """The transpose that takes a tensor from one order to another."""
    return tuple(current.index(axis) for axis in wanted)


def inverse(order: Order) -> Order:
    return relative(order, plain(len(order)))


def moved(rank: int, axis: int, to: int) -> Order:
    """The order that puts `axis` at position `to` and leaves the others as they are."""
    others = [each for each in range(rank) if each != axis]
    return (*others[:to], axis, *others[to:])


def without(order: Order, dropped: Iterable[int]) -> Order:
    """The order of what is left when some axes are taken away."""
    kept = sorted(set(order) - set(dropped))
    return tuple(kept.index(axis) for axis in order if axis in kept)


def lie_alike(shape: Shape, first: Order, second: Order) -> bool:
    """Whether the two orders differ only in axes of length 1, so that a reshape connects them."""
    return [a for a in first if shape[a] != 1] == [a for a in second if shape[a] != 1]


class Crossing(NamedTuple):
    """A reshape works on a tensor laid out in `operand`, and leaves its result in `result`."""

    operand: Order
    result: Order


def cross_reshape(before: Shape, after: Shape, order: Order) -> Crossing:
    """The way through a reshape that stays nearest to the order that its operand is laid out in.

    A reshape merges and splits runs of neighbouring axes. Whole runs may lie in any order, but
    the axes within a run must lie together and ascend.
    """
    runs = _runs(before, after) if 0 not in before else []
    arranged = sorted(runs, key=lambda run: max(order.index(axis) for axis in run.operand))
    if arranged == runs:
        return Crossing(plain(len(before)), plain(len(after)))
    return Crossing(
        _with_unit_axes([axis for run in arranged for axis in run.operand], len(before)),
        _with_unit_axes([axis for run in arranged for axis in run.result], len(after)),
    )


def _runs(before: Shape, after: Shape) -> list[Crossing]:
    """The shortest runs of axes, none of length 1, that hold the same elements on both sides."""
    old = [axis for axis, length in enumerate(before) if length != 1]
    new = [axis for axis, length in enumerate(after) if length != 1]
    runs = []
    while old:
        operand, result = [old.pop(0)], [new.pop(0)]
        old_size, new_size = before[operand[0]], after[result[0]]
        while old_size != new_size:
            if old_size < new_size:
                operand.append(old.pop(0))
                old_size *= before[operand[-1]]
            else:
                result.append(new.pop(0))
                new_size *= after[result[-1]]
        runs.append(Crossing(tuple(operand), tuple(result)))
    return runs


def _with_unit_axes(axes: list[int], rank: int) -> Order:
    """Add the missing axes. The batch stays first; the others keep beside a neighbour."""
    order = list(axes)
    last = max(axes)
    for axis in range(last + 1, rank):
        order.insert(order.index(axis - 1) + 1, axis)
    for axis in reversed(range(last)):
        if axis not in order:
            order.insert(order.index(axis + 1) if axis else 0, axis)
    return tuple(order)


COMMON_RANK = 4  # the highest that every kernel of every target takes


def stored_weights(value: Value) -> Value | None:
    """The constant that `value` is, whether directly or through a FakeQuant."""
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
        quantization = weights.type.quantization
        return b.constant(
            data, weights.dtype, quantization and _along(quantization, axis), name=weights.name
        )
    fake_quant = weights.producer.op
    assert isinstance(fake_quant, FakeQuant)
    constant = b.constant(data, name=weights.producer.input.name)
    return b.add(
        replace(fake_quant, grid=_along(fake_quant.grid, axis)), constant, name=weights.name
    )


def channel_axis(x: Value) -> int | None:
    """The axis along which the scales of weights or of codes vary."""
    if is_a(x.producer, FakeQuant) and stored_weights(x):
        return x.producer.op.grid.axis
    return x.quantization.axis if x.is_quantized else None


def permuted_quantization(quantization: Quantization, order: Order) -> Quantization:
    return (
        quantization
        if quantization.axis is None
        else _along(quantization, order.index(quantization.axis))
    )


def permuted_type(type: TensorType, order: Order) -> TensorType:
    quantization = type.quantization
    return TensorType(
        type.dtype,
        permute(type.shape, order),
        quantization and permuted_quantization(quantization, order),
    )


def _along(quantization: Quantization, axis: int | None) -> Quantization:
    return replace(quantization, axis=axis)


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
