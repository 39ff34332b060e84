"""What the readers of operator graphs share: folding constants as they read, within limits."""

from collections.abc import Iterable

import numpy as np

from requant.ir import Builder, DType, Op, Shape, TensorType, Value, expect
from requant.passes.constants import fold
from requant.support.errors import ModelError
from requant.support.limits import MAX_FILE_BYTES


class FoldingBuilder(Builder):
    """A builder that can compute at once whatever depends only on constants."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        super().__init__(reserved)
        self._folded_bytes = 0

    def allot(self, dtype: DType, shape: Shape) -> None:
        """Call this before making a constant whose size the file dictates."""
        type = TensorType(dtype, shape)
        if flaw := type.flaw():
            raise ModelError(f"{self.layer}: {flaw}.\nExport the model again.")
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

    def rename(self, value: Value, name: str) -> Value:
        """Give a value that was just made the name that the file has for it, if that is free."""
        if name in self._taken:
            return self.current(value)
        self._taken.add(name)
        return self.relabel(value, name=name)


def from_front(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"the axis {axis} does not fit rank {rank}")
    return axis % rank
