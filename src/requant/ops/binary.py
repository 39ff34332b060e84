"""Functions of two values, which broadcast as in NumPy."""

from dataclasses import dataclass

import numpy as np

from requant.ir import Array, Op, Shape
from requant.ops.pointwise import UNCLAMPED, Clamp
from requant.ops.shapes import broadcast


class Binary(Op):
    def shape(self, a: Shape, b: Shape) -> Shape:
        return broadcast(a, b)


@dataclass(frozen=True)
class BinaryArithmetic(Binary):
    """The four operations, which can end in a fused activation."""

    activation: Clamp = UNCLAMPED


class Add(BinaryArithmetic):
    def evaluate(self, a: Array, b: Array) -> Array:
        return self.activation.evaluate(a + b)


class Sub(BinaryArithmetic):
    def evaluate(self, a: Array, b: Array) -> Array:
        return self.activation.evaluate(a - b)


class Mul(BinaryArithmetic):
    def evaluate(self, a: Array, b: Array) -> Array:
        return self.activation.evaluate(a * b)


class Div(BinaryArithmetic):
    """On plain integers it truncates towards zero."""

    def evaluate(self, a: Array, b: Array) -> Array:
        quotient = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
        return self.activation.evaluate(quotient)


class SquaredDifference(Binary):
    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(np.square(a - b))


class Minimum(Binary):
    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(np.minimum(a, b))


class Maximum(Binary):
    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(np.maximum(a, b))


class Prelu(Binary):
    def evaluate(self, x: Array, slopes: Array) -> Array:
        return np.where(x < 0, x * slopes, x)
