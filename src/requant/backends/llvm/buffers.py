"""Buffers, and the layouts in which kernels want to find their codes."""

import math
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Self

import numpy as np

from requant.backends.llvm.kernels import U8, Element, Strip
from requant.ir import Array, DType, Shape
from requant.numerics.windows import NO_PADDING, Pair
from requant.ops import Span
from requant.plan.views import Axis, View

ALIGNMENT = 64
"""Bytes. Memory starts on a cache line, so that no vector straddles two without need."""

WORD = 4
"""Bytes. Products read data a word at a time, so each buffer of the arena ends in a spare one."""


class Space(Enum):
    INPUT = "input"
    OUTPUT = "output"
    CONSTANT = "constant"
    ARENA = "arena"
    STATE = "state"
    """It lasts from one sample to the next."""


@dataclass(frozen=True)
class Layout:
    """How codes are held: as `element`, less `zero`; a picture perhaps inside a halo of `fill`.

    A convolution then finds its data widened, centred and padded, and its loop tests nothing.
    """

    element: Element
    zero: int = 0
    halo: tuple[Pair, Pair] = NO_PADDING
    fill: int = 0

    @classmethod
    def plain(cls, dtype: DType) -> Self:
        return cls(U8 if dtype is DType.BOOL else dtype.numpy)

    @property
    def has_halo(self) -> bool:
        return self.halo != NO_PADDING

    def merged(self, other: Self) -> Self | None:
        """The smallest layout that serves as both, if there is one."""
        if (self.element, self.zero) != (other.element, other.zero):
            return None
        if not (self.has_halo and other.has_halo):
            return other if other.has_halo else self
        (top, bottom), (left, right) = np.maximum(self.halo, other.halo).tolist()
        widened = replace(self, halo=((top, bottom), (left, right)))
        return widened if self.fill == other.fill else None


@dataclass(frozen=True, eq=False)
class Buffer:
    """An input's, an output's or a state's name is its port's."""

    name: str
    space: Space
    shape: Shape
    layout: Layout
    data: Array | None = field(default=None, repr=False)

    @property
    def padded_shape(self) -> Shape:
        if not self.layout.has_halo:
            return self.shape
        (batch, height, width, channels), (rows, columns) = self.shape, self.layout.halo
        return (batch, height + sum(rows), width + sum(columns), channels)

    @property
    def nbytes(self) -> int:
        spare = WORD if self.space is Space.ARENA else 0
        return math.prod(self.padded_shape) * self.layout.element.itemsize + spare

    @property
    def view(self) -> "BufferView":
        """All of it but the halo."""
        whole = BufferView.dense(self, self.padded_shape)
        if not self.layout.has_halo:
            return whole
        (_, height, width, _), ((top, _), (left, _)) = self.shape, self.layout.halo
        return whole.sliced([Span(), Span(top, top + height), Span(left, left + width), Span()])

    @property
    def halo_strips(self) -> tuple[Strip, ...]:
        """Strips that cover the halo, and perhaps a little of what lies inside it."""
        first, (pictures, rows, columns, _) = self.view.offset, self.view.axes
        row = columns.length * columns.stride
        beyond = first + (rows.length - 1) * rows.stride + row
        longer_end = max(first, pictures.stride - beyond)
        ends = pictures, Axis(2, pictures.stride - longer_end), Axis(longer_end, 1)
        between_rows = pictures, Axis(rows.length - 1, rows.stride), Axis(rows.stride - row, 1)
        strips = Strip(0, ends), Strip(first + row, between_rows)
        return tuple(strip for strip in strips if all(axis.length for axis in strip.axes))


class BufferView(View[Buffer]):
    @property
    def layout(self) -> Layout:
        return self.buffer.layout


def constant(name: str, data: Array) -> BufferView:
    layout = Layout(U8 if data.dtype == np.bool_ else data.dtype)
    return Buffer(name, Space.CONSTANT, data.shape, layout, np.asarray(data, order="C")).view


def aligned_zeros(size: int) -> Array:
    spacious = np.zeros(size + ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % ALIGNMENT
    return spacious[start : start + size]
