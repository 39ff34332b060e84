"""Elementwise operators of several values, truth values, and casts."""

import math
from functools import reduce

import numpy as np

from requant import ops
from requant.formats.onnx.call import ANY_TYPE, NUMBERS, Call, reads
from requant.formats.onnx.tensors import Declined, element
from requant.ir import DType, Value, expect

_BINARY = {
    "Add": ops.Add(),
    "Sum": ops.Add(),
    "Sub": ops.Sub(),
    "Mul": ops.Mul(),
    "Div": ops.Div(),
    "Min": ops.Minimum(),
    "Max": ops.Maximum(),
    "Equal": ops.Compare(ops.Relation.EQUAL),
    "Less": ops.Compare(ops.Relation.LESS),
    "LessOrEqual": ops.Compare(ops.Relation.LESS_EQUAL),
    "Greater": ops.Compare(ops.Relation.GREATER),
    "GreaterOrEqual": ops.Compare(ops.Relation.GREATER_EQUAL),
}
_TRUTH = frozenset({DType.BOOL})
_HIGHEST_PRODUCT = 64  # whole powers up to this are multiplied out


def _alike(operands: list[Value]) -> list[Value]:
    expect(len({x.dtype for x in operands}) == 1, "its inputs differ in type")
    return operands


@reads(*_BINARY, types=NUMBERS)
def binary(n: Call) -> Value:
    return reduce(lambda a, b: n.emit(_BINARY[n.kind], a, b), _alike(n.all_operands))


@reads("Mean")
def mean(n: Call) -> Value:
    total = reduce(lambda a, b: n.emit(ops.Add(), a, b), _alike(n.all_operands))
    return n.scaled(total, 1 / len(n.operands))


@reads("Pow")
def power(n: Call) -> Value:
    x, y = n.x, n.operand(1)
    if x.is_constant and y.is_constant:
        n.b.allot(x.dtype, np.broadcast_shapes(x.shape, y.shape))
        return n.b.constant(np.power(x.array, y.array), x.dtype)
    if x.is_constant and np.all(x.array > 0) and y.dtype.is_float:
        return n.emit(ops.Exp(), n.emit(ops.Mul(), y, np.log(x.array)))
    exponents = np.unique(n.constant(1))
    if len(exponents) != 1:
        raise Declined("its exponent must be a single number")
    result = raised(n, x, exponents.item())
    shape = np.broadcast_shapes(x.shape, y.shape)
    return result if result.shape == shape else n.emit(ops.Broadcast(shape), result)


def raised(n: Call, x: Value, exponent: float) -> Value:
    if abs(exponent) == 0.5:
        return n.emit(ops.Sqrt() if exponent > 0 else ops.Rsqrt(), x)
    if not math.isfinite(exponent) or abs(exponent) > _HIGHEST_PRODUCT:
        raise Declined(f"its exponent of {exponent} is too large")
    if exponent != int(exponent):
        return n.emit(ops.Exp(), n.scaled(n.emit(ops.Log(), x), exponent))
    if exponent < 0:
        return n.emit(ops.Div(), 1, raised(n, x, -exponent))
    if exponent < 2:
        return x if exponent else n.filled(x.shape, 1, x.dtype)
    root = raised(n, x, exponent // 2)
    square = n.emit(ops.Mul(), root, root)
    return n.emit(ops.Mul(), square, x) if exponent % 2 else square


@reads("Where", types=_TRUTH)
def where(n: Call) -> Value:
    condition, *choices = n.all_operands
    return n.emit(ops.Select(), *_alike(choices), condition)


@reads("Not", types=_TRUTH)
def negation(n: Call) -> Value:
    return n.emit(ops.Select(), False, True, n.x)


@reads("And", "Or", "Xor", types=_TRUTH)
def connective(n: Call) -> Value:
    a, b = _alike(n.all_operands)
    if n.kind == "Xor":
        return n.emit(ops.Compare(ops.Relation.NOT_EQUAL), a, b)
    return n.emit(ops.Select(), *((b, False) if n.kind == "And" else (True, b)), a)


@reads("IsNaN")
def is_nan(n: Call) -> Value:
    return n.emit(ops.Compare(ops.Relation.NOT_EQUAL), n.x, n.x)


@reads("Cast", "CastLike", types=ANY_TYPE)
def cast(n: Call) -> Value:
    if n.kind == "Cast":
        expect(isinstance(n.attribute("to"), int), "it names its type as before opset 6")
        dtype, bits = element(n.attribute("to"))
    else:
        dtype, bits = n.b.element(n.operand(1))
    if bits < 8:
        raise Declined("a cast to 4 bits is not supported")
    return n.x if n.x.dtype is dtype else n.emit(ops.Cast(dtype), n.x)
