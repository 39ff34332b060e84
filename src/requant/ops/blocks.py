"""Operators that trade blocks of pixels for channels or for batch entries."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from requant.ir import Array, Shape, expect
from requant.numerics.windows import Pair
from requant.ops.movement import Movement, Pad
from requant.ops.shapes import check_picture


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
