"""What the reader of one operator works with: its operands, and a builder that folds constants."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from requant import ops
from requant.ir import Array, Builder, DType, Node, Op, Shape, TensorType, Value, expect
from requant.numerics.windows import Pair
from requant.passes.layout import reshaped, transposed
from requant.passes.simplification import fold
from requant.support.errors import ModelError
from requant.support.limits import MAX_FILE_BYTES

ReaderT = TypeVar("ReaderT")

Results = Value | Sequence[Value]


class MalformedError(ModelError):
    """The file breaks its format's rules. The importer adds the place and a next step."""


class DeclinedError(Exception):
    """A node is sound, but no operator of ours means it. The argument is the reason."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise MalformedError(complaint)


def from_front(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"the axis {axis} does not fit rank {rank}")
    return axis % rank


class OperatorTable(dict[str, ReaderT]):
    """The reader of each operator, by the name that a format has for it."""

    def reads(self, *kinds: str) -> Callable[[ReaderT], ReaderT]:
        def enter(reader: ReaderT) -> ReaderT:
            assert self.keys().isdisjoint(kinds), f"read twice: {kinds}"
            self.update(dict.fromkeys(kinds, reader))
            return reader

        return enter

    def __missing__(self, kind: str) -> ReaderT:
        raise DeclinedError("requant has no such operator")


class ElementType(NamedTuple):
    """A file's element type: the type that holds it here, and its own width."""

    dtype: DType
    bits: int


class ImportBuilder(Builder):
    """A builder that can compute at once, within limits, whatever depends only on constants."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        super().__init__(reserved)
        self.elements: dict[Value, ElementType] = {}
        """The file's own type of each value that may be narrower than the type holding it."""
        self._folded_bytes = 0

    def element(self, value: Value) -> ElementType:
        return self.elements.get(value) or ElementType(value.dtype, value.dtype.bits)

    def allot(self, dtype: DType, shape: Shape) -> None:
        """Call this before making a constant whose size the file dictates."""
        type = TensorType(dtype, shape)
        if flaw := type.flaw():
            raise MalformedError(flaw)
        self._folded_bytes += type.nbytes
        if self._folded_bytes > MAX_FILE_BYTES:
            raise ModelError(f"{self.layer}: the model computes over 2 GB of constants. Split it.")

    def fold(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        """As `add_many`, but the results are constants where they can be known already."""
        results = self.add_many(op, *inputs)
        if not any(y.type.size for y in results):
            arrays = [np.zeros(y.shape, y.dtype.numpy) for y in results]
        elif all(x.is_constant for x in inputs):
            for y in results:
                self.allot(y.dtype, y.shape)
            arrays = fold(self.nodes[-1]) or []
        else:
            return results
        if not arrays:
            return results
        self.nodes.pop()
        return tuple(map(self.constant, arrays))

    def fold_from(self, first: int, is_wanted: Callable[[Node], bool]) -> None:
        """Fold some of the latest nodes. It suits a format that keeps its weights as stored."""
        for position in range(first, len(self.nodes)):
            node = self.nodes[position]
            if is_wanted(node) and (arrays := fold(node)):
                for value, data in zip(node.outputs, arrays, strict=True):
                    self.replace(value, Value(value.name, value.type, data=data))

    def rename(self, value: Value, name: str) -> Value:
        """Give a value that was just made the name that the file has for it, if that is free."""
        if name in self._taken:
            return self.current(value)
        self._taken.add(name)
        return self.relabel(value, name=name)

    def _succeed(self, old: Value, new: Value) -> None:
        if old in self.elements:
            self.elements[new] = self.elements[old]
        super()._succeed(old, new)


@dataclass(frozen=True)
class Call:
    """One node being read. A format adds its attributes. An operand that is left out is None."""

    kind: str
    operands: Sequence[Value | None]
    b: ImportBuilder

    @property
    def x(self) -> Value:
        return self.operand(0)

    @property
    def all_operands(self) -> list[Value]:
        return [self.operand(index) for index in range(len(self.operands))]

    def optional(self, index: int) -> Value | None:
        return self.operands[index] if 0 <= index < len(self.operands) else None

    def operand(self, index: int) -> Value:
        value = self.optional(index)
        if value is None:
            raise MalformedError(f"it lacks operand {index}")
        return value

    def operands_from(self, index: int) -> list[Value]:
        """Those that are given."""
        return [value for value in self.operands[index:] if value is not None]

    def constant(self, index: int, role: str = "operand") -> Array:
        if not self.operand(index).is_constant:
            raise DeclinedError(f"its {role} is not constant")
        return self.operand(index).array

    def integers(self, index: int, role: str = "operand") -> tuple[int, ...]:
        require(self.operand(index).dtype.is_integer, f"operand {index} must hold integers")
        return tuple(self.constant(index, role).ravel().tolist())

    def pairs(self, index: int, role: str = "operand") -> tuple[Pair, ...]:
        values = self.integers(index, role)
        require(len(values) % 2 == 0, f"operand {index} must hold pairs")
        return tuple(zip(values[0::2], values[1::2], strict=True))

    def axis_at(self, index: int, rank: int) -> int:
        """The axis that an operand names, counted from the front."""
        values = self.integers(index, "axis")
        require(len(values) == 1, f"operand {index} must hold one integer")
        return from_front(values[0], rank)

    def emit(self, op: Op, *operands: Value | npt.ArrayLike) -> Value:
        """Apply `op`. Numbers and arrays become constants of the type of the first value."""
        dtype = next((each.dtype for each in operands if isinstance(each, Value)), None)
        values = [x if isinstance(x, Value) else self.b.constant(x, dtype) for x in operands]
        (result,) = self.b.fold(op, *values)
        return result

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(order)
        ops.Transpose(order).shape(x.shape)  # refuses an order that does not fit
        return transposed(self.b, x, order)

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        return reshaped(self.b, x, tuple(shape))

    def cut(self, x: Value, axis: int, span: ops.Span) -> Value:
        return self.emit(ops.Slice.along(axis, span, x.rank), x)

    def pick(self, x: Value, axis: int, indices: npt.ArrayLike) -> Value:
        return self.emit(ops.Gather(axis), x, self.b.constant(indices, DType.INT32))

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        """Join them along a new axis."""
        rows = [self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
        return rows[0] if len(rows) == 1 else self.emit(ops.Concat(axis), *rows)

    def filled(self, shape: Shape, value: npt.ArrayLike, dtype: DType) -> Value:
        self.b.allot(dtype, shape)
        return self.b.constant(np.full(shape, value, dtype.numpy))
