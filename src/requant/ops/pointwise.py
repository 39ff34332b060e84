"""Functions of one value."""

import math
from dataclasses import dataclass

import numpy as np

from requant.ir import Array, Node, Op, Shape, Value


class Pointwise(Op):
    """A subclass needs only `evaluate`. On codes it is then a table of that function."""

    def shape(self, x: Shape) -> Shape:
        return x


@dataclass(frozen=True)
class Clamp(Pointwise):
    """The ReLUs. It also serves as the fused activation of other operators."""

    low: float = -math.inf
    high: float = math.inf

    def evaluate(self, x: Array) -> Array:
        if self == UNCLAMPED:
            return x
        return np.asarray(np.clip(x, self.low, self.high), x.dtype)


UNCLAMPED = Clamp()
RELU = Clamp(0.0)
RELU6 = Clamp(0.0, 6.0)
RELU_N1_TO_1 = Clamp(-1.0, 1.0)


@dataclass(frozen=True)
class Activated(Op):
    """An operator that can end in a fused activation."""

    activation: Clamp = UNCLAMPED


@dataclass(frozen=True)
class LeakyRelu(Pointwise):
    slope: float

    def evaluate(self, x: Array) -> Array:
        return np.where(x < 0, x * np.float32(self.slope), x)


class HardSwish(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(x * np.clip(x + 3, 0, 6) / 6)


class Logistic(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -x)))


class Tanh(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.tanh(x))


@dataclass(frozen=True)
class Gelu(Pointwise):
    approximate: bool = False

    def evaluate(self, x: Array) -> Array:
        if self.approximate:
            gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        else:
            gate = np.vectorize(math.erf, otypes=[np.float64])(x / math.sqrt(2))
        return np.asarray(x * (1 + gate) / 2, x.dtype)


class Elu(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.where(x < 0, np.expm1(np.minimum(x, 0)), x)


class Exp(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.exp(x))


class Log(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.log(x))


class Sqrt(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.sqrt(x))


class Rsqrt(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(1 / np.sqrt(x))


class Sin(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.sin(x))


class Cos(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.cos(x))


class Neg(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return -x


class Abs(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.abs(x))


class Square(Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(x * x)


_FAR = 1e18


def activation_of(node: Node) -> Clamp:
    """The clamp that a node is, or ends in."""
    if isinstance(node.op, Activated):
        return node.op.activation
    return node.op if isinstance(node.op, Clamp) else UNCLAMPED


def is_implied(clamp: Clamp, result: Value) -> bool:
    """Whether the result's codes end where the clamp does, or sooner."""
    if not result.is_quantized:
        return clamp == UNCLAMPED
    dtype, ends = result.dtype, np.clip([clamp.low, clamp.high], -_FAR, _FAR)
    return bool(result.quantization.quantize(ends, dtype).tolist() == [dtype.lowest, dtype.highest])
