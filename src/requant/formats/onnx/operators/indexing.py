"""Operators that read or write at indices, and those that rank values or sample between them."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.formats.gathers import gather_nd, scatter_nd
from requant.formats.onnx.call import ANY_TYPE, NUMBERS, OnnxCall, reads
from requant.formats.onnx.operators.resize import cubic
from requant.ir import Array, DType, Shape, Value, expect, is_a
from requant.passes.layout import stored_weights
from requant.passes.layout.permutations import inverse, moved

_REDUCTIONS = {
    "none": None,
    "add": ops.Add(),
    "mul": ops.Mul(),
    "max": ops.Maximum(),
    "min": ops.Minimum(),
}


@reads("Gather", types=ANY_TYPE)
def gather(n: OnnxCall) -> Value:
    x, indices, axis = n.x, _indices(n), n.axis(0)
    length = x.shape[axis]
    if not indices.is_constant:
        return n.emit(ops.Gather(axis), x, _wrapped(n, indices, length))
    stated = indices.array
    expect(np.all((-length <= stated) & (stated < length)), "an index lies outside its input")
    if stated.size != 1:
        return n.pick(x, axis, stated % max(length, 1))
    index = stated.item() % length
    shape = ops.Gather(axis).shape(x.shape, stated.shape)
    return n.reshape(n.cut(x, axis, ops.Span(index, index + 1)), shape)


def _indices(n: OnnxCall) -> Value:
    expect(n.operand(1).dtype.is_integer, "its indices must be integers")
    return n.operand(1)


def _wrapped(n: OnnxCall, indices: Value, lengths: int | Shape) -> Value:
    """Computed indices, counted from the front. Those into a table are spared that work."""
    if indices.is_constant or stored_weights(n.x) or _are_ranks(indices):
        return indices
    is_negative = n.emit(ops.Compare(ops.Relation.LESS), indices, 0)
    return n.emit(ops.Select(), n.emit(ops.Add(), indices, lengths), indices, is_negative)


def _are_ranks(indices: Value) -> bool:
    while is_a(node := indices.producer, ops.Movement, ops.Cast) and len(node.inputs) == 1:
        indices = node.input
    return is_a(indices.producer, ops.ArgExtreme, ops.TopK)


@reads("GatherND", types=ANY_TYPE)
def gather_at_places(n: OnnxCall) -> Value:
    places, shared = _indices(n), n.attribute("batch_dims", 0)
    lengths = n.x.shape[shared : shared + places.shape[-1]]
    return gather_nd(n, n.x, _wrapped(n, places, lengths), shared)


@reads("GatherElements", types=ANY_TYPE)
def gather_elements(n: OnnxCall) -> Value:
    x, indices, axis = n.x, _indices(n), n.axis(0)
    if indices.is_constant:
        return gather_nd(n, x, n.b.constant(_places_of_elements(n, axis)))
    expect(indices.rank == x.rank, "its indices and its input differ in rank")
    for other, (length, used) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != axis and used < length:
            x = n.cut(x, other, ops.Span(None, used))
    order, last = moved(x.rank, axis, x.rank - 1), x.rank - 1
    picks = n.transpose(_wrapped(n, indices, x.shape[axis]), order)
    return n.transpose(n.emit(ops.Gather(last, last), n.transpose(x, order), picks), inverse(order))


def _places_of_elements(n: OnnxCall, axis: int) -> Array:
    """Each index stands for its own place, with one coordinate replaced."""
    indices = n.constant(1)
    expect(indices.ndim == n.x.rank, "its indices and its input differ in rank")
    n.b.allot(DType.INT64, (indices.size, indices.ndim))
    places = np.indices(indices.shape)
    places[axis] = indices
    return np.moveaxis(places, 0, -1)


@reads("ScatterND", "ScatterElements", "Scatter", types=ANY_TYPE)
def scatter(n: OnnxCall) -> Value:
    _indices(n)
    places = n.constant(1) if n.kind == "ScatterND" else _places_of_elements(n, n.axis(0))
    combine = _REDUCTIONS[n.choice("reduction", "none", _REDUCTIONS)]
    return scatter_nd(n, n.x, places, n.operand(2), combine)


@reads("TopK", types=NUMBERS)
def top_k(n: OnnxCall) -> list[Value]:
    (count,) = n.integer_setting("k", 1) or []
    last = n.x.rank - 1
    order = moved(n.x.rank, n.axis(-1), last)
    x = n.transpose(n.x, order)
    ranks = n.emit(ops.TopK(count), x if n.attribute("largest", 1) else n.emit(ops.Neg(), x))
    results = n.emit(ops.Gather(last, last), x, ranks), n.emit(ops.Cast(DType.INT64), ranks)
    return [n.transpose(each, inverse(order)) for each in results]


class _Interpolation(NamedTuple):
    """The pixels that count, from the one that a position rounds to, and a share by distance."""

    rounding: Callable[[Array], Array]
    offsets: range
    share: Callable[[Array], Array]


_LINEAR = _Interpolation(np.floor, range(2), lambda distance: 1 - distance)
_CUBIC = _Interpolation(np.floor, range(-1, 3), partial(cubic, a=-0.75))
_INTERPOLATIONS = {
    "nearest": _Interpolation(np.rint, range(1), np.ones_like),
    "linear": _LINEAR,
    "bilinear": _LINEAR,
    "cubic": _CUBIC,
    "bicubic": _CUBIC,
}


@reads("GridSample")
def grid_sample(n: OnnxCall) -> Value:
    """On a constant grid, each result is a weighted sum of pixels that are known in advance."""
    grid, (batch, channels, *space) = n.constant(1), n.x.shape
    fits = grid.ndim == n.x.rank and (grid.shape[0], grid.shape[-1]) == (batch, len(space))
    expect(fits, "its grid does not fit its input")
    coordinates = np.moveaxis(grid.reshape(batch, -1, len(space)), -1, 0)[::-1]  # x comes first
    axes = [_taps(n, along, length) for along, length in zip(coordinates, space, strict=True)]
    n.b.allot(DType.INT64, (math.prod(map(len, axes)), grid.size))
    pixels, weights = [], []
    for corner in product(*axes):
        indices, shares = zip(*corner, strict=True)
        pixels.append(np.ravel_multi_index((np.arange(batch)[:, None], *indices), (batch, *space)))
        weights.append(reduce(np.multiply, shares))
    order = moved(n.x.rank, 1, n.x.rank - 1)
    rows = n.reshape(n.transpose(n.x, order), (-1, channels))
    terms = n.scaled(n.pick(rows, 0, np.stack(pixels, 1)), np.stack(weights, 1)[..., None])
    total = n.emit(ops.Sum((1,)), terms) if len(pixels) > 1 else terms
    return n.transpose(n.reshape(total, (*grid.shape[:-1], channels)), inverse(order))


def _taps(n: OnnxCall, coordinates: Array, length: int) -> list[tuple[Array, Array]]:
    """Along one axis: the index of each neighbour, with its share."""
    mode = _INTERPOLATIONS[n.choice("mode", "linear", _INTERPOLATIONS)]
    padding = n.choice("padding_mode", "zeros", ("zeros", "border", "reflection"))
    margin = 0.0 if n.attribute("align_corners") else 0.5
    extent = length - 1 + 2 * margin
    positions = (coordinates + 1) / 2 * extent - margin
    taps = []
    for offset in mode.offsets:
        tap = mode.rounding(positions) + offset
        share = mode.share(np.abs(tap - positions))
        if padding == "reflection" and extent:
            tap = extent - np.abs((tap + margin) % (2 * extent) - extent) - margin
        inside = np.nan_to_num(tap).clip(0, length - 1).astype(np.int64)
        taps.append((inside, share * (inside == tap) if padding == "zeros" else share))
    return taps
