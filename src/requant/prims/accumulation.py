"""Primitives that sum or compare many codes.

Sums wrap to the accumulator's type. Padding contributes nothing.
"""

from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from requant.ir import Array, DType, Op, Shape, expect
from requant.numerics.windows import Pair
from requant.ops import shapes


@dataclass(frozen=True)
class Product(Op):
    """Sums of (x - x_zero) * (weights - weight_zero), on 8- or 16-bit codes, plus any bias."""

    x_zero: int = field(default=0, kw_only=True)
    weight_zero: int = field(default=0, kw_only=True)
    accumulator: DType = field(default=DType.INT32, kw_only=True)

    def dtype(self, *operands: DType) -> DType:
        narrow = all(each.is_integer and each.bits <= 16 for each in operands[:2])
        expect(narrow, "the factors must be codes of at most 16 bits")
        expect(operands[2:] in ((), (self.accumulator,)), f"the bias must be {self.accumulator}")
        return self.accumulator

    def product(self, x: Array, weights: Array) -> Array:
        raise NotImplementedError

    def evaluate(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        # float64 holds a million products of 16-bit codes exactly, and multiplies far faster.
        centred = x.astype(np.float64) - self.x_zero, weights.astype(np.float64) - self.weight_zero
        total = self.product(*centred).astype(np.int64)
        return (total if bias is None else total + bias).astype(self.accumulator.numpy)


@dataclass(frozen=True)
class WindowProduct(shapes.Windowed, Product):
    """The convolutions."""


class Conv(WindowProduct):
    """Constant weights of [out, height, width, in / groups]. A dense layer is a 1x1 Conv."""

    def shape(self, x: Shape, weights: Shape, bias: Shape) -> Shape:
        return shapes.convolution(self.window, x, weights, bias)

    def product(self, x: Array, weights: Array) -> Array:
        return self.window.convolve(x, weights)


class DepthwiseConv(WindowProduct):
    """Constant weights of [1, height, width, in * multiplier]."""

    def shape(self, x: Shape, weights: Shape, bias: Shape) -> Shape:
        return shapes.depthwise_convolution(self.window, x, weights, bias)

    def product(self, x: Array, weights: Array) -> Array:
        return self.window.convolve_depthwise(x, weights)


@dataclass(frozen=True)
class TransposeConv(WindowProduct):
    """Constant weights of [out, height, width, in]."""

    size: Pair

    def shape(self, x: Shape, weights: Shape, bias: Shape) -> Shape:
        return shapes.transposed_convolution(self.window, self.size, x, weights, bias)

    def product(self, x: Array, weights: Array) -> Array:
        return self.window.convolve_transposed(x, weights, self.size)


class MatMul(Product):
    """[batch, rows, depth] times [batch, depth, columns]. Either may be computed."""

    def shape(self, a: Shape, b: Shape) -> Shape:
        expect(len(a) == len(b) == 3 and a[0] == b[0], "both need one batch axis, of one length")
        return shapes.matrix_product(a, b)

    def product(self, x: Array, weights: Array) -> Array:
        return np.asarray(x @ weights)


class WindowReduce(shapes.Windowed):
    """The pools."""

    def shape(self, x: Shape) -> Shape:
        return shapes.pool(self.window, x)


class WindowMax(WindowReduce):
    def evaluate(self, x: Array) -> Array:
        return self.window.maximum(x)


class WindowAverage(WindowReduce):
    """The mean of the codes themselves, zero point and all, with ties away from zero."""

    def evaluate(self, x: Array) -> Array:
        total = self.window.total(x.astype(np.int64))
        counts = self.window.counts((x.shape[1], x.shape[2]))
        return np.asarray(np.sign(total) * ((np.abs(total) + counts // 2) // counts), x.dtype)


class Fold(Enum):
    SUM = "sum"
    MIN = "min"
    MAX = "max"
    ARGMAX = "argmax"
    """The int32 index of the first largest value."""


@dataclass(frozen=True)
class Reduce(Op):
    """It leaves `axis` with length 1. A sum of float32 goes from the first value to the last."""

    fold: Fold
    axis: int

    def shape(self, x: Shape) -> Shape:
        shapes.check_axes(x, self.axis)
        expect(x[self.axis], "there is nothing to reduce")
        return shapes.with_length(x, self.axis, 1)

    def dtype(self, *operands: DType) -> DType:
        sums_floats = (self.fold, operands[0]) == (Fold.SUM, DType.FLOAT32)
        expect(operands[0].is_integer or sums_floats, "the operand must be an integer")
        return DType.INT32 if self.fold is Fold.ARGMAX else operands[0]

    def evaluate(self, x: Array) -> Array:
        if x.dtype.kind == "f":
            with np.errstate(all="ignore"):
                return x.cumsum(self.axis).take([-1], self.axis)
        folded = getattr(x, self.fold.value)(self.axis, keepdims=True)
        return np.asarray(folded.astype(self.dtype(DType.of(x)).numpy))
