"""The many ways in which TFLite moves values."""

import math
from functools import partial

import numpy as np

from requant import ops
from requant.formats.folding import from_front
from requant.formats.strided_slice import Masks, strided_slice
from requant.formats.tflite.readers.layer import READERS, Layer, Results, reads
from requant.formats.tflite.schema import listed, only_if, require
from requant.ir import DType, Shape, Value
from requant.ops import Span


@reads("RESHAPE")
def _reshape(layer: Layer) -> Results:
    if any(shape.rank == 1 and shape.dtype is DType.INT32 for shape in layer.operands_from(1)):
        to = layer.integers(1)
    else:
        to = tuple(listed(layer.options("Reshape").newShape))
        to = () if to == (0,) else to  # how the oldest files spell a scalar
    return layer.finish(ops.Reshape(to), layer.operand(0))


@reads("SQUEEZE")
def _squeeze(layer: Layer) -> Results:
    x = layer.operand(0)
    axes = {from_front(axis, x.rank) for axis in listed(layer.options("Squeeze").squeezeDims)}
    axes = axes or {axis for axis, length in enumerate(x.shape) if length == 1}
    return layer.finish(ops.Reshape(_without(x.shape, *axes)), x)


@reads("EXPAND_DIMS")
def _expand_dims(layer: Layer) -> Results:
    x = layer.operand(0)
    return layer.finish(_expanding(x, from_front(layer.integer(1), x.rank + 1)), x)


def _expanding(x: Value, axis: int) -> ops.Reshape:
    return ops.Reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def _without(shape: Shape, *axes: int) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


@reads("PACK")
def _pack(layer: Layer) -> Results:
    axis = from_front(layer.options("Pack").axis, layer.operand(0).rank + 1)
    parts = [layer.b.add(_expanding(part, axis), part) for part in layer.operands_from(0)]
    return layer.finish(ops.Concat(axis), *parts)


@reads("UNPACK")
def _unpack(layer: Layer) -> Results:
    x = layer.operand(0)
    axis = from_front(layer.options("Unpack").axis, x.rank)
    parts = layer.b.add_many(ops.Split(axis, (1,) * len(layer.types)), x, like=layer.types)
    squeeze = ops.Reshape(_without(x.shape, axis))
    return [layer.b.add(squeeze, p, name=name) for p, name in zip(parts, layer.names, strict=True)]


@reads("SPLIT")
def _split(layer: Layer) -> Results:
    x, count = layer.operand(1), len(layer.types)
    axis = from_front(layer.integer(0), x.rank)
    return layer.finish(ops.Split(axis, (x.shape[axis] // count,) * count), x)


@reads("SPLIT_V")
def _split_unevenly(layer: Layer) -> Results:
    x, lengths = layer.operand(0), layer.integers(1)
    require(len(lengths) == len(layer.types), "it needs a length for each result")
    axis = from_front(layer.integer(2), x.rank)
    rest = x.shape[axis] - sum(length for length in lengths if length != -1)
    return layer.finish(ops.Split(axis, tuple(rest if n == -1 else n for n in lengths)), x)


@reads("SLICE")
def _slice(layer: Layer) -> Results:
    starts, sizes = layer.integers(1), layer.integers(2)
    require(len(starts) == len(sizes), "it needs a size for each start")
    bounds = zip(starts, sizes, strict=True)
    spans = tuple(Span(start or None, None if n == -1 else start + n) for start, n in bounds)
    return layer.finish(ops.Slice(spans), layer.operand(0))


@reads("STRIDED_SLICE")
def _strided_slice(layer: Layer) -> Results:
    options, x = layer.options("StridedSlice"), layer.operand(0)
    only_if(not options.offset)
    masks = Masks(
        options.beginMask,
        options.endMask,
        options.ellipsisMask,
        options.newAxisMask,
        options.shrinkAxisMask,
    )
    starts, stops, steps = map(layer.integers, (1, 2, 3))
    op, shape = strided_slice(x.shape, starts, stops, steps, masks)
    if not masks.new_axis and not masks.shrink_axis:
        return layer.finish(op, x)
    return layer.finish(ops.Reshape(shape), layer.b.add(op, x))


@reads("REVERSE_V2")
def _reverse(layer: Layer) -> Results:
    x = layer.operand(0)
    axes = {from_front(axis, x.rank) for axis in layer.integers(1)}
    spans = tuple(Span(step=-1 if axis in axes else 1) for axis in range(x.rank))
    return layer.finish(ops.Slice(spans), x)


@reads("BROADCAST_TO")
def _broadcast(layer: Layer) -> Results:
    return layer.finish(ops.Broadcast(layer.integers(1)), layer.operand(0))


@reads("FILL")
def _fill(layer: Layer) -> Results:
    return layer.finish(ops.Broadcast(layer.integers(0)), layer.operand(1))


@reads("EMBEDDING_LOOKUP")
def _embedding_lookup(layer: Layer) -> Results:
    table = layer.operand(1)
    only_if(table.dtype is layer.types[0].dtype)
    return layer.finish(ops.Gather(0), table, layer.operand(0))


@reads("GATHER_ND")
def _gather_at_fixed_places(layer: Layer) -> Results:
    """PyTorch's converter spells resizing and padding so. The indexed axes are taken as one."""
    x, places = layer.operand(0), layer.constant(1)
    require(
        places.dtype.kind == "i" and places.ndim and 0 < places.shape[-1] <= x.rank,
        "its indices do not fit its input",
    )
    indexed, rest = x.shape[: places.shape[-1]], x.shape[places.shape[-1] :]
    require(np.all((places >= 0) & (places < indexed)), "an index lies outside its input")
    rows = layer.b.add(ops.Reshape((math.prod(indexed), *rest)), x)
    flat = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), indexed)
    return layer.finish(ops.Gather(0), rows, layer.b.constant(flat, DType.INT32))


def _batch_shuffle(op: type[ops.BatchShuffle], layer: Layer) -> Results:
    return layer.finish(op(layer.integers(1), layer.pairs(2)), layer.operand(0))


READERS["SPACE_TO_BATCH_ND"] = partial(_batch_shuffle, ops.SpaceToBatch)
READERS["BATCH_TO_SPACE_ND"] = partial(_batch_shuffle, ops.BatchToSpace)
