"""Operators that change how values are stored."""

from dataclasses import dataclass

import numpy as np

from requant.ir import Array, DType, Op, Quantization, Shape, expect


class Conversion(Op):
    def shape(self, x: Shape) -> Shape:
        return x


class Quantize(Conversion):
    """From float, or from other codes, to the codes of the result's type. Real values stay."""

    def evaluate(self, x: Array) -> Array:
        return x


class Dequantize(Conversion):
    def dtype(self, *operands: DType) -> DType:
        return DType.FLOAT32

    def evaluate(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class FakeQuant(Conversion):
    """Float values snapped to a trained grid: the signed codes `lowest` to `highest` of `grid`."""

    grid: Quantization
    lowest: int = -128
    highest: int = 127

    def shape(self, x: Shape) -> Shape:
        axis = self.grid.axis
        fits = axis is None or x[axis : axis + 1] == (len(self.grid.scales),)
        expect(fits, "the trained ranges do not fit the channels")
        return x

    def codes(self, x: Array) -> Array:
        return np.asarray(np.clip(self.grid.quantize(x, DType.INT16), self.lowest, self.highest))

    def evaluate(self, x: Array) -> Array:
        return self.grid.dequantize(self.codes(x))


@dataclass(frozen=True)
class Cast(Conversion):
    """C's conversion between plain types. It ignores scales."""

    to: DType

    def dtype(self, *operands: DType) -> DType:
        return self.to

    def evaluate(self, x: Array) -> Array:
        return x.astype(self.to.numpy)
