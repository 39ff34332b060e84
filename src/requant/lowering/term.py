"""Formulas over tensors, written with Python's operators and emitted as primitives.

A step whose operands are all constant is computed on the spot. So one formula serves both as code
and, applied to every code of a type, to fill a table.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from requant import ops, prims
from requant.ir import Array, Builder, DType, Op, Shape, TensorType, Value
from requant.numerics.rounding import ROUNDING_BIAS
from requant.numerics.tables import all_codes
from requant.prims import Function


def _combining(function: Function) -> Callable[["Term", "Operand"], "Term"]:
    return lambda self, other: self.apply(prims.Combine(function), self.like(other))


@dataclass(frozen=True, eq=False)
class Term:
    """A value of the graph that `builder` is making, or an array not yet in it.

    Numbers and arrays that meet a term take its element type. Integer results wrap.
    """

    builder: Builder
    tensor: Value | Array

    @property
    def data(self) -> Array | None:
        """The contents, if they are constant."""
        return self.tensor.data if isinstance(self.tensor, Value) else self.tensor

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype if isinstance(self.tensor, Value) else DType.of(self.tensor)

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def value(self) -> Value:
        return self.tensor if isinstance(self.tensor, Value) else self.builder.constant(self.tensor)

    def constant(self, data: float | Array, dtype: DType) -> "Term":
        return Term(self.builder, np.asarray(data).astype(dtype.numpy, copy=False))

    def like(self, other: "Operand") -> "Term":
        return other if isinstance(other, Term) else self.constant(other, self.dtype)

    def apply(self, op: Op, *others: "Term") -> "Term":
        operands = (self, *others)
        if all(each.data is not None for each in operands):
            return Term(self.builder, np.asarray(op.evaluate(*(each.data for each in operands))))
        return self.emit(op, *others)

    def emit(self, op: Op, *others: "Term") -> "Term":
        """A node of the graph, even if its operands are constant. Its result has no scale."""
        values = [each.value() for each in (self, *others)]
        dtype = op.dtype(*(value.dtype for value in values)) or self.dtype
        return Term(self.builder, self.builder.add(op, *values, like=TensorType(dtype, ())))

    __add__ = _combining(Function.ADD)
    __sub__ = _combining(Function.SUBTRACT)
    __mul__ = _combining(Function.MULTIPLY)
    __and__ = _combining(Function.AND)
    __xor__ = _combining(Function.XOR)
    __lshift__ = _combining(Function.SHIFT_LEFT)
    __rshift__ = _combining(Function.SHIFT_RIGHT)
    __gt__ = _combining(Function.GREATER)
    __ge__ = _combining(Function.GREATER_EQUAL)
    equals = _combining(Function.EQUAL)
    divide = _combining(Function.DIVIDE)
    minimum = _combining(Function.MINIMUM)
    maximum = _combining(Function.MAXIMUM)
    shift_ties_up = _combining(Function.ROUNDING_SHIFT_RIGHT)

    def times_fraction(self, other: "Operand") -> "Term":
        """The product of two int32 or int16 fractions, ties up."""
        if self.dtype is DType.INT16:
            product = self.to(DType.INT32) * self.like(other).to(DType.INT32)
            return product.shift_ties_up(15).saturate(DType.INT16)
        return self.apply(prims.Combine(Function.HIGH_MULTIPLY), self.like(other))

    def __rsub__(self, other: int) -> "Term":
        return self.like(other) - self

    def __neg__(self) -> "Term":
        return 0 - self

    def __abs__(self) -> "Term":
        return self.maximum(-self)

    def where(self, condition: "Term", other: "Operand") -> "Term":
        """This where `condition` holds, and `other` elsewhere."""
        return self.apply(ops.Select(), self.like(other), condition)

    def unless(self, condition: "Term", other: "Operand") -> "Term":
        return self.like(other).where(condition, self)

    def to(self, dtype: DType) -> "Term":
        return self if dtype is self.dtype else self.apply(prims.Convert(dtype))

    def offset(self, amount: int) -> "Term":
        return self + amount if amount else self

    def centred(self, zero_point: int) -> "Term":
        """Codes as int32 steps from real zero."""
        return self.to(DType.INT32).offset(-zero_point)

    def clip(self, low: int, high: int) -> "Term":
        whole = (low, high) == (self.dtype.lowest, self.dtype.highest)
        return self if whole else self.apply(prims.Clip(low, high))

    def saturate(self, dtype: DType) -> "Term":
        return self.clip(dtype.lowest, dtype.highest).to(dtype)

    def multiply_add(self, factor: "Operand", addend: "Operand", *, fused: bool) -> "Term":
        if fused:
            return self.apply(prims.MultiplyAdd(), self.like(factor), self.like(addend))
        return self * factor + addend

    def round_to_even(self) -> "Term":
        """float32 to int32. From 2**22 in size it may be a few units off."""
        return (self + ROUNDING_BIAS - ROUNDING_BIAS).to(DType.INT32)

    def leading_zeros(self) -> "Term":
        return self.apply(prims.LeadingZeros())

    def look_up(self, table: Array) -> "Term":
        return self.apply(prims.Lookup(), Term(self.builder, table))

    def tabulate(self, formula: Callable[["Term"], "Term"]) -> "Term":
        """`formula` of these codes, as one lookup."""
        return self.apply(prims.Lookup(), formula(self.like(all_codes(self.dtype))))

    def reduce(self, fold: prims.Fold, axis: int = -1) -> "Term":
        return self.apply(prims.Reduce(fold, axis % len(self.shape)))

    def reshape(self, shape: Shape) -> "Term":
        return self if shape == self.shape else self.apply(ops.Reshape(shape))

    def transpose(self, order: tuple[int, ...]) -> "Term":
        return self.apply(ops.Transpose(order))

    def cut(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> "Term":
        return self.apply(ops.Slice.along(axis, ops.Span(start, stop, step), len(self.shape)))

    def take(self, indices: Array, axis: int) -> "Term":
        if np.array_equal(indices, np.arange(self.shape[axis])):
            return self
        return self.apply(ops.Gather(axis), self.constant(indices, DType.INT32))

    def broadcast(self, shape: Shape) -> "Term":
        own = (1,) * (len(shape) - len(self.shape)) + self.shape
        repeats = tuple(new if old == 1 else 1 for old, new in zip(own, shape, strict=True))
        return self.reshape(own) if own == shape else self.reshape(own).apply(ops.Tile(repeats))


Operand = Term | float | Array
