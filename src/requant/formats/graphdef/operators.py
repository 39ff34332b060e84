"""Readers of the operators that make constants, move values, or compute value by value."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from requant import ops
from requant.formats.erf import Erf
from requant.formats.folding import from_front
from requant.formats.graphdef.call import READERS, Call, Reader, reads
from requant.formats.graphdef.parser import DeclinedError
from requant.formats.indexing import Masks, strided_slice
from requant.ir import DType, Op, Value, expect
from requant.numerics.quantization import nudged_grid
from requant.ops.shapes import broadcast
from requant.passes.activations import softplus
from requant.support.limits import MAX_NODES

_INT64 = 9
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

_PLAIN: dict[str, Op] = {
    "Abs": ops.Abs(),
    "Add": ops.Add(),
    "AddV2": ops.Add(),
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


def _plain(op: Op) -> Reader:
    def read(call: Call) -> Value:
        operands = [call[0], call[1]] if isinstance(op, ops.Binary) else [call[0]]
        expect(call[0].dtype is operands[-1].dtype, "the operands' types differ")
        is_curve = isinstance(op, ops.Pointwise | ops.Normalization) and op not in _ON_INTEGERS
        if is_curve and not call[0].dtype.is_float:
            raise DeclinedError(f"it is supported on float, not on {call[0].dtype}")
        return call.add(op, *operands)

    return read


READERS.update({name: _plain(op) for name, op in _PLAIN.items()})


@reads(*_ON_CONSTANTS)
def _on_constants(call: Call) -> Value:
    function = _ON_CONSTANTS[call.node.op]
    operands = [call.constant(index, "operand") for index in range(function.nin)]
    call.b.allot(call[0].dtype, broadcast(*(each.shape for each in operands)))
    return call.b.constant(function(*operands))


@reads("Prod")
def _product(call: Call) -> Value:
    x, axes = call.constant(0, "operand"), call.integers(1, "axes")
    return call.b.constant(x.prod(axes, keepdims=call.node.flag("keep_dims")), call[0].dtype)


@reads(*_REDUCTIONS)
def _reduction(call: Call) -> Value:
    axes = sorted({from_front(axis, call[0].rank) for axis in call.integers(1, "axes")})
    return call.add(_REDUCTIONS[call.node.op](tuple(axes), call.node.flag("keep_dims")), call[0])


@reads("ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> Value:
    op = ops.ArgMax if call.node.op == "ArgMax" else ops.ArgMin
    return call.add(op(call.axis(1, call[0].rank), call.node.dtype("output_type", _INT64)), call[0])


@reads("AddN")
def _add_all(call: Call) -> Value:
    return reduce(lambda a, b: call.add(ops.Add(), a, b), call.operands[1:], call[0])


@reads("LeakyRelu")
def _leaky_relu(call: Call) -> Value:
    return call.add(ops.LeakyRelu(call.node.real("alpha", 0.2)), call[0])


@reads("Erfc")
def _erfc(call: Call) -> Value:
    return call.add(ops.Sub(), call.scalar(1, call[0]), call.add(Erf(), call[0]))


@reads("Selu")
def _selu(call: Call) -> Value:
    bent = call.add(ops.LeakyRelu(_SELU_ALPHA), call.add(ops.Elu(), call[0]))
    return call.add(ops.Mul(), bent, call.scalar(_SELU_SCALE, bent))


@reads("Softplus")
def _softplus(call: Call) -> Value:
    return softplus(call.b, call[0])


@reads("ClipByValue")
def _clip(call: Call) -> Value:
    return call.add(ops.Maximum(), call.add(ops.Minimum(), call[0], call[2]), call[1])


@reads("Reciprocal", "Inv")
def _reciprocal(call: Call) -> Value:
    return call.add(ops.Div(), call.scalar(1, call[0]), call[0])


@reads("Pow")
def _power(call: Call) -> Value:
    x, exponent = call[0], call.constant(1, "exponent")
    if x.is_constant:
        call.b.allot(x.dtype, broadcast(x.shape, exponent.shape))
        return call.b.constant(x.array**exponent, x.dtype)
    if exponent.ndim > x.rank:
        x = call.reshape(x, (*[1] * (exponent.ndim - x.rank), *x.shape))
    match exponent.ravel().tolist():
        case [1]:
            return x
        case [2]:
            return call.add(ops.Square(), x)
        case [3]:
            return call.add(ops.Mul(), call.add(ops.Square(), x), x)
        case [0.5]:
            return call.add(ops.Sqrt(), x)
        case [-0.5]:
            return call.add(ops.Rsqrt(), x)
    raise DeclinedError("only the exponents 1, 2, 3, 0.5 and -0.5 are supported")


@reads("Cast")
def _cast(call: Call) -> Value:
    to = call.node.dtype("DstT")
    return call[0] if to is call[0].dtype else call.add(ops.Cast(to), call[0])


@reads("Select", "SelectV2")
def _select(call: Call) -> Value:
    condition = call[0]
    if call.node.op == "Select" and condition.rank == 1:  # the old form chooses whole rows
        condition = call.reshape(condition, (*condition.shape, *[1] * (call[1].rank - 1)))
    return call.add(ops.Select(), call[1], call[2], condition)


@reads("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _fake_quant(call: Call) -> Value:
    node, x = call.node, call[0]
    if node.op.endswith("Args"):
        low, high = np.array(node.real("min", -6.0)), np.array(node.real("max", 6.0))
    else:
        low, high = call.constant(1, "range"), call.constant(2, "range")
    bits = node.integer("num_bits", 8)
    expect(x.dtype.is_float, "its input must be float")
    expect(2 <= bits <= 16, f"it cannot have {bits} bits")
    expect(np.isfinite(high - low).all() and (low <= high).all(), "its range is impossible")
    axis = from_front(-1, x.rank) if node.op.endswith("PerChannel") else None
    grid = nudged_grid(low, high, bits, node.flag("narrow_range"), axis)
    return call.add(ops.FakeQuant(*grid), x)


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
