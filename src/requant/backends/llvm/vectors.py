"""Vectors of LLVM IR that know their element type, with the arithmetic of that type."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from requant.plan.kernels import Element

Ir = Any
"""An object of llvmlite, which has no type annotations."""

BOOL = np.dtype(np.bool_)
_MINIMA = {"f": "llvm.minimum", "i": "llvm.smin", "u": "llvm.umin"}
_MAXIMA = {"f": "llvm.maximum", "i": "llvm.smax", "u": "llvm.umax"}
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


@cache
def scalar_type(element: Element) -> Ir:
    if element.kind == "f":
        return _FLOATS[element.itemsize]
    return ir.IntType(1 if element == BOOL else 8 * element.itemsize)


@cache
def vector_type(element: Element, lanes: int) -> Ir:
    return ir.VectorType(scalar_type(element), lanes)


@cache
def _constant_vector(element: Element, values: tuple[float, ...]) -> Ir:
    """Cached, since llvmlite takes longer to spell a constant than LLVM takes to compile it."""
    return ir.Constant(vector_type(element, len(values)), list(values) if any(values) else None)


def intrinsic(builder: Ir, name: str, result: Ir, *operands: Ir) -> Ir:
    module = builder.module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [each.type for each in operands]), name)
    return builder.call(module.globals[name], operands)


@dataclass(frozen=True, slots=True)
class Vector:
    """Integers wrap. A number as the second operand stands for itself in every lane."""

    builder: Ir
    value: Ir
    element: Element

    @classmethod
    def full(cls, builder: Ir, element: Element, lanes: int, number: float = 0) -> "Vector":
        return cls(builder, _constant_vector(element, (number,) * lanes), element)

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    @property
    def is_float(self) -> bool:
        return self.element.kind == "f"

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        return f"v{self.lanes}{'f' if self.is_float else 'i'}{8 * self.element.itemsize}"

    def like(self, operand: "Vector | float") -> "Vector":
        if isinstance(operand, Vector):
            assert (operand.element, operand.lanes) == (self.element, self.lanes), (self, operand)
            return operand
        return Vector.full(self.builder, self.element, self.lanes, operand)

    def _made(self, value: Ir, element: Element | None = None) -> "Vector":
        return Vector(self.builder, value, self.element if element is None else element)

    def _apply(self, on_integers: str, on_floats: str, other: "Vector | float") -> "Vector":
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self._made(emit(self.value, self.like(other).value))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._apply("add", "fadd", other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._apply("mul", "fmul", other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        """On integers it truncates, and must neither divide by 0 nor overflow."""
        return self._apply("sdiv", "fdiv", other)

    def __and__(self, other: "Vector | int") -> "Vector":
        return self._apply("and_", "", other)

    def __or__(self, other: "Vector | int") -> "Vector":
        return self._apply("or_", "", other)

    def __xor__(self, other: "Vector | int") -> "Vector":
        return self._apply("xor", "", other)

    def __lshift__(self, other: "Vector | int") -> "Vector":
        return self._apply("shl", "", other)

    def __rshift__(self, other: "Vector | int") -> "Vector":
        return self._apply("lshr" if self.element.kind == "u" else "ashr", "", other)

    def compare(self, relation: str, other: "Vector | float") -> "Vector":
        """`relation` is spelled as in Python. Nothing holds of a NaN."""
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._made(emit(relation, self.value, self.like(other).value), BOOL)

    def select(self, if_true: "Vector", if_false: "Vector | float") -> "Vector":
        chosen = self.builder.select(self.value, if_true.value, if_true.like(if_false).value)
        return if_true._made(chosen)

    def minimum(self, other: "Vector | float") -> "Vector":
        return self.call(_MINIMA[self.element.kind], self.like(other).value)

    def maximum(self, other: "Vector | float") -> "Vector":
        return self.call(_MAXIMA[self.element.kind], self.like(other).value)

    def call(self, family: str, *others: Ir) -> "Vector":
        """One of LLVM's own intrinsics whose result is like its first operand."""
        name = f"{family}.{self.suffix}"
        return self._made(intrinsic(self.builder, name, self.value.type, self.value, *others))

    def like_result_of(self, name: str, *operands: "Vector") -> "Vector":
        """The result of a CPU's intrinsic, which has the same type as this vector."""
        values = (each.value for each in operands)
        return self._made(intrinsic(self.builder, name, self.value.type, *values))

    def to(self, element: Element) -> "Vector":
        """C's conversion."""
        if element == self.element:
            return self
        grows, is_signed = element.itemsize > self.element.itemsize, self.element.kind == "i"
        if self.is_float:
            cast = ("fpext" if grows else "fptrunc") if element.kind == "f" else "fptosi"
        elif element.kind == "f":
            cast = "sitofp" if is_signed else "uitofp"
        else:
            cast = ("sext" if is_signed else "zext") if grows else "trunc"
        converted = getattr(self.builder, cast)(self.value, vector_type(element, self.lanes))
        return self._made(converted, element)

    def bits_as(self, element: Element) -> "Vector":
        lanes = self.lanes * self.element.itemsize // element.itemsize
        return self._made(self.builder.bitcast(self.value, vector_type(element, lanes)), element)

    def shuffle(self, lanes: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """The given lanes of this vector, followed by `other`."""
        chosen = tuple(lanes)
        if chosen == tuple(range(self.lanes)):
            return self
        mask = _constant_vector(np.dtype(np.int32), chosen)
        return self._made(self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def halves(self) -> list["Vector"]:
        half = self.lanes // 2
        return [self.shuffle(range(half)), self.shuffle(range(half, self.lanes))]


def joined(parts: Sequence[Vector]) -> Vector:
    """One or two vectors, end to end."""
    return parts[0].shuffle(range(len(parts) * parts[0].lanes), parts[-1])
