"""What the reader of one layer works with: its settings, its arguments and its weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.formats.importer import (
    Call,
    DeclinedError,
    OperatorTable,
    Results,
    from_front,
    require,
)
from requant.formats.keras.settings import Settings, as_list
from requant.ir import Array, DType, Shape, Value
from requant.numerics.quantization import nudged_grid

DTYPES = {
    **dict.fromkeys(("bfloat16", "float16", "float32", "float64"), DType.FLOAT32),
    "bool": DType.BOOL,
    "uint8": DType.UINT8,
    "int8": DType.INT8,
    "int16": DType.INT16,
    "uint16": DType.INT32,
    "int32": DType.INT32,
    "int64": DType.INT64,
}


class TrainedRange(NamedTuple):
    """One pair of ends, or a pair for each channel."""

    low: Array
    high: Array
    bits: int
    is_narrow: bool


class LayerRanges(NamedTuple):
    kernel: TrainedRange | None = None
    before_activation: TrainedRange | None = None
    after_activation: TrainedRange | None = None


@dataclass(frozen=True)
class KerasCall(Call):
    """`settings` has the call's keywords too. There, and in `arguments`, a tensor is a `Value`."""

    settings: Settings
    arguments: Sequence[object]
    weights: Sequence[Array]
    is_keras_2: bool
    ranges: LayerRanges

    @property
    def x(self) -> Value:
        return self.tensor(0, "x", "inputs", "sequences")

    @property
    def real_x(self) -> Value:
        return self.cast(self.x, DType.FLOAT32)

    def argument(self, position: int, *names: str) -> object:
        by_position = position < len(self.arguments)
        return self.arguments[position] if by_position else self.settings.get(*names)

    def tensor(self, position: int, *names: str) -> Value:
        return self.as_value(self.argument(position, *names))

    def tensors(self, position: int, *names: str) -> list[Value]:
        return list(map(self.as_value, as_list(self.argument(position, *names))))

    def as_value(self, given: object) -> Value:
        if isinstance(given, Value):
            return given
        array = np.asarray(given)
        require(array.dtype.kind in "bif", "it lacks an operand")
        return self.b.constant(array, DType.INT32 if array.dtype.kind == "i" else None)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.emit(ops.Cast(dtype), x)

    def axis(self, rank: int, default: int = -1) -> int:
        return from_front(self.settings.integer("axis", "dim", default=default), rank)

    def axes(self, rank: int) -> tuple[int, ...]:
        axes = self.settings.integers("axis", default=-1)
        return tuple(sorted({from_front(axis, rank) for axis in axes}))

    def weight(self, index: int, shape: Shape) -> Array:
        """A length of -1 may be any."""
        require(index < len(self.weights), "some of its weights are missing")
        array = self.weights[index]
        fits = array.ndim == len(shape) and all(
            wanted in (-1, length) for wanted, length in zip(shape, array.shape, strict=True)
        )
        require(fits, f"its weights {list(array.shape)} do not fit its input or its settings")
        if array.dtype.kind != "f":
            raise DeclinedError("its weights are not float; save the model before quantizing it")
        return array.astype(np.float32, copy=False)

    def stored(self, array: Array, role: str) -> Value:
        return self.b.constant(array, name=f"{self.b.layer}/{role}")

    def kernel(self, array: Array) -> Value:
        return self.snapped(self.stored(array, "kernel"), self.ranges.kernel)

    def bias(self, index: int, channels: int) -> list[Value]:
        if not self.settings.flag("use_bias", default=True):
            return []
        return [self.stored(self.weight(index, (channels,)), "bias")]

    def snapped(self, x: Value, trained: TrainedRange | None) -> Value:
        if trained is None:
            return x
        low, high, bits, is_narrow = trained
        require(2 <= bits <= 16, f"it cannot have {bits} bits")
        require(np.isfinite(high - low).all() and (low <= high).all(), "its range is impossible")
        axis = x.rank - 1 if low.size > 1 else None
        if axis is not None:  # A depthwise kernel's are by multiplier, and repeat for each input.
            low, high = np.resize(low, x.shape[axis]), np.resize(high, x.shape[axis])
        return self.emit(ops.FakeQuant(*nudged_grid(low, high, bits, is_narrow, axis)), x)

    def dense(self, x: Value, kernel: Value, *bias: Value) -> Value:
        """Keras keeps a kernel as [in, out]."""
        return self.emit(ops.FullyConnected(x.rank != 2), x, self.transpose(kernel, (1, 0)), *bias)

    def affine(self, x: Value, gain: Array | float, offset: Array | float = 0) -> Value:
        if np.any(np.not_equal(gain, 1)):
            x = self.emit(ops.Mul(), x, gain)
        return self.emit(ops.Add(), x, offset) if np.any(offset) else x

    def along(self, op: ops.Normalization, x: Value, axes: Iterable[int]) -> Value:
        """Apply an operator that works along the last axis to some others, taken as one."""
        axes = tuple(axes)
        others = [axis for axis in range(x.rank) if axis not in axes]
        moved = self.transpose(x, (*others, *axes))
        y = self.emit(op, self.reshape(moved, (*moved.shape[: len(others)], -1)))
        return self.transpose(self.reshape(y, moved.shape), np.argsort((*others, *axes)).tolist())


Reader = Callable[[KerasCall], Results]
READERS = OperatorTable[Reader]()
reads = READERS.reads
