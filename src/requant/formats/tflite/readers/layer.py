"""One operator of a file as a reader sees it, and the table of readers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from requant.formats.tflite.builtins import FUSED_ACTIVATIONS
from requant.formats.tflite.coherence import check_types
from requant.formats.tflite.schema import MalformedError, Table, only_if, require, tfl
from requant.ir import Array, Builder, Op, TensorType, Value
from requant.numerics.windows import Pair
from requant.ops import Clamp


@dataclass(frozen=True)
class Layer:
    """An optional operand that is left out is None."""

    b: Builder
    operator: Table
    operands: Sequence[Value | None]
    names: Sequence[str]
    types: Sequence[TensorType]
    """The results' names and types, as the file declares them."""

    def options(self, table: str) -> Table:
        kind = getattr(tfl, f"{table}OptionsT")
        stored = self.operator.builtinOptions
        return stored if isinstance(stored, kind) else kind()

    def activation(self, code: int) -> Clamp:
        only_if(0 <= code < len(FUSED_ACTIVATIONS))
        return FUSED_ACTIVATIONS[code]

    def operand(self, index: int) -> Value:
        value = self.operands[index] if index < len(self.operands) else None
        if value is None:
            raise MalformedError(f"it lacks operand {index}")
        return value

    def operands_from(self, index: int) -> list[Value]:
        return [value for value in self.operands[index:] if value is not None]

    def constant(self, index: int) -> Array:
        only_if(self.operand(index).is_constant)
        return self.operand(index).array

    def integers(self, index: int) -> tuple[int, ...]:
        require(self.operand(index).dtype.is_integer, f"operand {index} must hold integers")
        return tuple(self.constant(index).ravel().tolist())

    def integer(self, index: int) -> int:
        values = self.integers(index)
        require(len(values) == 1, f"operand {index} must hold one integer")
        return values[0]

    def pairs(self, index: int) -> tuple[Pair, ...]:
        values = self.integers(index)
        require(len(values) % 2 == 0, f"operand {index} must hold pairs")
        return tuple(zip(values[0::2], values[1::2], strict=True))

    def finish(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        """Apply the operator that gives the layer's results."""
        draft = Builder()  # so that the results' names stay free, should the layer be carried
        draft.layer = self.b.layer
        draft.add_many(op, *inputs, like=self.types)
        check_types(draft.nodes[0])
        return self.b.add_many(op, *inputs, like=self.types, names=self.names)

    def fold(self, data: Array) -> tuple[Value, ...]:
        """Let a constant be the layer's result."""
        (type,), (name,) = self.types, self.names
        return (self.b.constant(data, type.dtype, type.quantization, name=name),)


Results = Sequence[Value]
Reader = Callable[[Layer], Results]

READERS: dict[str, Reader] = {}
"""By the name of a builtin or custom operator."""


def reads(*names: str) -> Callable[[Reader], Reader]:
    def enter(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(names, reader))
        return reader

    return enter
