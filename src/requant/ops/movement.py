"""Operators that only move values, and so mean the same on codes as on real numbers.

Squeeze and expand-dims are reshapes; pack and unpack are a reshape with a concatenation or split.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from requant.ir import Array, DType, Op, Shape, expect
from requant.numerics.windows import Pair
from requant.ops.shapes import AlongAxis, broadcast, check_axes, check_picture, with_length


class Movement(Op):
    pass


@dataclass(frozen=True)
class Reshape(Movement):
    """One length may be -1, for whatever is left. That is how an open batch passes through."""

    to: Shape

    def shape(self, x: Shape) -> Shape:
        known = math.prod(length for length in self.to if length != -1)
        shape = tuple(math.prod(x) // max(known, 1) if n == -1 else n for n in self.to)
        fits = self.to.count(-1) <= 1 and math.prod(shape) == math.prod(x)
        expect(fits, f"the input cannot take the shape {list(self.to)}")
        return shape

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape(x.shape))


@dataclass(frozen=True)
class Transpose(Movement):
    order: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        fits = sorted(self.order) == list(range(len(x)))
        expect(fits, f"{list(self.order)} is no order of the input's axes")
        return tuple(x[axis] for axis in self.order)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Concat(Movement, AlongAxis):
    def shape(self, *parts: Shape) -> Shape:
        expect(parts, "there is nothing to join")
        for part in parts:
            check_axes(part, self.axis)
        others = {with_length(part, self.axis, 0) for part in parts}
        expect(len(others) == 1, f"the parts may differ only along axis {self.axis}")
        return with_length(parts[0], self.axis, sum(part[self.axis] for part in parts))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Split(Movement, AlongAxis):
    lengths: tuple[int, ...]

    def shapes(self, *operands: Shape) -> tuple[Shape, ...]:
        (x,) = operands
        check_axes(x, self.axis)
        fits = self.lengths and sum(self.lengths) == x[self.axis]
        expect(fits, f"the lengths {list(self.lengths)} do not add up to axis {self.axis}")
        return tuple(with_length(x, self.axis, length) for length in self.lengths)

    def evaluate(self, x: Array) -> list[Array]:
        return np.split(x, np.cumsum(self.lengths[:-1], dtype=int), self.axis)


class Span(NamedTuple):
    """A Python slice of one axis. `Span()` is all of it, however long it is."""

    start: int | None = None
    stop: int | None = None
    step: int = 1

    def indices(self, length: int) -> range:
        return range(length)[slice(*self)]


@dataclass(frozen=True)
class Slice(Movement):
    """A span for each axis. The rank stays."""

    spans: tuple[Span, ...]

    @staticmethod
    def along(axis: int, span: Span, rank: int) -> "Slice":
        """With all of every other axis."""
        return Slice(tuple(span if each == axis else Span() for each in range(rank)))

    def shape(self, x: Shape) -> Shape:
        fits = len(self.spans) == len(x) and all(span.step for span in self.spans)
        expect(fits, "each axis needs a span, with a step that is not 0")
        return tuple(len(span.indices(length)) for span, length in zip(self.spans, x, strict=True))

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x[tuple(slice(*span) for span in self.spans)])


@dataclass(frozen=True)
class Padding(Movement):
    """`amounts` holds (before, after) for each axis."""

    amounts: tuple[Pair, ...]

    def padded(self, x: Shape) -> Shape:
        fits = len(self.amounts) == len(x) and all(min(pair) >= 0 for pair in self.amounts)
        expect(fits, "each axis needs two amounts, neither negative")
        return tuple(length + sum(pair) for length, pair in zip(x, self.amounts, strict=True))


class Pad(Padding):
    """It fills with the optional second operand, and otherwise with real zero."""

    def shape(self, x: Shape, fill: Shape = ()) -> Shape:
        expect(math.prod(fill) == 1, "the fill must be a single value")
        return self.padded(x)

    def evaluate(self, x: Array, fill: Array | None = None) -> Array:
        return np.pad(x, self.amounts, constant_values=0 if fill is None else fill.item())


@dataclass(frozen=True)
class MirrorPad(Padding):
    repeat_edge: bool = False

    def shape(self, x: Shape) -> Shape:
        shape = self.padded(x)
        fits = all(
            max(pair) < n + self.repeat_edge for n, pair in zip(x, self.amounts, strict=True)
        )
        expect(fits, "the padding is wider than what it mirrors")
        return shape

    def evaluate(self, x: Array) -> Array:
        return np.pad(x, self.amounts, "symmetric" if self.repeat_edge else "reflect")


@dataclass(frozen=True)
class Gather(Movement, AlongAxis):
    """Indices, which are never negative, pick along `axis`. Both share `batch_dims` axes."""

    batch_dims: int = 0

    def shape(self, x: Shape, indices: Shape) -> Shape:
        check_axes(x, self.axis)
        shared = self.batch_dims
        expect(0 <= shared <= self.axis and x[:shared] == indices[:shared], "the batches differ")
        return (*x[: self.axis], *indices[shared:], *x[self.axis + 1 :])

    def dtype(self, *operands: DType) -> None:
        expect(operands[1].is_integer, "the indices must be integers")

    def evaluate(self, x: Array, indices: Array) -> Array:
        if indices.size and not 0 <= indices.min() <= indices.max() < x.shape[self.axis]:
            raise IndexError(f"an index lies outside 0..{x.shape[self.axis] - 1}")
        result = np.empty(self.shape(x.shape, indices.shape), x.dtype)
        for batch in np.ndindex(*x.shape[: self.batch_dims]):
            result[batch] = x[batch].take(indices[batch], self.axis - self.batch_dims)
        return result


@dataclass(frozen=True)
class Tile(Movement):
    repeats: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        expect(len(self.repeats) == len(x), "each axis needs a number of repeats")
        return tuple(length * times for length, times in zip(x, self.repeats, strict=True))

    def evaluate(self, x: Array) -> Array:
        return np.tile(x, self.repeats)


@dataclass(frozen=True)
class Broadcast(Movement):
    """The result's shape is that of the input broadcast against `to`."""

    to: Shape

    def shape(self, x: Shape) -> Shape:
        return broadcast(x, self.to)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape(x.shape))


class Shuffle(NamedTuple):
    """A reshape to `split`, a transpose by `order`, and a reshape to `merged`."""

    split: Shape
    order: tuple[int, ...]
    merged: Shape

    def apply(self, x: Array) -> Array:
        return x.reshape(self.split).transpose(self.order).reshape(self.merged)


@dataclass(frozen=True)
class DepthShuffle(Movement):
    block: int

    def shuffle(self, x: Shape) -> Shuffle:
        raise NotImplementedError

    def shape(self, x: Shape) -> Shape:
        check_picture(x)
        expect(self.block >= 1, "the block must be positive")
        shuffle = self.shuffle(x)
        expect(math.prod(shuffle.split) == math.prod(x), "the input does not divide into blocks")
        return shuffle.merged

    def evaluate(self, x: Array) -> Array:
        return self.shuffle(x.shape).apply(x)


class SpaceToDepth(DepthShuffle):
    def shuffle(self, x: Shape) -> Shuffle:
        k, (n, h, w, c) = self.block, x
        merged = (n, h // k, w // k, k * k * c)
        return Shuffle((n, h // k, k, w // k, k, c), (0, 1, 3, 2, 4, 5), merged)


class DepthToSpace(DepthShuffle):
    def shuffle(self, x: Shape) -> Shuffle:
        k, (n, h, w, c) = self.block, x
        merged = (n, h * k, w * k, c // k**2)
        return Shuffle((n, h, w, k, k, c // k**2), (0, 1, 3, 2, 4, 5), merged)


@dataclass(frozen=True)
class BatchShuffle(Movement):
    """`block` and `margins` have an entry for each axis between the batch and the channels."""

    block: tuple[int, ...]
    margins: tuple[Pair, ...]

    @property
    def amounts(self) -> tuple[Pair, ...]:
        """The margins of every axis."""
        return ((0, 0), *self.margins, (0, 0))

    def check(self, x: Shape) -> None:
        fits = 0 < len(self.block) == len(self.margins) == len(x) - 2 and min(self.block) >= 1
        expect(fits and min(map(min, self.margins)) >= 0, "the block does not fit the input")


class SpaceToBatch(BatchShuffle):
    """It pads by the margins first, with real zero."""

    def shuffle(self, padded: Shape) -> Shuffle:
        batch, *space, channels = padded
        coarse = [length // k for length, k in zip(space, self.block, strict=True)]
        pairs = [length for pair in zip(coarse, self.block, strict=True) for length in pair]
        last = len(pairs) + 1
        order = (*range(2, last, 2), 0, *range(1, last, 2), last)
        merged = (batch * math.prod(self.block), *coarse, channels)
        return Shuffle((batch, *pairs, channels), order, merged)

    def shape(self, x: Shape) -> Shape:
        self.check(x)
        padded = Pad(self.amounts).shape(x)
        merged = self.shuffle(padded).merged
        expect(math.prod(merged) == math.prod(padded), "the input does not divide into blocks")
        return merged

    def evaluate(self, x: Array) -> Array:
        padded = np.pad(x, self.amounts)
        return self.shuffle(padded.shape).apply(padded)


class BatchToSpace(BatchShuffle):
    """It crops by the margins last."""

    def shuffle(self, x: Shape) -> Shuffle:
        _, *space, channels = x
        batch, rank = x[0] // math.prod(self.block), len(space)
        pairs = [axis for i in range(rank) for axis in (rank + 1 + i, i)]
        fine = [length * k for length, k in zip(space, self.block, strict=True)]
        split = (*self.block, batch, *space, channels)
        return Shuffle(split, (rank, *pairs, 2 * rank + 1), (batch, *fine, channels))

    def shape(self, x: Shape) -> Shape:
        self.check(x)
        expect(x[0] % math.prod(self.block) == 0, "the batch does not divide into blocks")
        merged = self.shuffle(x).merged
        return tuple(length - sum(pair) for length, pair in zip(merged, self.amounts, strict=True))

    def evaluate(self, x: Array) -> Array:
        whole = self.shuffle(x.shape).apply(x)
        edges = zip(whole.shape, self.amounts, strict=True)
        return whole[tuple(slice(before, length - after) for length, (before, after) in edges)]
