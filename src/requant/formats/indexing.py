"""The masks with which TensorFlow and TFLite spell NumPy's indexing."""

from collections.abc import Sequence
from typing import NamedTuple

from requant.ir import Shape, expect
from requant.ops import Slice, Span


class Masks(NamedTuple):
    """Bit i of each speaks of entry i of the bounds."""

    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink_axis: int


def strided_slice(
    x: Shape, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int], masks: Masks
) -> tuple[Slice, Shape]:
    """A slice that keeps the rank, and the shape that its result then takes."""
    expect(len(starts) == len(stops) == len(steps) and all(steps), "its bounds are impossible")
    new_axes = sum(masks.new_axis >> i & 1 for i in range(len(starts)))
    spans: list[Span] = []
    kept: list[int | None] = []  # for each axis of the result: the input's, or None if it is new
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        open_start, open_stop, is_ellipsis, is_new, is_index = (mask >> i & 1 for mask in masks)
        if is_ellipsis:
            skipped = len(x) - (len(starts) - 1 - new_axes)
            kept += range(len(spans), len(spans) + skipped)
            spans += [Span()] * skipped
        elif is_new:
            kept.append(None)
        elif is_index:
            start = 0 if open_start else start
            spans.append(Span(start, start + 1 or None))
        else:
            kept.append(len(spans))
            spans.append(Span(None if open_start else start, None if open_stop else stop, step))
    kept += range(len(spans), len(x))
    op = Slice((*spans, *[Span()] * (len(x) - len(spans))))
    sliced = op.shape(x)
    return op, tuple(1 if axis is None else sliced[axis] for axis in kept)
