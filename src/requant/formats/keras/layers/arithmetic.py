"""Merges, and the functions that compute value by value or reduce."""

from collections.abc import Sequence
from functools import partial, reduce

from requant import ops
from requant.formats.erf import Erf
from requant.formats.importer import DeclinedError, from_front, require
from requant.formats.keras.call import DTYPES, KerasCall, reads
from requant.ir import DType, Op, Value


def _named(*rows: tuple[Op, str]) -> dict[str, Op]:
    return {kind: op for op, kinds in rows for kind in kinds.split()}


_UNARY = _named(
    (ops.Abs(), "tf.abs ops.Abs ops.Absolute"),
    (ops.Cos(), "tf.cos ops.Cos"),
    (Erf(), "tf.erf ops.Erf"),
    (ops.Exp(), "tf.exp ops.Exp"),
    (ops.Log(), "tf.log ops.Log"),
    (ops.Neg(), "tf.negative ops.Negative"),
    (ops.Rsqrt(), "tf.rsqrt ops.Rsqrt"),
    (ops.Sin(), "tf.sin ops.Sin"),
    (ops.Sqrt(), "tf.sqrt ops.Sqrt"),
    (ops.Square(), "tf.square ops.Square"),
)
_BINARY = _named(
    (ops.Add(), "tf.add tf.bias_add ops.Add"),
    (ops.Sub(), "tf.subtract ops.Subtract"),
    (ops.Mul(), "tf.multiply ops.Multiply"),
    (ops.Div(), "tf.divide tf.truediv tf.realdiv ops.Divide ops.TrueDivide"),
    (ops.Maximum(), "tf.maximum ops.Maximum"),
    (ops.Minimum(), "tf.minimum ops.Minimum"),
    (ops.SquaredDifference(), "tf.squared_difference"),
    (ops.Compare(ops.Relation.EQUAL), "tf.eq tf.equal ops.Equal"),
    (ops.Compare(ops.Relation.NOT_EQUAL), "tf.ne tf.not_equal ops.NotEqual"),
    (ops.Compare(ops.Relation.LESS), "tf.less ops.Less"),
    (ops.Compare(ops.Relation.LESS_EQUAL), "tf.less_equal ops.LessEqual"),
    (ops.Compare(ops.Relation.GREATER), "tf.greater ops.Greater"),
    (ops.Compare(ops.Relation.GREATER_EQUAL), "tf.greater_equal ops.GreaterEqual"),
)
_MERGES = _named(
    (ops.Add(), "Add Average"),
    (ops.Sub(), "Subtract"),
    (ops.Mul(), "Multiply"),
    (ops.Maximum(), "Maximum"),
    (ops.Minimum(), "Minimum"),
)
_REDUCTIONS = {
    **dict.fromkeys(("tf.reduce_mean", "ops.Mean"), ops.Mean),
    **dict.fromkeys(("tf.reduce_sum", "ops.Sum"), ops.Sum),
    **dict.fromkeys(("tf.reduce_max", "ops.Max", "ops.Amax"), ops.ReduceMax),
    **dict.fromkeys(("tf.reduce_min", "ops.Min", "ops.Amin"), ops.ReduceMin),
}
_POWERS = {2: ops.Square(), 0.5: ops.Sqrt(), -0.5: ops.Rsqrt()}


def promoted(call: KerasCall, values: Sequence[Value]) -> list[Value]:
    """In the type that holds them all."""
    dtype = max((x.dtype for x in values), key=lambda dtype: (dtype.is_float, dtype.bits))
    return [call.cast(x, dtype) for x in values]


@reads(*_UNARY)
def _unary(call: KerasCall) -> Value:
    return call.emit(_UNARY[call.kind], call.real_x)


@reads(*_BINARY)
def _binary(call: KerasCall) -> Value:
    op = _BINARY[call.kind]
    x = call.real_x if isinstance(op, ops.Div) else call.x
    return call.emit(op, *promoted(call, [x, call.tensor(1, "y", "bias")]))


@reads(*_MERGES)
def _merge(call: KerasCall) -> Value:
    """Unlike NumPy, a merge gives a tensor of lower rank its new axes just after the batch."""
    parts = promoted(call, call.tensors(0))
    rank = max(x.rank for x in parts)
    parts = [call.reshape(x, (*x.shape[:1], *[1] * (rank - x.rank), *x.shape[1:])) for x in parts]
    y = reduce(partial(call.emit, _MERGES[call.kind]), parts)
    return call.affine(call.cast(y, DType.FLOAT32), 1 / len(parts)) if call.kind == "Average" else y


@reads("Dot")
def _dot(call: KerasCall) -> Value:
    def rows(x: Value, axis: int) -> Value:
        """As [batch, rows, the axis that is summed]."""
        axis = from_front(axis, x.rank)
        x = call.transpose(x, (*(each for each in range(x.rank) if each != axis), axis))
        return call.emit(ops.L2Normalize(), x) if call.settings.flag("normalize") else x

    a, b = map(rows, call.tensors(0), call.settings.integers("axes", count=2))
    matrices = (call.reshape(x, (x.shape[0], -1, x.shape[-1])) for x in (a, b))
    y = call.emit(ops.BatchMatMul(transpose_b=True), *matrices)
    return call.reshape(y, (a.shape[0], *((*a.shape[1:-1], *b.shape[1:-1]) or (1,))))


@reads("tf.matmul", "ops.Matmul")
def _matmul(call: KerasCall) -> Value:
    flips = (
        call.settings.flag(f"transpose_{x}") or call.settings.flag(f"adjoint_{x}") for x in "ab"
    )
    return call.emit(ops.BatchMatMul(*flips), *promoted(call, [call.x, call.tensor(1, "b")]))


@reads("tf.pow", "ops.Power")
def _power(call: KerasCall) -> Value:
    exponent = call.argument(1, "y")
    if not isinstance(exponent, int | float) or exponent not in _POWERS:
        raise DeclinedError("only the exponents 2, 0.5 and -0.5 are supported")
    return call.emit(_POWERS[exponent], call.real_x)


@reads("tf.clip_by_value", "ops.Clip")
def _clip(call: KerasCall) -> Value:
    low, high = (call.settings.real(f"clip_value_{end}", f"x_{end}") for end in ("min", "max"))
    return call.emit(ops.Clamp(low, high), call.real_x)


@reads("tf.where", "ops.Where")
def _where(call: KerasCall) -> Value:
    choices = promoted(call, [call.tensor(1, "x", "x1"), call.tensor(2, "y", "x2")])
    return call.emit(ops.Select(), *choices, call.cast(call.tensor(0), DType.BOOL))


@reads("tf.cast", "ops.Cast")
def _cast(call: KerasCall) -> Value:
    name = call.settings.text("dtype")
    if name not in DTYPES:
        raise DeclinedError(f"requant has no type {name}")
    return call.cast(call.x, DTYPES[name])


@reads(*_REDUCTIONS)
def _reduction(call: KerasCall) -> Value:
    x, settings = call.real_x, call.settings
    if settings.has("initial"):
        raise DeclinedError("it has an initial value")
    axes = call.axes(x.rank) if settings.has("axis") else tuple(range(x.rank))
    return call.emit(_REDUCTIONS[call.kind](axes, settings.flag("keepdims", "keep_dims")), x)


@reads("tf.argmax", "tf.argmin", "ops.Argmax", "ops.Argmin")
def _arg_extreme(call: KerasCall) -> Value:
    x, op = call.x, ops.ArgMax if call.kind.endswith("max") else ops.ArgMin
    require(call.settings.has("axis"), "it needs an axis")
    axis = call.axis(x.rank)
    y = call.emit(op(axis), x)
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return call.reshape(y, kept) if call.settings.flag("keepdims") else y
