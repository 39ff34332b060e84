"""Primitives that compute each value on its own. Operands broadcast as in NumPy.

Every one is defined for every input, so that generated code can equal it everywhere.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from requant.ir import Array, DType, Op, Shape, expect
from requant.numerics.rounding import Rounding, multiply_add, rescale, round_half_away
from requant.ops.shapes import broadcast


class Elementwise(Op):
    def shape(self, *operands: Shape) -> Shape:
        return broadcast(*operands)


@dataclass(frozen=True)
class Rescale(Elementwise):
    """round((x - x_zero) * multiplier / 2**shift) + zero, saturated to the type `to`.

    The operands after x are the constant multipliers and shifts, one of each or one per channel of
    the last axis. Multipliers are int32; int16 where x is int64; int64 for the float roundings.
    """

    rounding: Rounding
    to: DType
    x_zero: int = 0
    zero: int = 0

    def shape(self, *operands: Shape) -> Shape:
        x, multipliers, shifts = operands
        fits = multipliers == shifts and multipliers in ((), x[-1:])
        expect(fits, "it needs one multiplier and shift, or one per channel")
        return x

    def dtype(self, *operands: DType) -> DType:
        expect(all(each.is_integer for each in operands), "the operands must be integers")
        expect(self.rounding is not Rounding.FLOAT32 or self.to.bits <= 16, "float32 gives codes")
        return self.to

    def evaluate(self, x: Array, multipliers: Array, shifts: Array) -> Array:
        scaled = rescale(x.astype(np.int64) - self.x_zero, multipliers, shifts, self.rounding)
        return _saturate(scaled + self.zero, self.to)


@dataclass(frozen=True)
class Clip(Elementwise):
    low: int
    high: int

    def dtype(self, *operands: DType) -> None:
        (x,) = operands
        expect(x.is_integer and x.lowest <= self.low <= self.high <= x.highest, "impossible bounds")

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.clip(x, self.low, self.high))


class Lookup(Elementwise):
    """A constant table with an entry for each code of an 8- or 16-bit type, the lowest first."""

    def shape(self, *operands: Shape) -> Shape:
        x, table = operands
        expect(table in ((2**8,), (2**16,)), "the table needs an entry for each code")
        return x

    def dtype(self, *operands: DType) -> DType:
        x, table = operands
        expect(x.is_integer and x.bits in (8, 16), "the operand must be an 8- or 16-bit code")
        return table

    def evaluate(self, x: Array, table: Array) -> Array:
        return np.asarray(table[x.astype(np.int64) - DType.of(x).lowest])


class Interpolate(Elementwise):
    """TOSA's int16 TABLE: 513 constant entries 128 codes apart, to int32 with 7 fraction bits."""

    def shape(self, *operands: Shape) -> Shape:
        x, table = operands
        expect(table == (513,), "the table needs 513 entries")
        return x

    def dtype(self, *operands: DType) -> DType:
        expect(operands == (DType.INT16, DType.INT16), "operand and table must be int16")
        return DType.INT32

    def evaluate(self, x: Array, table: Array) -> Array:
        index, fraction = np.divmod(x.astype(np.int32) + 2**15, 128)
        entries = table.astype(np.int32)
        return np.asarray(entries[index] * 128 + (entries[index + 1] - entries[index]) * fraction)


class Function(Enum):
    """Integer results wrap. A shift's amount counts modulo the width of the type."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    """Integers truncate towards zero, and give 0 for a divisor of 0."""
    MINIMUM = auto()
    MAXIMUM = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    """Arithmetic: it rounds down."""
    ROUNDING_SHIFT_RIGHT = auto()
    """Ties go up."""
    HIGH_MULTIPLY = auto()
    """On int32: (a * b + 2**30) >> 31, the product of two fractions."""
    EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()

    @property
    def is_comparison(self) -> bool:
        return self in (Function.EQUAL, Function.GREATER, Function.GREATER_EQUAL)


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _amount(b: Array) -> Array:
    return np.asarray(b & (8 * b.itemsize - 1))


def _rounding_shift_right(a: Array, b: Array) -> Array:
    amount = _amount(b)
    return np.asarray((a >> amount) + np.where(amount > 0, (a >> (amount - 1)) & 1, 0))


_FUNCTIONS: dict[Function, Callable[[Array, Array], Array]] = {
    Function.ADD: np.add,
    Function.SUBTRACT: np.subtract,
    Function.MULTIPLY: np.multiply,
    Function.DIVIDE: _divide,
    Function.MINIMUM: np.minimum,
    Function.MAXIMUM: np.maximum,
    Function.AND: np.bitwise_and,
    Function.OR: np.bitwise_or,
    Function.XOR: np.bitwise_xor,
    Function.SHIFT_LEFT: lambda a, b: a << _amount(b),
    Function.SHIFT_RIGHT: lambda a, b: a >> _amount(b),
    Function.ROUNDING_SHIFT_RIGHT: _rounding_shift_right,
    Function.HIGH_MULTIPLY: lambda a, b: (a.astype(np.int64) * b + 2**30) >> 31,
    Function.EQUAL: np.equal,
    Function.GREATER: np.greater,
    Function.GREATER_EQUAL: np.greater_equal,
}


@dataclass(frozen=True)
class Combine(Elementwise):
    """A function of two operands of one type: int32 or int64 as a rule.

    Narrower integers and bool serve the comparing and bitwise functions, and float32 serves the
    few kernels that a runtime computes in float.
    """

    function: Function

    def dtype(self, *operands: DType) -> DType:
        a, b = operands
        expect(a is b, "the operands must have one type")
        return DType.BOOL if self.function.is_comparison else a

    def evaluate(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            result = np.asarray(_FUNCTIONS[self.function](a, b))
        return result if self.function.is_comparison else result.astype(a.dtype)


class MultiplyAdd(Elementwise):
    """a * b + c on float32, without rounding the product."""

    def dtype(self, *operands: DType) -> DType:
        expect(operands == (DType.FLOAT32,) * 3, "the three operands must be float32")
        return DType.FLOAT32

    def evaluate(self, a: Array, b: Array, c: Array) -> Array:
        with np.errstate(all="ignore"):
            return multiply_add(a, b, c, fused=True)


class LeadingZeros(Elementwise):
    def dtype(self, *operands: DType) -> DType:
        expect(operands == (DType.INT32,), "the operand must be int32")
        return DType.INT32

    def evaluate(self, x: Array) -> Array:
        _, length = np.frexp(x.astype(np.uint32).astype(np.float64))
        return np.asarray(32 - length, np.int32)


@dataclass(frozen=True)
class Convert(Elementwise):
    """Between integers it wraps. From float32 it rounds, ties away, and saturates; NaN gives 0."""

    to: DType

    def dtype(self, *operands: DType) -> DType:
        too_wide = operands[0].is_float and self.to is DType.INT64
        expect(not too_wide, "float goes to 32 bits at most")
        return self.to

    def evaluate(self, x: Array) -> Array:
        if x.dtype.kind == "f" and self.to.is_integer:
            return _saturate(round_half_away(np.nan_to_num(x).astype(np.float64)), self.to)
        return x.astype(self.to.numpy)


def _saturate(x: Array, dtype: DType) -> Array:
    return np.asarray(np.clip(x, dtype.lowest, dtype.highest)).astype(dtype.numpy)
