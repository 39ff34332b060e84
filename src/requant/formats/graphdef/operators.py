"""Readers of the operators that make constants, move values, or compute value by value."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from requant import ops
from requant.formats import indexing
from requant.formats.erf import Erf
from requant.formats.graphdef.parser import Attributes
from requant.formats.importer import Call, DeclinedError, OperatorTable, Results, from_front
from requant.ir import DType, Op, Value, expect
from requant.numerics.quantization import nudged_grid
from requant.ops.shapes import broadcast
from requant.passes.patterns import softplus
from requant.support.limits import MAX_NODES


@dataclass(frozen=True)
class GraphDefCall(Call):
    attributes: Attributes


READERS = OperatorTable[Callable[[GraphDefCall], Results]]()
reads = READERS.reads

_INT32, _INT64 = 3, 9
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

_PLAIN: dict[str, Op] = {
    "Abs": ops.Abs(),
    "Add": ops.Add(),
    "AddV2": ops.Add(),
    "Cos": ops.Cos(),
    "Div": ops.Div(),
    "Elu": ops.Elu(),
    "Equal": ops.Compare(ops.Relation.EQUAL),
    "Erf": Erf(),
    "Exp": ops.Exp(),
    "Greater": ops.Compare(ops.Relation.GREATER),
    "GreaterEqual": ops.Compare(ops.Relation.GREATER_EQUAL),
    "Less": ops.Compare(ops.Relation.LESS),
    "LessEqual": ops.Compare(ops.Relation.LESS_EQUAL),
    "Log": ops.Log(),
    "LogSoftmax": ops.LogSoftmax(),
    "Maximum": ops.Maximum(),
    "Minimum": ops.Minimum(),
    "Mul": ops.Mul(),
    "Neg": ops.Neg(),
    "NotEqual": ops.Compare(ops.Relation.NOT_EQUAL),
    "RealDiv": ops.Div(),
    "Relu": ops.RELU,
    "Relu6": ops.RELU6,
    "Rsqrt": ops.Rsqrt(),
    "Sigmoid": ops.Logistic(),
    "Sin": ops.Sin(),
    "Softmax": ops.Softmax(),
    "Sqrt": ops.Sqrt(),
    "Square": ops.Square(),
    "SquaredDifference": ops.SquaredDifference(),
    "Sub": ops.Sub(),
    "Tanh": ops.Tanh(),
}
_ON_INTEGERS = (ops.Abs(), ops.Neg(), ops.Square())
_REDUCTIONS = {"Max": ops.ReduceMax, "Mean": ops.Mean, "Min": ops.ReduceMin, "Sum": ops.Sum}
_ON_CONSTANTS = {
    "Ceil": np.ceil,
    "Floor": np.floor,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "Round": np.rint,
}
"""What only the arithmetic on shapes needs."""


@reads(*_PLAIN)
def _plain(call: GraphDefCall) -> Value:
    op, x = _PLAIN[call.kind], call.x
    operands = [x, call.operand(1)] if isinstance(op, ops.Binary) else [x]
    expect(x.dtype is operands[-1].dtype, "the operands' types differ")
    is_curve = isinstance(op, ops.Pointwise | ops.Normalization) and op not in _ON_INTEGERS
    if is_curve and not x.dtype.is_float:
        raise DeclinedError(f"it is supported on float, not on {x.dtype}")
    return call.emit(op, *operands)


@reads(*_ON_CONSTANTS)
def _on_constants(call: GraphDefCall) -> Value:
    function = _ON_CONSTANTS[call.kind]
    operands = [call.constant(index) for index in range(function.nin)]
    call.b.allot(call.x.dtype, broadcast(*(each.shape for each in operands)))
    return call.b.constant(function(*operands))


@reads("Prod")
def _product(call: GraphDefCall) -> Value:
    x, axes = call.constant(0), call.integers(1, "axes")
    return call.b.constant(x.prod(axes, keepdims=call.attributes.flag("keep_dims")), call.x.dtype)


@reads(*_REDUCTIONS)
def _reduction(call: GraphDefCall) -> Value:
    axes = sorted({from_front(axis, call.x.rank) for axis in call.integers(1, "axes")})
    return call.emit(_REDUCTIONS[call.kind](tuple(axes), call.attributes.flag("keep_dims")), call.x)


@reads("ArgMax", "ArgMin")
def _arg_extreme(call: GraphDefCall) -> Value:
    op = ops.ArgMax if call.kind == "ArgMax" else ops.ArgMin
    return call.emit(
        op(call.axis_at(1, call.x.rank), call.attributes.dtype("output_type", _INT64)), call.x
    )


@reads("AddN")
def _add_all(call: GraphDefCall) -> Value:
    return reduce(lambda a, b: call.emit(ops.Add(), a, b), call.operands_from(1), call.x)


@reads("LeakyRelu")
def _leaky_relu(call: GraphDefCall) -> Value:
    return call.emit(ops.LeakyRelu(call.attributes.real("alpha", 0.2)), call.x)


@reads("Erfc")
def _erfc(call: GraphDefCall) -> Value:
    return call.emit(ops.Sub(), 1, call.emit(Erf(), call.x))


@reads("Selu")
def _selu(call: GraphDefCall) -> Value:
    bent = call.emit(ops.LeakyRelu(_SELU_ALPHA), call.emit(ops.Elu(), call.x))
    return call.emit(ops.Mul(), bent, _SELU_SCALE)


@reads("Softplus")
def _softplus(call: GraphDefCall) -> Value:
    return softplus(call.b, call.x)


@reads("ClipByValue")
def _clip(call: GraphDefCall) -> Value:
    return call.emit(
        ops.Maximum(), call.emit(ops.Minimum(), call.x, call.operand(2)), call.operand(1)
    )


@reads("Reciprocal", "Inv")
def _reciprocal(call: GraphDefCall) -> Value:
    return call.emit(ops.Div(), 1, call.x)


@reads("Pow")
def _power(call: GraphDefCall) -> Value:
    x, exponent = call.x, call.constant(1, "exponent")
    if x.is_constant:
        call.b.allot(x.dtype, broadcast(x.shape, exponent.shape))
        return call.b.constant(x.array**exponent, x.dtype)
    if exponent.ndim > x.rank:
        x = call.reshape(x, (*[1] * (exponent.ndim - x.rank), *x.shape))
    match exponent.ravel().tolist():
        case [1]:
            return x
        case [2]:
            return call.emit(ops.Square(), x)
        case [3]:
            return call.emit(ops.Mul(), call.emit(ops.Square(), x), x)
        case [0.5]:
            return call.emit(ops.Sqrt(), x)
        case [-0.5]:
            return call.emit(ops.Rsqrt(), x)
    raise DeclinedError("only the exponents 1, 2, 3, 0.5 and -0.5 are supported")


@reads("Cast")
def _cast(call: GraphDefCall) -> Value:
    to = call.attributes.dtype("DstT")
    return call.x if to is call.x.dtype else call.emit(ops.Cast(to), call.x)


@reads("Select", "SelectV2")
def _select(call: GraphDefCall) -> Value:
    condition = call.x
    if call.kind == "Select" and condition.rank == 1:  # the old form chooses whole rows
        condition = call.reshape(condition, (*condition.shape, *[1] * (call.operand(1).rank - 1)))
    return call.emit(ops.Select(), call.operand(1), call.operand(2), condition)


@reads("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _fake_quant(call: GraphDefCall) -> Value:
    attributes, x = call.attributes, call.x
    if call.kind.endswith("Args"):
        low, high = np.array(attributes.real("min", -6.0)), np.array(attributes.real("max", 6.0))
    else:
        low, high = call.constant(1, "range"), call.constant(2, "range")
    bits = attributes.integer("num_bits", 8)
    expect(x.dtype.is_float, "its input must be float")
    expect(2 <= bits <= 16, f"it cannot have {bits} bits")
    expect(np.isfinite(high - low).all() and (low <= high).all(), "its range is impossible")
    axis = from_front(-1, x.rank) if call.kind.endswith("PerChannel") else None
    grid = nudged_grid(low, high, bits, attributes.flag("narrow_range"), axis)
    return call.emit(ops.FakeQuant(*grid), x)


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
def _passing(call: GraphDefCall) -> Value:
    return call.x


@reads("IdentityN")
def _passing_all(call: GraphDefCall) -> Sequence[Value]:
    return call.all_operands


@reads("Const")
def _constant(call: GraphDefCall) -> Value:
    array = call.attributes.constant()
    call.b.allot(DType.of(array), array.shape)
    return call.b.constant(array)


@reads("Variable", "VariableV2", "VarHandleOp")
def _variable(call: GraphDefCall) -> Value:
    raise DeclinedError("the graph is not frozen; convert_variables_to_constants freezes it")


@reads("Shape", "Size", "Rank")
def _measure(call: GraphDefCall) -> Value:
    x = call.x
    measures = {"Shape": x.shape, "Size": x.type.size, "Rank": x.rank}
    return call.b.constant(np.array(measures[call.kind]), call.attributes.dtype("out_type", _INT32))


@reads("Range")
def _range(call: GraphDefCall) -> Value:
    start, stop, step = (call.constant(index, "range").item() for index in range(3))
    call.b.allot(call.x.dtype, (max(math.ceil((stop - start) / step), 0),))
    return call.b.constant(np.arange(start, stop, step), call.x.dtype)


@reads("Fill")
def _fill(call: GraphDefCall) -> Value:
    return call.emit(ops.Broadcast(call.integers(0, "shape")), call.operand(1))


@reads("ZerosLike", "OnesLike")
def _fill_like(call: GraphDefCall) -> Value:
    fill = call.b.constant(call.kind == "OnesLike", call.x.dtype)
    return call.emit(ops.Broadcast(call.x.shape), fill)


@reads("BroadcastTo")
def _broadcast(call: GraphDefCall) -> Value:
    return call.emit(ops.Broadcast(call.integers(1, "shape")), call.x)


@reads("Reshape")
def _reshape(call: GraphDefCall) -> Value:
    return call.reshape(call.x, call.integers(1, "shape"))


@reads("Squeeze")
def _squeeze(call: GraphDefCall) -> Value:
    return call.emit(
        indexing.squeeze(call.x.shape, call.attributes.integers("squeeze_dims")), call.x
    )


@reads("ExpandDims")
def _expand_dims(call: GraphDefCall) -> Value:
    return _with_new_axis(call, call.x, call.axis_at(1, call.x.rank + 1))


def _with_new_axis(call: GraphDefCall, x: Value, axis: int) -> Value:
    return call.emit(indexing.expand_dims(x.shape, axis), x)


@reads("Transpose")
def _transpose(call: GraphDefCall) -> Value:
    order = (from_front(axis, call.x.rank) for axis in call.integers(1, "order"))
    return call.emit(ops.Transpose(tuple(order)), call.x)


@reads("ConcatV2")
def _concat(call: GraphDefCall) -> Value:
    *parts, _ = call.all_operands
    return call.emit(ops.Concat(call.axis_at(len(parts), call.x.rank)), *parts)


@reads("Pack")
def _pack(call: GraphDefCall) -> Value:
    axis = from_front(call.attributes.integer("axis"), call.x.rank + 1)
    return call.emit(ops.Concat(axis), *(_with_new_axis(call, x, axis) for x in call.all_operands))


@reads("Unpack")
def _unpack(call: GraphDefCall) -> Sequence[Value]:
    x = call.x
    axis = from_front(call.attributes.integer("axis"), x.rank)
    parts = _even_split(call, x, axis, x.shape[axis])
    return [call.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]


@reads("Split")
def _split(call: GraphDefCall) -> Sequence[Value]:
    return _even_split(
        call,
        call.operand(1),
        call.axis_at(0, call.operand(1).rank),
        call.attributes.integer("num_split"),
    )


def _even_split(call: GraphDefCall, x: Value, axis: int, count: int) -> Sequence[Value]:
    expect(0 < count <= min(x.shape[axis], MAX_NODES), f"it cannot make {count} parts")
    return call.b.fold(ops.Split(axis, (x.shape[axis] // count,) * count), x)


@reads("SplitV")
def _uneven_split(call: GraphDefCall) -> Sequence[Value]:
    x, lengths, axis = call.x, call.integers(1, "lengths"), call.axis_at(2, call.x.rank)
    return call.b.fold(indexing.split(x.shape, axis, lengths), x)


@reads("Slice")
def _slice(call: GraphDefCall) -> Value:
    op = indexing.sized_slice(call.integers(1, "start"), call.integers(2, "size"))
    return call.emit(op, call.x)


@reads("StridedSlice")
def _strided_slice(call: GraphDefCall) -> Value:
    masks = indexing.Masks(
        *(call.attributes.integer(f"{field}_mask") for field in indexing.Masks._fields)
    )
    starts, stops, steps = (call.integers(index, "bound") for index in (1, 2, 3))
    op, shape = indexing.strided_slice(call.x.shape, starts, stops, steps, masks)
    sliced = call.emit(op, call.x)
    return sliced if sliced.shape == shape else call.reshape(sliced, shape)


@reads("ReverseV2")
def _reverse(call: GraphDefCall) -> Value:
    return call.emit(indexing.reverse(call.x.shape, call.integers(1, "axes")), call.x)


@reads("Pad", "PadV2")
def _pad(call: GraphDefCall) -> Value:
    return call.emit(ops.Pad(call.pairs(1, "padding")), call.x, *call.all_operands[2:3])


@reads("MirrorPad")
def _mirror_pad(call: GraphDefCall) -> Value:
    repeats_edge = call.attributes.text("mode") == "SYMMETRIC"
    return call.emit(ops.MirrorPad(call.pairs(1, "padding"), repeats_edge), call.x)


@reads("Gather", "GatherV2")
def _gather(call: GraphDefCall) -> Value:
    axis = call.axis_at(2, call.x.rank) if call.kind == "GatherV2" else 0
    shared = call.attributes.integer("batch_dims")
    return call.emit(
        ops.Gather(axis, shared + call.operand(1).rank * (shared < 0)), call.x, call.operand(1)
    )


@reads("Tile")
def _tile(call: GraphDefCall) -> Value:
    return call.emit(ops.Tile(call.integers(1, "repeats")), call.x)


@reads("SpaceToBatchND", "BatchToSpaceND")
def _batch_shuffle(call: GraphDefCall) -> Value:
    op = ops.SpaceToBatch if call.kind == "SpaceToBatchND" else ops.BatchToSpace
    return call.emit(op(call.integers(1, "block"), call.pairs(2, "margin")), call.x)
