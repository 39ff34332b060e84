"""Operators that pool windows, collapse axes, or normalize along one."""

from dataclasses import dataclass

import numpy as np

from requant.ir import Array, DType, Op, Shape, expect
from requant.ops import shapes
from requant.ops.pointwise import Activated
from requant.ops.shapes import AlongAxis, check_axes


@dataclass(frozen=True)
class Pool(Activated, shapes.Windowed):
    def shape(self, x: Shape) -> Shape:
        return shapes.pool(self.window, x)


class MaxPool(Pool):
    def evaluate(self, x: Array) -> Array:
        return self.activation.evaluate(self.window.maximum(x))


class AveragePool(Pool):
    def evaluate(self, x: Array) -> Array:
        counts = self.window.counts((x.shape[1], x.shape[2])).astype(x.dtype)
        return self.activation.evaluate(self.window.total(x) / counts)


@dataclass(frozen=True)
class Reduction(Op):
    axes: tuple[int, ...]
    keep_dims: bool = False

    def shape(self, x: Shape) -> Shape:
        check_axes(x, *self.axes)
        expect(all(x[axis] for axis in self.axes), "there is nothing to reduce")
        if self.keep_dims:
            return tuple(1 if axis in self.axes else length for axis, length in enumerate(x))
        return tuple(length for axis, length in enumerate(x) if axis not in self.axes)


class Mean(Reduction):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.mean(self.axes, keepdims=self.keep_dims), x.dtype)


class Sum(Reduction):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.sum(self.axes, keepdims=self.keep_dims), x.dtype)


class ReduceMin(Reduction):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.min(self.axes, keepdims=self.keep_dims))


class ReduceMax(Reduction):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.max(self.axes, keepdims=self.keep_dims))


@dataclass(frozen=True)
class ArgExtreme(AlongAxis):
    """The index of the first extreme value along `axis`, which is dropped."""

    index_type: DType = DType.INT32

    def shape(self, x: Shape) -> Shape:
        return Reduction((self.axis,)).shape(x)

    def dtype(self, *operands: DType) -> DType:
        return self.index_type


class ArgMin(ArgExtreme):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.argmin(self.axis), self.index_type.numpy)


class ArgMax(ArgExtreme):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.argmax(self.axis), self.index_type.numpy)


@dataclass(frozen=True)
class TopK(Op):
    """The indices of the largest values along the last axis, in order. The first of equals leads.

    The values themselves are a gather.
    """

    count: int

    def shape(self, x: Shape) -> Shape:
        expect(
            x and 0 < self.count <= x[-1], f"the input does not have {self.count} values to rank"
        )
        return (*x[:-1], self.count)

    def dtype(self, *operands: DType) -> DType:
        return DType.INT32

    def evaluate(self, x: Array) -> Array:
        from_end = np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        return np.asarray(x.shape[-1] - 1 - from_end[..., : self.count], np.int32)


class Normalization(Op):
    def shape(self, x: Shape) -> Shape:
        expect(x and x[-1], "the input needs a last axis to normalize along")
        return x


@dataclass(frozen=True)
class Softmax(Normalization):
    beta: float = 1.0

    def evaluate(self, x: Array) -> Array:
        powers = np.exp(np.float32(self.beta) * (x - x.max(-1, keepdims=True)))
        return np.asarray(powers / powers.sum(-1, keepdims=True))


class LogSoftmax(Normalization):
    def evaluate(self, x: Array) -> Array:
        shifted = x - x.max(-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


class L2Normalize(Normalization):
    def evaluate(self, x: Array) -> Array:
        norm = np.sqrt(np.square(x).sum(-1, keepdims=True))
        return np.asarray(x / np.maximum(norm, np.float32(1e-6)))
