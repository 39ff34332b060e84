"""How a simulated operator reads its inputs, and hands back its results."""

import math
from collections.abc import Sequence

import numpy as np

from requant.ir import Array, DType, Op, Shape, ShapeError, expect
from requant.numerics.windows import Pair, Window
from requant.targets.hexagon.graph import RANK, Operation, Padding
from requant.targets.hexagon.ranges import Range

Results = Sequence[Array | Range]
"""A range stands for two results, its minimum and its maximum."""


class Operands:
    """A node's inputs, taken one by one in the library's order."""

    def __init__(self, node: Operation, arrays: Sequence[Array]) -> None:
        self.node = node
        self._arrays = list(reversed(arrays))

    @property
    def left(self) -> int:
        return len(self._arrays)

    @property
    def result_shape(self) -> Shape:
        return self.node.outputs[0].shape

    def array(self, dtype: DType | None = None) -> Array:
        expect(self._arrays, "it has too few inputs")
        array = self._arrays.pop()
        if dtype is not None and array.dtype != dtype.numpy:
            position = len(self.node.inputs) - self.left - 1
            raise ShapeError(f"input {position} is {array.dtype}, and must be {dtype}")
        return array

    def codes(self) -> Array:
        return self.array(DType.UINT8)

    def integers(self) -> tuple[int, ...]:
        return tuple(self.array(DType.INT32).ravel().tolist())

    def integer(self) -> int:
        return int(self.array(DType.INT32).item())

    def axis(self) -> int:
        return range(RANK)[self.integer()]

    def pairs(self) -> tuple[Pair, ...]:
        flat = self.integers()
        return tuple(zip(flat[::2], flat[1::2], strict=True))

    def real(self) -> float:
        value = float(self.array(DType.FLOAT32).item())
        expect(math.isfinite(value), "an input is not finite")
        return value

    def range(self) -> Range:
        low, high = self.real(), self.real()
        expect(low <= high, f"a range runs backwards, from {low} to {high}")
        return Range(low, high)

    def extent(self) -> Pair:
        """A stride or a pool's window: a tensor whose shape is the value."""
        _, height, width, _ = self.array().shape
        return height, width

    def window(self, kernel: Shape, stride: Pair, x: Array) -> Window:
        window = Window((kernel[0], kernel[1]), stride)
        padding = self.node.padding
        expect(padding in (Padding.SAME, Padding.VALID), "its padding must be SAME or VALID")
        return window.same((x.shape[1], x.shape[2])) if padding is Padding.SAME else window

    def apply(self, op: Op, *arrays: Array) -> Array:
        """`op`'s NumPy meaning, once its result is known to be the one that the node declares."""
        shape = op.shape(*(array.shape for array in arrays))
        fits = math.prod(shape) == math.prod(self.result_shape)
        expect(fits, f"it gives {list(shape)}, and declares {list(self.result_shape)}")
        return np.asarray(op.evaluate(*arrays))
