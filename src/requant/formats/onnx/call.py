"""What the reader of one operator works with: the node's operands and attributes, and a builder."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from onnx import AttributeProto, NodeProto, helper

from requant import ops
from requant.formats.folding import FoldingBuilder, from_front
from requant.formats.onnx.tensors import Declined, Element, TensorStore
from requant.ir import Array, DType, Op, Shape, Value, expect
from requant.passes.layout import reshaped, stored_weights, transposed

FLOATS = frozenset({DType.FLOAT32})
NUMBERS = FLOATS | {DType.INT32, DType.INT64}
ANY_TYPE = frozenset(DType)


class OnnxBuilder(FoldingBuilder):
    def __init__(self, reserved: Iterable[str]) -> None:
        super().__init__(reserved)
        self.elements: dict[Value, Element] = {}
        """The file's own type of each value that may be narrower than the type holding it."""

    def element(self, value: Value) -> Element:
        return self.elements.get(value) or Element(value.dtype, value.dtype.bits)

    def _succeed(self, old: Value, new: Value) -> None:
        if old in self.elements:
            self.elements[new] = self.elements[old]
        super()._succeed(old, new)


@dataclass(frozen=True)
class Call:
    """One node. An operand that is left out is None."""

    node: NodeProto
    opset: int
    operands: Sequence[Value | None]
    b: OnnxBuilder
    tensors: TensorStore

    @property
    def kind(self) -> str:
        return self.node.op_type

    @property
    def x(self) -> Value:
        return self.operand(0)

    @property
    def all_operands(self) -> list[Value]:
        return [self.operand(index) for index in range(len(self.operands))]

    def optional(self, index: int) -> Value | None:
        return self.operands[index] if index < len(self.operands) else None

    def operand(self, index: int) -> Value:
        value = self.optional(index)
        expect(value, f"its input {index} is missing")
        assert value is not None
        return value

    def constant(self, index: int) -> Array:
        value = self.operand(index)
        data = known_values(value)
        if data is None:
            raise Declined(f"its input {self.node.input[index]} must be constant")
        return data

    def attribute(self, name: str, default: Any = None) -> Any:
        """Its type is as the operator's schema says, which was checked."""
        for each in self.node.attribute:
            if each.name == name:
                value = helper.get_attribute_value(each)
                is_text = each.type == AttributeProto.STRING
                return value.decode(errors="replace") if is_text else value
        return default

    def setting(self, name: str, index: int) -> list[Any] | None:
        """A list that old opsets give as the attribute `name`, and new ones as an operand."""
        value = self.constant(index) if self.optional(index) else self.attribute(name)
        return None if value is None else list(np.ravel(value).tolist())

    def integers(self, name: str, index: int) -> list[int] | None:
        values = self.setting(name, index)
        return None if values is None else [int(value) for value in values]

    def choice(self, name: str, default: str, supported: Collection[str]) -> str:
        value: str = self.attribute(name, default)
        if value not in supported:
            raise Declined(f"its {name} {value!r} is not supported")
        return value

    def axis(self, default: int, rank: int | None = None) -> int:
        """The attribute `axis`, counted from the front."""
        return from_front(self.attribute("axis", default), self.x.rank if rank is None else rank)

    def emit(self, op: Op, *operands: Value | npt.ArrayLike) -> Value:
        """Apply `op`. Numbers and arrays become constants of the type of the first value."""
        dtype = next(each.dtype for each in operands if isinstance(each, Value))
        values = [x if isinstance(x, Value) else self.b.constant(x, dtype) for x in operands]
        (result,) = self.b.fold(op, *values)
        return result

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(order)
        ops.Transpose(order).shape(x.shape)  # refuses an order that does not fit
        return transposed(self.b, x, order)

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        return reshaped(self.b, x, tuple(shape))

    def scaled(self, x: Value, factor: npt.ArrayLike, offset: npt.ArrayLike = 0) -> Value:
        """x * factor + offset, without the steps that do nothing."""
        if np.any(np.not_equal(factor, 1)):
            x = self.emit(ops.Mul(), x, factor)
        return self.emit(ops.Add(), x, offset) if np.any(offset) else x

    def cut(self, x: Value, axis: int, span: ops.Span) -> Value:
        spans = tuple(span if each == axis else ops.Span() for each in range(x.rank))
        return self.emit(ops.Slice(spans), x)

    def pick(self, x: Value, axis: int, indices: npt.ArrayLike) -> Value:
        return self.emit(ops.Gather(axis), x, self.b.constant(indices, DType.INT32))

    def filled(self, shape: Shape, value: npt.ArrayLike, dtype: DType) -> Value:
        self.b.allot(dtype, shape)
        return self.b.constant(np.full(shape, value, dtype.numpy))


def known_values(value: Value) -> Array | None:
    """The values of a constant, on its trained grid if it has one."""
    stored = stored_weights(value)
    if stored is None:
        return None
    return np.asarray(value.producer.op.evaluate(stored.array)) if value.producer else stored.array


def known_number(value: Value) -> float | None:
    data = known_values(value) if value.type.size == 1 else None
    return None if data is None else data.item()


Read = Callable[[Call], Value | Sequence[Value]]


class Reader(NamedTuple):
    read: Read
    types: frozenset[DType]
    """What the first operand may be, unless everything is constant."""


READERS: dict[str, Reader] = {}


def reads(*kinds: str, types: frozenset[DType] = FLOATS) -> Callable[[Read], Read]:
    """Declare the reader of some operators. It returns the values of the node's outputs."""

    def enter(read: Read) -> Read:
        assert READERS.keys().isdisjoint(kinds), f"read twice: {kinds}"
        READERS.update(dict.fromkeys(kinds, Reader(read, types)))
        return read

    return enter
