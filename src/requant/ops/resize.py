"""Resizing the height and width of a picture."""

from dataclasses import dataclass

import numpy as np

from requant.ir import Array, Op, Shape, expect
from requant.numerics.rounding import round_half_away
from requant.numerics.windows import Pair
from requant.ops.shapes import check_picture


@dataclass(frozen=True)
class Resize(Op):
    """With neither flag, coordinates are asymmetric: output pixel i reads at i * in / out."""

    size: Pair
    align_corners: bool = False
    half_pixel: bool = False

    def shape(self, x: Shape) -> Shape:
        check_picture(x)
        expect(min(self.size) >= 1, f"the size {list(self.size)} is impossible")
        return (x[0], *self.size, x[3])

    def positions(self, length: int, resized: int) -> Array:
        """Where each output pixel falls along an axis of the input, in the kernels' float32."""
        corners = self.align_corners and resized > 1
        step = np.float32(length - corners) / np.float32(resized - corners)
        return (np.arange(resized, dtype=np.float32) + np.float32(self.half_pixel / 2)) * step


class ResizeNearest(Resize):
    def sources(self, length: int, resized: int) -> Array:
        """The input pixel that each output pixel copies, along one axis."""
        positions = self.positions(length, resized)
        nearest = round_half_away(positions) if self.align_corners else np.floor(positions)
        return np.asarray(np.minimum(nearest, length - 1), np.int32)

    def evaluate(self, x: Array) -> Array:
        for axis, resized in zip((1, 2), self.size, strict=True):
            x = x.take(self.sources(x.shape[axis], resized), axis)
        return x


class ResizeBilinear(Resize):
    def evaluate(self, x: Array) -> Array:
        for axis, resized in zip((1, 2), self.size, strict=True):
            last = x.shape[axis] - 1
            centres = self.positions(last + 1, resized) - np.float32(self.half_pixel / 2)
            centres = np.clip(centres, 0, last)
            below = centres.astype(np.int32)
            share = (centres - np.floor(centres)).reshape(-1, *[1] * (3 - axis))
            above = np.minimum(below + 1, last)
            x = x.take(below, axis) * (1 - share) + x.take(above, axis) * share
        return x
