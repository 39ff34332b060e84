"""Readers of the operators that make constants or move values."""

import math
from collections.abc import Sequence

import numpy as np

from requant import ops
from requant.formats.folding import from_front
from requant.formats.graphdef.call import Call, reads
from requant.formats.graphdef.nodes import DeclinedError
from requant.formats.strided_slice import Masks, strided_slice
from requant.ir import DType, Value, expect
from requant.support.limits import MAX_NODES

_INT32 = 3
PASSING = (
    "CheckNumerics",
    "EnsureShape",
    "Identity",
    "PlaceholderWithDefault",
    "ReadVariableOp",
    "Snapshot",
    "StopGradient",
)


@reads(*PASSING)
def _passing(call: Call) -> Value:
    return call[0]


@reads("IdentityN")
def _passing_all(call: Call) -> Sequence[Value]:
    return call.operands


@reads("Const")
def _constant(call: Call) -> Value:
    array = call.node.constant()
    call.b.allot(DType.of(array), array.shape)
    return call.b.constant(array)


@reads("Variable", "VariableV2", "VarHandleOp")
def _variable(call: Call) -> Value:
    raise DeclinedError("the graph is not frozen; convert_variables_to_constants freezes it")


@reads("Shape", "Size", "Rank")
def _measure(call: Call) -> Value:
    x = call[0]
    measures = {"Shape": x.shape, "Size": x.type.size, "Rank": x.rank}
    return call.b.constant(np.array(measures[call.node.op]), call.node.dtype("out_type", _INT32))


@reads("Range")
def _range(call: Call) -> Value:
    start, stop, step = (call.constant(index, "range").item() for index in range(3))
    call.b.allot(call[0].dtype, (max(math.ceil((stop - start) / step), 0),))
    return call.b.constant(np.arange(start, stop, step), call[0].dtype)


@reads("Fill")
def _fill(call: Call) -> Value:
    return call.add(ops.Broadcast(call.integers(0, "shape")), call[1])


@reads("ZerosLike", "OnesLike")
def _fill_like(call: Call) -> Value:
    return call.add(ops.Broadcast(call[0].shape), call.scalar(call.node.op == "OnesLike", call[0]))


@reads("BroadcastTo")
def _broadcast(call: Call) -> Value:
    return call.add(ops.Broadcast(call.integers(1, "shape")), call[0])


@reads("Reshape")
def _reshape(call: Call) -> Value:
    return call.reshape(call[0], call.integers(1, "shape"))


@reads("Squeeze")
def _squeeze(call: Call) -> Value:
    x = call[0]
    named = {from_front(axis, x.rank) for axis in call.node.integers("squeeze_dims")}
    gone = named or {axis for axis, length in enumerate(x.shape) if length == 1}
    return call.reshape(x, [length for axis, length in enumerate(x.shape) if axis not in gone])


@reads("ExpandDims")
def _expand_dims(call: Call) -> Value:
    return _with_new_axis(call, call[0], call.axis(1, call[0].rank + 1))


def _with_new_axis(call: Call, x: Value, axis: int) -> Value:
    return call.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@reads("Transpose")
def _transpose(call: Call) -> Value:
    order = (from_front(axis, call[0].rank) for axis in call.integers(1, "order"))
    return call.add(ops.Transpose(tuple(order)), call[0])


@reads("ConcatV2")
def _concat(call: Call) -> Value:
    return call.add(ops.Concat(call.axis(-1, call[0].rank)), *call.operands[:-1])


@reads("Pack")
def _pack(call: Call) -> Value:
    axis = from_front(call.node.integer("axis"), call[0].rank + 1)
    return call.add(ops.Concat(axis), *(_with_new_axis(call, x, axis) for x in call.operands))


@reads("Unpack")
def _unpack(call: Call) -> Sequence[Value]:
    x = call[0]
    axis = from_front(call.node.integer("axis"), x.rank)
    parts = _even_split(call, x, axis, x.shape[axis])
    return [call.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]


@reads("Split")
def _split(call: Call) -> Sequence[Value]:
    return _even_split(call, call[1], call.axis(0, call[1].rank), call.node.integer("num_split"))


def _even_split(call: Call, x: Value, axis: int, count: int) -> Sequence[Value]:
    expect(0 < count <= min(x.shape[axis], MAX_NODES), f"it cannot make {count} parts")
    return call.b.fold(ops.Split(axis, (x.shape[axis] // count,) * count), x)


@reads("SplitV")
def _uneven_split(call: Call) -> Sequence[Value]:
    x, lengths, axis = call[0], call.integers(1, "lengths"), call.axis(2, call[0].rank)
    rest = x.shape[axis] - sum(length for length in lengths if length != -1)
    return call.b.fold(ops.Split(axis, tuple(rest if n == -1 else n for n in lengths)), x)


@reads("Slice")
def _slice(call: Call) -> Value:
    bounds = zip(call.integers(1, "start"), call.integers(2, "size"), strict=True)
    spans = (ops.Span(start, None if size == -1 else start + size) for start, size in bounds)
    return call.add(ops.Slice(tuple(spans)), call[0])


@reads("StridedSlice")
def _strided_slice(call: Call) -> Value:
    masks = Masks(*(call.node.integer(f"{field}_mask") for field in Masks._fields))
    starts, stops, steps = (call.integers(index, "bound") for index in (1, 2, 3))
    op, shape = strided_slice(call[0].shape, starts, stops, steps, masks)
    sliced = call.add(op, call[0])
    return sliced if sliced.shape == shape else call.reshape(sliced, shape)


@reads("ReverseV2")
def _reverse(call: Call) -> Value:
    x = call[0]
    axes = {from_front(axis, x.rank) for axis in call.integers(1, "axes")}
    spans = (ops.Span(step=-1 if axis in axes else 1) for axis in range(x.rank))
    return call.add(ops.Slice(tuple(spans)), x)


@reads("Pad", "PadV2")
def _pad(call: Call) -> Value:
    return call.add(ops.Pad(call.pairs(1, "padding")), call[0], *call.operands[2:3])


@reads("MirrorPad")
def _mirror_pad(call: Call) -> Value:
    repeats_edge = call.node.text("mode") == "SYMMETRIC"
    return call.add(ops.MirrorPad(call.pairs(1, "padding"), repeats_edge), call[0])


@reads("Gather", "GatherV2")
def _gather(call: Call) -> Value:
    axis = call.axis(2, call[0].rank) if call.node.op == "GatherV2" else 0
    shared = call.node.integer("batch_dims")
    return call.add(ops.Gather(axis, shared + call[1].rank * (shared < 0)), call[0], call[1])


@reads("Tile")
def _tile(call: Call) -> Value:
    return call.add(ops.Tile(call.integers(1, "repeats")), call[0])


@reads("SpaceToBatchND", "BatchToSpaceND")
def _batch_shuffle(call: Call) -> Value:
    op = ops.SpaceToBatch if call.node.op == "SpaceToBatchND" else ops.BatchToSpace
    return call.add(op(call.integers(1, "block"), call.pairs(2, "margin")), call[0])
