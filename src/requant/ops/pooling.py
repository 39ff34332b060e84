"""Pools. Padding takes no part in them: it is neither compared nor counted."""

from dataclasses import dataclass

from requant.ir import Array, Shape
from requant.ops import shapes
from requant.ops.pointwise import Activated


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
