"""Buffers, and the layouts in which kernels want to find their codes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Self

import numpy as np

from requant.backends.llvm.kernels import U8, Axis, Element
from requant.ir import Array, DType, Shape
from requant.numerics.windows import NO_PADDING, Pair
from requant.ops import Span
from requant.prims.bounds import Interval

ALIGNMENT = 64


def round_to_lines(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_zeros(size: int) -> Array:
    spacious = np.zeros(size + ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % ALIGNMENT
    return spacious[start : start + size]


def aligned(data: Array) -> Array:
    """These bytes, moved if they must be."""
    if data.ctypes.data % ALIGNMENT == 0:
        return data
    moved = aligned_zeros(data.size)
    moved[:] = data
    return moved


WORD = 4
"""Bytes. Products read data a word at a time, so each buffer of the arena ends in a spare one."""


class Space(Enum):
    INPUT = "input"
    OUTPUT = "output"
    CONSTANT = "constant"
    ARENA = "arena"


@dataclass(frozen=True)
class Layout:
    """How codes are held: as `element`, less `zero`; a picture perhaps inside a frame of `fill`.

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
    """An input's or an output's name is its port's."""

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
    def view(self) -> "View":
        """All of it but the frame."""
        padded = self.padded_shape
        strides = tuple(math.prod(padded[axis + 1 :]) for axis in range(len(padded)))
        (top, _), (left, _) = self.layout.halo
        offset = top * strides[1] + left * strides[2] if self.layout.has_halo else 0
        return View(self, offset, tuple(map(Axis, self.shape, strides)))

    @property
    def halo_strips(self) -> list["View"]:
        """Strips that cover the frame, and perhaps a little of what lies inside it."""
        if not self.layout.has_halo:
            return []
        first, (pictures, rows, columns, _) = self.view.offset, self.view.axes
        row = columns.length * columns.stride
        beyond = first + (rows.length - 1) * rows.stride + row
        longer_end = max(first, pictures.stride - beyond)
        ends = pictures, Axis(2, pictures.stride - longer_end), Axis(longer_end, 1)
        between_rows = pictures, Axis(rows.length - 1, rows.stride), Axis(rows.stride - row, 1)
        strips = View(self, 0, ends), View(self, first + row, between_rows)
        return [strip for strip in strips if 0 not in strip.shape]


@dataclass(frozen=True)
class View:
    buffer: Buffer
    offset: int
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def layout(self) -> Layout:
        return self.buffer.layout

    @property
    def is_dense(self) -> bool:
        return [axis.stride for axis in merge(self.axes)] in ([], [1])

    def with_axes(self, axes: Iterable[Axis], moved: int = 0) -> "View":
        return View(self.buffer, self.offset + moved, tuple(axes))

    def transposed(self, order: Sequence[int]) -> "View":
        return self.with_axes(self.axes[axis] for axis in order)

    def sliced(self, spans: Sequence[Span]) -> "View":
        ranges = [span.indices(axis.length) for span, axis in zip(spans, self.axes, strict=True)]
        pairs = list(zip(ranges, self.axes, strict=True))
        axes = (Axis(len(taken), axis.stride * taken.step) for taken, axis in pairs)
        return self.with_axes(axes, sum(taken.start * axis.stride for taken, axis in pairs))

    def broadcast(self, shape: Shape) -> "View":
        axes = (Axis(1, 0),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(shape, axes, strict=True)
        return self.with_axes(axis if axis.length == n else Axis(n, 0) for n, axis in pairs)

    def reshaped(self, shape: Shape) -> "View | None":
        """None where the elements would have to move."""
        runs, axes = list(merge(self.axes)), []
        for length in reversed(shape):
            if length == 1:
                axes.append(Axis(1, 0))
                continue
            run = runs.pop()
            if run.length % length:
                return None
            axes.append(Axis(length, run.stride))
            if run.length > length:
                runs.append(Axis(run.length // length, run.stride * length))
        return self.with_axes(reversed(axes))

    def split(self, shape: Shape) -> "View":
        """`reshaped`, for a dense view or a shape that only splits axes, where it cannot fail."""
        view = self.reshaped(shape)
        assert view is not None, (self, shape)
        return view


def merge(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The fewest axes that visit the same elements in the same order."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].stride == axis.length * axis.stride:
            merged[-1] = Axis(merged[-1].length * axis.length, axis.stride)
        elif axis.length != 1:
            merged.append(axis)
    return tuple(merged)


def reach(axes: Iterable[Axis]) -> Interval:
    """The lowest and highest offset that `axes` visit."""
    spans = [(length - 1) * stride for length, stride in axes]
    return Interval(sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans))


def constant(name: str, data: Array) -> View:
    layout = Layout(U8 if data.dtype == np.bool_ else data.dtype)
    return Buffer(name, Space.CONSTANT, data.shape, layout, np.asarray(data, order="C")).view
