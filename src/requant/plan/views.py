"""Strided views. Most data movement is a change of view, and copies nothing."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

from requant import ops
from requant.ir import Node, Shape
from requant.ops import Span
from requant.prims.bounds import CodeRange

BufferT = TypeVar("BufferT")
"""Whatever a back end takes for a piece of memory."""


class Axis(NamedTuple):
    """Strides and offsets count elements."""

    length: int
    stride: int


@dataclass(frozen=True)
class View(Generic[BufferT]):
    buffer: BufferT
    offset: int
    axes: tuple[Axis, ...]

    @classmethod
    def dense(cls, buffer: BufferT, shape: Shape) -> Self:
        strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(buffer, 0, tuple(map(Axis, shape, strides)))

    @property
    def shape(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def is_dense(self) -> bool:
        return [axis.stride for axis in merge(self.axes)] in ([], [1])

    def with_axes(self, axes: Iterable[Axis], moved: int = 0) -> Self:
        return type(self)(self.buffer, self.offset + moved, tuple(axes))

    def transposed(self, order: Sequence[int]) -> Self:
        return self.with_axes(self.axes[axis] for axis in order)

    def sliced(self, spans: Sequence[Span]) -> Self:
        ranges = [span.indices(axis.length) for span, axis in zip(spans, self.axes, strict=True)]
        pairs = list(zip(ranges, self.axes, strict=True))
        axes = (Axis(len(taken), axis.stride * taken.step) for taken, axis in pairs)
        return self.with_axes(axes, sum(taken.start * axis.stride for taken, axis in pairs))

    def broadcast(self, shape: Shape) -> Self:
        axes = (Axis(1, 0),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(shape, axes, strict=True)
        return self.with_axes(axis if axis.length == n else Axis(n, 0) for n, axis in pairs)

    def repeated(self, repeats: Sequence[int]) -> Self:
        """Before each axis, a new one that stands still."""
        pairs = zip(repeats, self.axes, strict=True)
        return self.with_axes(each for times, axis in pairs for each in (Axis(times, 0), axis))

    def reshaped(self, shape: Shape) -> Self | None:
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

    def split(self, shape: Shape) -> Self:
        """`reshaped`, for a dense view or a shape that only splits axes, where it cannot fail."""
        view = self.reshaped(shape)
        assert view is not None, (self, shape)
        return view

    def through(self, node: Node) -> Self | None:
        """The result of a node whose first operand this is. None where it takes a kernel."""
        match node.op:
            case ops.Transpose(order=order):
                return self.transposed(order)
            case ops.Slice(spans=spans):
                return self.sliced(spans)
            case ops.Reshape():
                return self.reshaped(node.output.shape)
            case ops.Tile(repeats=repeats):
                return self.repeated(repeats).reshaped(node.output.shape)
        return None


def merge(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The fewest axes that visit the same elements in the same order."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].stride == axis.length * axis.stride:
            merged[-1] = Axis(merged[-1].length * axis.length, axis.stride)
        elif axis.length != 1:
            merged.append(axis)
    return tuple(merged)


def reach(axes: Iterable[Axis]) -> CodeRange:
    """The lowest and highest offset that `axes` visit."""
    spans = [(length - 1) * stride for length, stride in axes]
    return CodeRange(sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans))
