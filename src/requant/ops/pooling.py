"""Pools. Padding takes no part in them: it is neither compared nor counted."""

from dataclasses import dataclass

from requant.ir import Array, Op, Shape
from requant.numerics.windows import Window
from requant.ops import shapes
from requant.ops.pointwise import UNCLAMPED, Clamp


@dataclass(frozen=True)
class Pool(Op):
    window: Window
    activation: Clamp = UNCLAMPED

    def shape(self, x: Shape) -> Shape:
        return shapes.pool(self.window, x)


class MaxPool(Pool):
    def evaluate(self, x: Array) -> Array:
        return self.activation.evaluate(self.window.maximum(x))


class AveragePool(Pool):
    def evaluate(self, x: Array) -> Array:
        counts = self.window.counts((x.shape[1], x.shape[2])).astype(x.dtype)
        return self.activation.evaluate(self.window.total(x) / counts)
