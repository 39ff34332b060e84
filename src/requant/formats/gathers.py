"""Reading and writing at lists of places, from gathers, slices and concatenations.

The last axis of `places` holds an index for each of the leading axes of the data.
"""

import math

import numpy as np

from requant import ops
from requant.formats.importer import Call
from requant.ir import Array, DType, Op, Shape, Value, expect


def gather_nd(call: Call, x: Value, places: Value, batch_dims: int = 0) -> Value:
    """The indexed axes are taken as one. Computed places must not be negative."""
    expect(places.rank and places.dtype.is_integer, "its indices must be lists of integers")
    end = batch_dims + places.shape[-1]
    expect(batch_dims < end <= x.rank, "its indices do not fit its input")
    indexed = x.shape[batch_dims:end]
    rows = call.reshape(x, (*x.shape[:batch_dims], math.prod(indexed), *x.shape[end:]))
    if places.is_constant:
        flat = call.b.constant(_flattened(places.array, indexed), DType.INT32)
    else:
        columns = [
            call.cut(places, places.rank - 1, ops.Span(i, i + 1)) for i in range(len(indexed))
        ]
        flat = columns[0]
        for column, length in zip(columns[1:], indexed[1:], strict=True):
            flat = call.emit(ops.Add(), call.emit(ops.Mul(), flat, length), column)
        flat = call.reshape(flat, places.shape[:-1])
    return call.emit(ops.Gather(batch_dims, batch_dims), rows, flat)


def _flattened(places: Array, lengths: Shape) -> Array:
    columns = np.moveaxis(_from_front(places, lengths), -1, 0)
    return np.asarray(np.ravel_multi_index(tuple(columns), lengths))


def _from_front(places: Array, lengths: Shape) -> Array:
    inside = (places >= np.negative(lengths)) & (places < lengths)
    expect(inside.all(), "an index lies outside its input")
    return np.asarray(places % lengths)


def scatter_nd(
    call: Call, x: Value, places: Array, updates: Value, combine: Op | None = None
) -> Value:
    """`x` with `updates` at constant places, either instead of its values or combined with them."""
    expect(places.ndim and 0 < places.shape[-1] <= x.rank, "its indices do not fit its input")
    depth = places.shape[-1]
    indexed, rest = x.shape[:depth], x.shape[depth:]
    expect(updates.shape == (*places.shape[:-1], *rest), "its updates do not fit its indices")
    places = _from_front(places.reshape(-1, depth), indexed)
    rows = call.reshape(updates, (len(places), *rest))
    pending = np.arange(len(places))
    while pending.size:  # A place that is named again is written again, in a later round.
        first = np.sort(np.unique(places[pending], axis=0, return_index=True)[1])
        now, pending = pending[first], np.delete(pending, first)
        new = rows if len(now) == len(places) else call.pick(rows, 0, now)
        if combine:
            new = call.emit(combine, gather_nd(call, x, call.b.constant(places[now])), new)
        x = _overwritten(call, x, places[now], new)
    return x


def _overwritten(call: Call, x: Value, places: Array, rows: Value) -> Value:
    corner, depth = places.min(0), places.shape[1]
    box = tuple((places.max(0) - corner + 1).tolist())
    indexed, rest = x.shape[:depth], x.shape[depth:]
    is_slice = np.array_equal(_flattened(places - corner, box), np.arange(len(places)))
    if is_slice and len(places) == math.prod(box):
        return update_slice(call, x, corner.tolist(), call.reshape(rows, (*box, *rest)))
    count = math.prod(indexed)
    call.b.allot(DType.INT64, (count,))
    sources = np.arange(count)
    sources[_flattened(places, indexed)] = count + np.arange(len(places))
    both = call.emit(ops.Concat(0), call.reshape(x, (count, *rest)), rows)
    return call.reshape(call.pick(both, 0, sources), x.shape)


def update_slice(call: Call, x: Value, corner: list[int], part: Value) -> Value:
    """`x` with `part` laid over it, from `corner` of its leading axes on."""
    frames = []
    for axis, start in enumerate(corner):
        if part.shape[axis] != x.shape[axis]:
            stop = start + part.shape[axis]
            before = [call.cut(x, axis, ops.Span(None, start))] if start else []
            after = [call.cut(x, axis, ops.Span(stop))] if stop < x.shape[axis] else []
            frames.append((axis, before, after))
            x = call.cut(x, axis, ops.Span(start, stop))
    for axis, before, after in reversed(frames):
        part = call.emit(ops.Concat(axis), *before, part, *after)
    return part
