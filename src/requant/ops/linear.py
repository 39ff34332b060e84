"""Convolutions and matrix products. Pictures are NHWC, and weights lie as in TFLite."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from requant.ir import Array, Op, Shape, expect
from requant.numerics.windows import Pair
from requant.ops import shapes
from requant.ops.pointwise import UNCLAMPED, Activated, Clamp


@dataclass(frozen=True)
class Weighted(Activated):
    """Operands are data, weights and an optional bias. The result's last axis is its channels."""

    activation: Clamp = field(default=UNCLAMPED, kw_only=True)

    channel_axis: ClassVar[int] = 0
    """The axis of the weights that runs over output channels."""

    def product(self, x: Array, weights: Array) -> Array:
        raise NotImplementedError

    def evaluate(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        total = self.product(x, weights)
        return self.activation.evaluate(total if bias is None else total + bias)


@dataclass(frozen=True)
class Convolution(shapes.Windowed, Weighted):
    pass


class Conv2D(Convolution):
    """Weights are [out, height, width, in / groups]."""

    def shape(self, x: Shape, weights: Shape, bias: Shape | None = None) -> Shape:
        return shapes.convolution(self.window, x, weights, bias)

    def product(self, x: Array, weights: Array) -> Array:
        return self.window.convolve(x, weights)


class DepthwiseConv2D(Convolution):
    """Weights are [1, height, width, in * multiplier]."""

    channel_axis = 3

    def shape(self, x: Shape, weights: Shape, bias: Shape | None = None) -> Shape:
        return shapes.depthwise_convolution(self.window, x, weights, bias)

    def product(self, x: Array, weights: Array) -> Array:
        return self.window.convolve_depthwise(x, weights)


@dataclass(frozen=True)
class TransposeConv2D(Convolution):
    """Weights are [out, height, width, in]. `window` slides over the output, which has `size`."""

    size: Pair

    def shape(self, x: Shape, weights: Shape, bias: Shape | None = None) -> Shape:
        return shapes.transposed_convolution(self.window, self.size, x, weights, bias)

    def product(self, x: Array, weights: Array) -> Array:
        return self.window.convolve_transposed(x, weights, self.size)


@dataclass(frozen=True)
class FullyConnected(Weighted):
    """Weights are [out, in]. Without `keep_dims`, the data is first flattened to rows of `in`."""

    keep_dims: bool = False

    def shape(self, x: Shape, weights: Shape, bias: Shape | None = None) -> Shape:
        expect(len(weights) == 2 and min(weights) >= 1, "the weights must be a matrix")
        channels, depth = weights
        shapes.check_bias(bias, channels)
        rows, rest = divmod(math.prod(x), depth)
        fits = x[-1:] == (depth,) if self.keep_dims else rest == 0
        expect(fits, f"the input does not divide into rows of {depth}")
        return (*x[:-1], channels) if self.keep_dims else (rows, channels)

    def product(self, x: Array, weights: Array) -> Array:
        return np.asarray((x if self.keep_dims else x.reshape(-1, weights.shape[1])) @ weights.T)


@dataclass(frozen=True)
class BatchMatMul(Op):
    """A matrix product over the last two axes. The others broadcast."""

    transpose_a: bool = False
    transpose_b: bool = False

    def shape(self, a: Shape, b: Shape) -> Shape:
        def oriented(shape: Shape, transposed: bool) -> Shape:
            return (*shape[:-2], *shape[-2:][::-1]) if transposed else shape

        return shapes.matrix_product(oriented(a, self.transpose_a), oriented(b, self.transpose_b))

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray((a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b))
