"""One node being read: its attributes and its operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.formats.folding import FoldingBuilder, from_front
from requant.formats.graphdef.parser import DeclinedError, SourceNode
from requant.ir import Array, Op, Value, expect


@dataclass(frozen=True)
class Call:
    node: SourceNode
    operands: Sequence[Value]
    b: FoldingBuilder

    def __getitem__(self, index: int) -> Value:
        expect(-len(self.operands) <= index < len(self.operands), "an operand is missing")
        return self.operands[index]

    def constant(self, index: int, role: str) -> Array:
        if not self[index].is_constant:
            raise DeclinedError(f"its {role} is not constant")
        return self[index].array

    def integers(self, index: int, role: str) -> tuple[int, ...]:
        return tuple(map(int, self.constant(index, role).ravel()))

    def pairs(self, index: int, role: str) -> tuple[tuple[int, int], ...]:
        flat = self.integers(index, role)
        return tuple(zip(flat[::2], flat[1::2], strict=True))

    def axis(self, index: int, rank: int) -> int:
        (axis,) = self.integers(index, "axis")
        return from_front(axis, rank)

    def scalar(self, number: float, like: Value) -> Value:
        return self.b.constant(np.array(number), like.dtype)

    def add(self, op: Op, *inputs: Value) -> Value:
        """A FakeQuant is never folded: its range is a fact about the model."""
        (result,) = (self.b.add_many if isinstance(op, ops.FakeQuant) else self.b.fold)(op, *inputs)
        return result

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.add(ops.Reshape(tuple(shape)), x)


Reader = Callable[[Call], Value | Sequence[Value]]
READERS: dict[str, Reader] = {}


def reads(*names: str) -> Callable[[Reader], Reader]:
    def enter(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(names, reader))
        return reader

    return enter
