"""Functions of two values, which broadcast as in NumPy, and the select that reads comparisons."""

import operator
from dataclasses import dataclass
from enum import Enum

import numpy as np

from requant.ir import Array, DType, Op, Shape, expect
from requant.ops.pointwise import Activated
from requant.ops.shapes import broadcast


class Binary(Op):
    def shape(self, a: Shape, b: Shape) -> Shape:
        return broadcast(a, b)


@dataclass(frozen=True)
class BinaryArithmetic(Binary, Activated):
    """The four operations."""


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


class Relation(Enum):
    EQUAL = "eq"
    NOT_EQUAL = "ne"
    LESS = "lt"
    LESS_EQUAL = "le"
    GREATER = "gt"
    GREATER_EQUAL = "ge"


@dataclass(frozen=True)
class Compare(Binary):
    relation: Relation

    def dtype(self, *operands: DType) -> DType:
        return DType.BOOL

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(getattr(operator, self.relation.value)(a, b))


class Select(Op):
    """The condition comes last, so that the first operand is data, as everywhere else."""

    def shape(self, if_true: Shape, if_false: Shape, condition: Shape) -> Shape:
        return broadcast(if_true, if_false, condition)

    def dtype(self, *operands: DType) -> None:
        expect(operands[2] is DType.BOOL, "the condition must be bool")

    def evaluate(self, if_true: Array, if_false: Array, condition: Array) -> Array:
        return np.where(condition, if_true, if_false)
