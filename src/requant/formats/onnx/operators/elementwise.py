"""Activations, arithmetic, truth values and casts. What is composed keeps its ranges narrow."""

import math
from functools import reduce

import numpy as np

from requant import ops
from requant.formats.erf import Erf
from requant.formats.importer import DeclinedError
from requant.formats.onnx.call import ANY_TYPE, NUMBERS, OnnxCall, known_number, reads
from requant.formats.onnx.tensors import element
from requant.ir import DType, Value, expect
from requant.passes import patterns

_PLAIN = {
    "Exp": ops.Exp(),
    "Log": ops.Log(),
    "Sin": ops.Sin(),
    "Cos": ops.Cos(),
    "Sqrt": ops.Sqrt(),
    "Sigmoid": ops.Logistic(),
    "Tanh": ops.Tanh(),
    "HardSwish": ops.HardSwish(),
    "Relu": ops.RELU,
    "Erf": Erf(),
}
_UNBOUNDED = 3e38  # exporters spell "no limit" as the largest float


@reads(*_PLAIN)
def plain(n: OnnxCall) -> Value:
    return n.emit(_PLAIN[n.kind], n.x)


@reads("Neg", types=NUMBERS)
def neg(n: OnnxCall) -> Value:
    return n.emit(ops.Neg(), n.x)


@reads("Abs", types=NUMBERS)
def absolute(n: OnnxCall) -> Value:
    if n.x.dtype.is_float:
        return n.emit(ops.Abs(), n.x)
    return n.emit(ops.Maximum(), n.x, n.emit(ops.Neg(), n.x))


@reads("Reciprocal")
def reciprocal(n: OnnxCall) -> Value:
    return n.emit(ops.Div(), 1, n.x)


@reads("Clip", types=NUMBERS)
def clip(n: OnnxCall) -> Value:
    limits = [n.optional(1), n.optional(2)]
    low, high = (
        known_number(limit) if limit else n.attribute(name, default)
        for limit, name, default in zip(limits, ("min", "max"), (-math.inf, math.inf), strict=True)
    )
    if n.x.dtype.is_float and low is not None and high is not None:
        return _clamped(n, n.x, low, high)
    x = n.x
    for op, limit in zip((ops.Maximum(), ops.Minimum()), limits, strict=True):
        x = n.emit(op, x, limit) if limit else x
    return x


def _clamped(n: OnnxCall, x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    low = -math.inf if low < -_UNBOUNDED else min(low, high)
    clamp = ops.Clamp(float(low), math.inf if high > _UNBOUNDED else float(high))
    return x if clamp == ops.UNCLAMPED else n.emit(clamp, x)


@reads("LeakyRelu")
def leaky_relu(n: OnnxCall) -> Value:
    return n.emit(ops.LeakyRelu(n.attribute("alpha", 0.01)), n.x)


@reads("PRelu")
def prelu(n: OnnxCall) -> Value:
    slopes = n.operand(1)
    if n.opset < 7 and slopes.rank == 1:
        slopes = n.reshape(slopes, (-1, *[1] * (n.x.rank - 2)))
    if slopes.is_constant and slopes.type.size == 1:
        return n.emit(ops.LeakyRelu(slopes.array.item()), n.x)
    return n.emit(ops.Prelu(), n.x, slopes)


@reads("HardSigmoid")
def hard_sigmoid(n: OnnxCall) -> Value:
    # Every target fuses ReLU6 into the layer before, and the factor and offset fold into it too.
    slope, offset = n.attribute("alpha", 0.2), n.attribute("beta", 0.5)
    line = n.scaled(n.x, np.float32(6 * slope), 6 * offset)
    return n.scaled(n.emit(ops.RELU6, line), 1 / 6)


@reads("Gelu")
def gelu(n: OnnxCall) -> Value:
    return n.emit(ops.Gelu(n.choice("approximate", "none", ("none", "tanh")) == "tanh"), n.x)


@reads("Elu")
def elu(n: OnnxCall) -> Value:
    return _elu(n, n.x, n.attribute("alpha", 1.0))


@reads("Selu")
def selu(n: OnnxCall) -> Value:
    curve = _elu(n, n.x, n.attribute("alpha", 1.67326319217681884765625))
    return n.scaled(curve, n.attribute("gamma", 1.05070102214813232421875))


@reads("Celu")
def celu(n: OnnxCall) -> Value:
    alpha = n.attribute("alpha", 1.0)
    if alpha > 0:
        return n.scaled(n.emit(ops.Elu(), n.scaled(n.x, 1 / alpha)), alpha)
    below = n.emit(ops.Exp(), n.scaled(_clamped(n, n.x, high=0), 1 / alpha))
    return n.emit(ops.Add(), n.emit(ops.RELU, n.x), n.scaled(below, alpha, -alpha))


def _elu(n: OnnxCall, x: Value, alpha: float) -> Value:
    curve = n.emit(ops.Elu(), x)
    return curve if alpha == 1 else n.emit(ops.LeakyRelu(alpha), curve)


@reads("Swish")
def swish(n: OnnxCall) -> Value:
    gate = n.emit(ops.Logistic(), n.scaled(n.x, n.attribute("alpha", 1.0)))
    return n.emit(ops.Mul(), n.x, gate)


@reads("Softplus")
def softplus(n: OnnxCall) -> Value:
    return patterns.softplus(n.b, n.x)


@reads("Mish")
def mish(n: OnnxCall) -> Value:
    # tanh(softplus(x)) = r (2 - r) / (1 + (1 - r)^2) for r = sigmoid(x), which is exact near 0.
    r = n.emit(ops.Logistic(), n.x)
    rise = n.emit(ops.Mul(), r, n.emit(ops.Sub(), 2, r))
    return n.emit(ops.Mul(), n.x, n.emit(ops.Div(), rise, n.emit(ops.Sub(), 2, rise)))


@reads("Softsign")
def softsign(n: OnnxCall) -> Value:
    return n.emit(ops.Div(), n.x, n.scaled(n.emit(ops.Abs(), n.x), 1, 1))


@reads("ThresholdedRelu")
def thresholded_relu(n: OnnxCall) -> Value:
    passes = n.emit(ops.Compare(ops.Relation.GREATER), n.x, n.attribute("alpha", 1.0))
    return n.emit(ops.Select(), n.x, 0, passes)


@reads("Shrink")
def shrink(n: OnnxCall) -> Value:
    limit, bias = n.attribute("lambd", 0.5), n.attribute("bias", 0.0)
    above = n.emit(ops.Compare(ops.Relation.GREATER), n.x, limit)
    below = n.emit(ops.Compare(ops.Relation.LESS), n.x, -limit)
    upper = n.emit(ops.Select(), n.scaled(n.x, 1, -bias), 0, above)
    return n.emit(ops.Select(), n.scaled(n.x, 1, bias), upper, below)


@reads("Sign", types=NUMBERS)
def sign(n: OnnxCall) -> Value:
    above, below = (
        n.emit(ops.Cast(n.x.dtype), n.emit(ops.Compare(relation), n.x, 0))
        for relation in (ops.Relation.GREATER, ops.Relation.LESS)
    )
    return n.emit(ops.Sub(), above, below)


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
def binary(n: OnnxCall) -> Value:
    return reduce(lambda a, b: n.emit(_BINARY[n.kind], a, b), _alike(n.all_operands))


@reads("Mean")
def mean(n: OnnxCall) -> Value:
    total = reduce(lambda a, b: n.emit(ops.Add(), a, b), _alike(n.all_operands))
    return n.scaled(total, 1 / len(n.operands))


@reads("Pow")
def power(n: OnnxCall) -> Value:
    x, y = n.x, n.operand(1)
    if x.is_constant and y.is_constant:
        n.b.allot(x.dtype, np.broadcast_shapes(x.shape, y.shape))
        return n.b.constant(np.power(x.array, y.array), x.dtype)
    if x.is_constant and np.all(x.array > 0) and y.dtype.is_float:
        return n.emit(ops.Exp(), n.emit(ops.Mul(), y, np.log(x.array)))
    exponents = np.unique(n.constant(1))
    if len(exponents) != 1:
        raise DeclinedError("its exponent must be a single number")
    result = raised(n, x, exponents.item())
    shape = np.broadcast_shapes(x.shape, y.shape)
    return result if result.shape == shape else n.emit(ops.Broadcast(shape), result)


def raised(n: OnnxCall, x: Value, exponent: float) -> Value:
    if abs(exponent) == 0.5:
        return n.emit(ops.Sqrt() if exponent > 0 else ops.Rsqrt(), x)
    if not math.isfinite(exponent) or abs(exponent) > _HIGHEST_PRODUCT:
        raise DeclinedError(f"its exponent of {exponent} is too large")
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
def where(n: OnnxCall) -> Value:
    condition, *choices = n.all_operands
    return n.emit(ops.Select(), *_alike(choices), condition)


@reads("Not", types=_TRUTH)
def negation(n: OnnxCall) -> Value:
    return n.emit(ops.Select(), False, True, n.x)


@reads("And", "Or", "Xor", types=_TRUTH)
def connective(n: OnnxCall) -> Value:
    a, b = _alike(n.all_operands)
    if n.kind == "Xor":
        return n.emit(ops.Compare(ops.Relation.NOT_EQUAL), a, b)
    return n.emit(ops.Select(), *((b, False) if n.kind == "And" else (True, b)), a)


@reads("IsNaN")
def is_nan(n: OnnxCall) -> Value:
    return n.emit(ops.Compare(ops.Relation.NOT_EQUAL), n.x, n.x)


@reads("Cast", "CastLike", types=ANY_TYPE)
def cast(n: OnnxCall) -> Value:
    if n.kind == "Cast":
        expect(isinstance(n.attribute("to"), int), "it names its type as before opset 6")
        dtype, bits = element(n.attribute("to"))
    else:
        dtype, bits = n.b.element(n.operand(1))
    if bits < 8:
        raise DeclinedError("a cast to 4 bits is not supported")
    return n.x if n.x.dtype is dtype else n.emit(ops.Cast(dtype), n.x)
