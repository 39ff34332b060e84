"""A typed layer over LLVM IR: vectors, indices, pointers, loops and functions.

Every index knows the interval that it lies in, and every pointer the reach of its argument, so a
load or store that might stray is caught while the code is written.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from requant.backends.llvm.buffers import ALIGNMENT
from requant.backends.llvm.kernels import I32, I64, Element
from requant.prims.bounds import CodeRange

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


INTEGER = ir.IntType(64)
ADDRESS = ir.PointerType()


@dataclass(frozen=True, slots=True)
class Index:
    """An integer that is known at run time only, and its bounds."""

    builder: Ir
    value: Ir
    bounds: CodeRange

    def __add__(self, other: "Offset") -> "Index":
        if isinstance(other, Index):
            (a, b), (c, d) = self.bounds, other.bounds
            return self._made(self.builder.add(self.value, other.value), a + c, b + d)
        if other == 0:
            return self
        return self._made(self.builder.add(self.value, INTEGER(other)), *self.bounds.moved(other))

    __radd__ = __add__

    def __mul__(self, factor: int) -> "Offset":
        if factor in (0, 1):
            return self if factor else 0
        product = self.builder.mul(self.value, INTEGER(factor))
        return self._made(product, *self.bounds.times(factor))

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        assert self.bounds.within(CodeRange(0, 2**32 - 1))
        # A narrow division by a constant is a cheap multiplication.
        narrow, by = self.builder.trunc(self.value, scalar_type(I32)), scalar_type(I32)(divisor)
        quotient = self.builder.zext(self.builder.udiv(narrow, by), INTEGER)
        rest = self.builder.sub(self.value, self.builder.mul(quotient, INTEGER(divisor)))
        most = self.bounds.high // divisor
        return self._made(quotient, 0, most), self._made(rest, 0, divisor - 1)

    def _made(self, value: Ir, *ends: int) -> "Index":
        return Index(self.builder, value, CodeRange.around(*ends))


Offset = Index | int


def at_most(offset: Offset, limit: int) -> Offset:
    if isinstance(offset, int):
        return min(offset, limit)
    if offset.bounds.high <= limit:
        return offset
    least = intrinsic(offset.builder, "llvm.smin.i64", INTEGER, offset.value, INTEGER(limit))
    return Index(offset.builder, least, CodeRange(min(offset.bounds.low, limit), limit))


@dataclass(frozen=True, slots=True)
class Pointer:
    builder: Ir
    base: Ir
    element: Element
    room: CodeRange
    """The offsets from `base` that are in reach, whatever the indices that led to it."""
    displacement: int = 0

    def __add__(self, offset: Offset) -> "Pointer":
        builder, element = self.builder, self.element
        if isinstance(offset, int):
            return Pointer(builder, self.base, element, self.room, self.displacement + offset)
        room = CodeRange(self.room.low - offset.bounds.low, self.room.high - offset.bounds.high)
        base = builder.gep(self.base, [offset.value], source_etype=scalar_type(element))
        return Pointer(builder, base, element, room, self.displacement)

    @property
    def length(self) -> int:
        """How many elements are in reach from here on."""
        return self.room.high + 1 - self.displacement

    def load(self, lanes: int, element: Element | None = None) -> Vector:
        """Consecutive elements; or the bytes from here on, taken as `element`s."""
        element = self.element if element is None else element
        address = self._address(lanes * element.itemsize // self.element.itemsize)
        value = self.builder.load(address, typ=vector_type(element, lanes), align=1)
        return Vector(self.builder, value, element)

    def prefetch(self) -> None:
        """Ask for this cache line. That reads nothing, so it may lie out of reach."""
        word = scalar_type(I32)
        operands = self._unchecked(), word(0), word(2), word(1)  # for reading, to level 2, as data
        intrinsic(self.builder, "llvm.prefetch.p0", ir.VoidType(), *operands)

    def store(self, vector: Vector) -> None:
        assert vector.element == self.element
        self.builder.store(vector.value, self._address(vector.lanes), align=1)

    def load_strided(self, lanes: int, stride: int) -> Vector:
        if stride == 1:
            return self.load(lanes)
        if stride == 0:
            return self.load(1).shuffle([0] * lanes)
        vector = Vector.full(self.builder, self.element, lanes).value
        for lane in range(lanes):
            address = (self + lane * stride)._address(1)
            scalar = self.builder.load(address, typ=scalar_type(self.element), align=1)
            vector = self.builder.insert_element(vector, scalar, INTEGER(lane))
        return Vector(self.builder, vector, self.element)

    def store_strided(self, vector: Vector, stride: int) -> None:
        if stride == 1:
            return self.store(vector)
        for lane in range(vector.lanes):
            scalar = self.builder.extract_element(vector.value, INTEGER(lane))
            self.builder.store(scalar, (self + lane * stride)._address(1), align=1)
        return None

    def gather(self, indices: Vector) -> Vector:
        """The elements at `indices`, modulo `length`, which is a power of two."""
        size, lanes = self.length, indices.lanes
        assert size & (size - 1) == 0
        masked = (indices & (size - 1)).value
        addresses = self.builder.gep(
            self._address(size), [masked], source_etype=scalar_type(self.element)
        )
        addresses.type = ir.VectorType(ADDRESS, lanes)  # llvmlite knows only scalar addresses
        unused = Vector.full(self.builder, self.element, lanes)
        everywhere = Vector.full(self.builder, BOOL, lanes, 1)
        name = f"llvm.masked.gather.{unused.suffix}.v{lanes}p0"
        operands = addresses, scalar_type(I32)(1), everywhere.value, unused.value
        return replace(unused, value=intrinsic(self.builder, name, unused.value.type, *operands))

    def _address(self, count: int) -> Ir:
        touched = CodeRange(self.displacement, self.displacement + count - 1)
        assert touched.within(self.room), f"{touched} may lie outside {self.room}"
        return self._unchecked()

    def _unchecked(self) -> Ir:
        if not self.displacement:
            return self.base
        index = INTEGER(self.displacement)
        return self.builder.gep(self.base, [index], source_etype=scalar_type(self.element))


class FunctionBuilder:
    """A function that is being written. It returns an int64, and takes those and addresses."""

    def __init__(self, name: str, parameters: Sequence[Ir]) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(INTEGER, parameters), name)
        function.attributes.add("nounwind")
        self.parameters = function.args
        self.builder = ir.IRBuilder(function.append_basic_block())

    def full(self, element: Element, lanes: int, number: int = 0) -> Vector:
        return Vector.full(self.builder, element, lanes, number)

    def pointer(self, address: Ir, element: Element, reach: CodeRange) -> Pointer:
        return Pointer(self.builder, address, element, reach)

    def on_stack(self, element: Element, count: int) -> Pointer:
        """Memory of the function's own."""
        with self.builder.goto_entry_block():
            address = self.builder.alloca(ir.ArrayType(scalar_type(element), count))
        address.type, address.align = ADDRESS, ALIGNMENT
        return self.pointer(address, element, CodeRange(0, count - 1))

    def listed_address(self, addresses: Ir, number: int) -> Ir:
        entry = self.builder.gep(addresses, [INTEGER(number)], source_etype=ADDRESS)
        return self.builder.load(entry, typ=ADDRESS)

    @contextmanager
    def loop(self, turns: int, carried: list[Vector] | None = None) -> Iterator[Offset]:
        """Run the block for each of 0..turns-1. Changes to `carried` last from turn to turn."""
        if turns == 1:
            yield 0
        else:
            with self.repeat(INTEGER(turns), carried) as counter:
                yield Index(self.builder, counter, CodeRange(0, turns - 1))

    @contextmanager
    def loops(self, turns: Sequence[int], carried: list[Vector]) -> Iterator[list[Offset]]:
        with ExitStack() as nest:
            yield [nest.enter_context(self.loop(each, carried)) for each in turns]

    @contextmanager
    def repeat(self, turns: Ir, carried: list[Vector] | None = None) -> Iterator[Ir]:
        """`loop`, for a number of turns that is known only at run time, and is at least 1."""
        builder, carried = self.builder, [] if carried is None else carried
        entry, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        initial = [INTEGER(0), *(each.value for each in carried)]
        counter, *phis = (builder.phi(value.type) for value in initial)
        carried[:] = (replace(old, value=phi) for old, phi in zip(carried, phis, strict=True))
        yield counter
        following = [builder.add(counter, INTEGER(1)), *(each.value for each in carried)]
        for phi, first, then in zip([counter, *phis], initial, following, strict=True):
            phi.add_incoming(first, entry)
            phi.add_incoming(then, builder.block)
        after = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", following[0], turns), body, after)
        builder.position_at_end(after)

    def index_or_fail(self, candidate: Vector, length: int) -> Index:
        """The one value of `candidate`. The function returns 1 unless it lies in 0..length-1."""
        value = self.builder.extract_element(candidate.to(I64).value, INTEGER(0))
        with self.builder.if_then(self.builder.icmp_unsigned(">=", value, INTEGER(length))):
            self.builder.ret(INTEGER(1))
        return Index(self.builder, value, CodeRange(0, length - 1))

    def finish(self) -> str:
        """The module's text, with the function returning 0."""
        self.builder.ret(INTEGER(0))
        return str(self.module)
