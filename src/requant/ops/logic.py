"""Operators that make or read truth values."""

import operator
from dataclasses import dataclass
from enum import Enum

import numpy as np

from requant.ir import Array, DType, Op, Shape, expect
from requant.ops.binary import Binary
from requant.ops.shapes import broadcast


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
