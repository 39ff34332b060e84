"""How TensorFlow, and TFLite after it, spell NumPy's indexing and reshaping."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from requant.formats.importer import from_front
from requant.ir import Shape, expect
from requant.ops import Reshape, Slice, Span, Split


def squeeze(x: Shape, axes: Iterable[int]) -> Reshape:
    """Without `axes`, every length of 1 goes."""
    gone = {from_front(axis, len(x)) for axis in axes}
    gone = gone or {axis for axis, length in enumerate(x) if length == 1}
    return Reshape(tuple(length for axis, length in enumerate(x) if axis not in gone))


def expand_dims(x: Shape, axis: int) -> Reshape:
    return Reshape((*x[:axis], 1, *x[axis:]))


def split(x: Shape, axis: int, lengths: Sequence[int]) -> Split:
    """A length of -1 takes the rest."""
    rest = x[axis] - sum(length for length in lengths if length != -1)
    return Split(axis, tuple(rest if length == -1 else length for length in lengths))


def reverse(x: Shape, axes: Iterable[int]) -> Slice:
    flipped = {from_front(axis, len(x)) for axis in axes}
    return Slice(tuple(Span(step=-1 if axis in flipped else 1) for axis in range(len(x))))


def sized_slice(starts: Sequence[int], sizes: Sequence[int]) -> Slice:
    """A size of -1 runs to the end."""
    expect(len(starts) == len(sizes), "it needs a size for each start")
    bounds = zip(starts, sizes, strict=True)
    return Slice(tuple(Span(start or None, None if n == -1 else start + n) for start, n in bounds))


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
