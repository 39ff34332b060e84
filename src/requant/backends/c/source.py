"""The pieces of C that kernels are written in."""

import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

import numpy as np

from requant.ir import Array, DType
from requant.prims.bounds import CodeRange

_INDENT = "    "
_BY_SIZE = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16, DType.INT32, DType.INT64)


def c_type(dtype: np.dtype[np.generic]) -> str:
    special = {"bool": "uint8_t", "float32": "float", "float64": "double"}
    return special.get(dtype.name, f"{dtype.name}_t")


def literal(number: np.generic | int) -> str:
    """Floats are in hexadecimal, which every compiler reads exactly."""
    if isinstance(number, np.floating):
        if not math.isfinite(number):
            return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
        digits, exponent = float(number).hex().split("p")
        return f"{digits.rstrip('0')}p{exponent}{'f' * (number.itemsize == 4)}"
    whole = int(np.asarray(number).item())
    return {-(2**31): "INT32_MIN", -(2**63): "INT64_MIN"}.get(whole, str(whole))


class Register(Enum):
    """The types in which values are computed. Narrower ones exist only in memory."""

    INT32 = "int32_t"
    INT64 = "int64_t"
    FLOAT = "float"

    @classmethod
    def holding(cls, *intervals: CodeRange) -> "Register":
        return cls.INT32 if all(each.fits(DType.INT32) for each in intervals) else cls.INT64

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Scalar:
    """A variable or a literal, which needs no brackets and costs nothing to repeat."""

    text: str
    register: Register

    def widened(self, register: Register) -> str:
        return self.text if register is self.register else f"({register}){self.text}"

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class AffineIndex:
    """A sum of variables, each times a number, and a constant."""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0

    @classmethod
    def of(cls, variable: str) -> "AffineIndex":
        return cls(((variable, 1),))

    def __add__(self, other: "AffineIndex | int") -> "AffineIndex":
        other = other if isinstance(other, AffineIndex) else AffineIndex((), other)
        return AffineIndex(self.terms + other.terms, self.constant + other.constant)

    def __sub__(self, other: "AffineIndex | int") -> "AffineIndex":
        return self + other * -1

    def __mul__(self, factor: int) -> "AffineIndex":
        terms = tuple((name, times * factor) for name, times in self.terms if factor)
        return AffineIndex(terms, self.constant * factor)

    def __floordiv__(self, divisor: int) -> "AffineIndex":
        """For an index that is not negative. So too for the remainder."""
        if divisor == 1 or not self.terms:
            return AffineIndex(self.terms, self.constant // divisor)
        return AffineIndex.of(f"({self._operand} / {divisor})")

    def __mod__(self, divisor: int) -> "AffineIndex":
        if divisor == 1 or not self.terms:
            return AffineIndex((), self.constant % divisor)
        return AffineIndex.of(f"({self._operand} % {divisor})")

    @property
    def _operand(self) -> str:
        return str(self) if str(self).isidentifier() else f"({self})"

    def __str__(self) -> str:
        parts = [
            "-" * (times < 0) + (name if abs(times) == 1 else f"{name} * {abs(times)}")
            for name, times in self.terms
        ]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


def plus(expression: object, number: int) -> str:
    """An expression that needs no brackets, with a number added."""
    return f"({expression} {'-+'[number > 0]} {abs(number)})" if number else str(expression)


class Block:
    """Statements, written in order."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1

    def line(self, statement: str) -> None:
        self.lines.append(_INDENT * self._depth + statement)

    @contextmanager
    def nested(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(
        self, name: str, stop: int | str, start: int | str = 0, step: int = 1
    ) -> Iterator[AffineIndex]:
        """A loop of one turn is left out."""
        if start == 0 and isinstance(stop, int) and 0 < stop <= step:
            yield AffineIndex()
            return
        advance = f"{name}++" if step == 1 else f"{name} += {step}"
        with self.nested(f"for (int {name} = {start}; {name} < {stop}; {advance})"):
            yield AffineIndex.of(name)

    def index(self, name: str, value: AffineIndex | str) -> AffineIndex:
        self.line(f"const int {name} = {value};")
        return AffineIndex.of(name)


def narrowed(array: Array) -> Array:
    """The same numbers, in the smallest type that holds them."""
    if array.dtype.kind == "f":
        return array
    span = CodeRange.around(array.min(), array.max()) if array.size else CodeRange(0, 0)
    return array.astype(next(dtype for dtype in _BY_SIZE if span.fits(dtype)).numpy)


class ConstantPool:
    """The arrays in flash, and the routines of assembly. Equal ones are stored once."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self.nbytes = self.routine_bytes = 0
        self.routines: dict[str, str] = {}
        """Each one's name, by its parameters and body."""
        self._names: dict[tuple[str, bytes], str] = {}

    def add(self, hint: str, array: Array) -> str:
        """The name of a flat copy of `array`, in its own type."""
        flat = array.ravel() if array.size else np.zeros(1, array.dtype)
        key = flat.dtype.name, flat.tobytes()
        if key not in self._names:
            name = self._names[key] = f"{hint}_{len(self._names)}"
            self._arrays[name] = flat
            self.nbytes += flat.nbytes
        return self._names[key]

    def routine(self, hint: str, text: str, nbytes: int) -> str:
        if text not in self.routines:
            self.routines[text] = f"{hint}_{len(self.routines)}"
            self.routine_bytes += nbytes
        return self.routines[text]

    def definitions(self) -> Iterator[str]:
        return (_definition(name, flat) for name, flat in self._arrays.items())


def _definition(name: str, flat: Array) -> str:
    is_plain = flat.dtype.kind in "iu" and flat.itemsize < 4
    numbers = list(map(str, flat.tolist()) if is_plain else map(literal, flat))
    per_line = max(96 // (max(map(len, numbers)) + 1), 1)
    rows = (",".join(numbers[at : at + per_line]) for at in range(0, len(numbers), per_line))
    body = textwrap.indent(",\n".join(rows), _INDENT)
    return f"static const {c_type(flat.dtype)} {name}[{flat.size}] = {{\n{body}\n}};"
