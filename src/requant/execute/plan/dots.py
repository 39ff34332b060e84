"""Dot cores: their loops, their tiles, and their weights packed in the order of use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from requant.execute.plan import tiles
from requant.execute.plan.cores import set_core
from requant.execute.plan.draft import Draft, block_channels
from requant.execute.plan.factors import Factors, largest_sum
from requant.execute.plan.kernels import I32, I64, Axis, Dot, Element, Tap
from requant.execute.plan.views import View, merge
from requant.ir import Array

_UNROLLS = (2, 3, 5, 1)  # in order of preference

Bound = Callable[[int], int]
"""The largest sum of so many consecutive words, which start at a multiple of their number."""


def convolve(
    draft: Draft,
    factors: Factors,
    first: View,
    window: Sequence[Axis],
    filters: Array,
    *,
    interleaved: bool = True,
) -> int:
    """The sums of `filters` with the windows that start at `first`.

    The filters are [out, height, width, in], or have one more axis in front, with a set for each
    entry of the batch.
    """
    sets = filters.reshape(-1, *filters.shape[-4:]).astype(factors.weights, copy=False)
    channels, depth, per_word = sets.shape[1], sets.shape[4], factors.per_word
    # The taps that lie side by side make one run, which is read a word at a time.
    *outer, run = merge([*window, Axis(depth, 1)]) or [Axis(1, 1)]
    if run.stride != 1:
        outer, run = [*outer, run], Axis(1, 1)
    loops = [*outer, Axis(math.ceil(run.length / per_word), per_word)]
    runs = sets.reshape(-1, run.length)
    if run.length % per_word:
        runs = np.pad(runs, ((0, 0), (0, -run.length % per_word)))
    words = np.ascontiguousarray(runs).reshape(len(sets), channels, -1).view(I32)

    data_bytes = math.prod(first.shape[:3]) * depth * factors.weights.itemsize
    blocks_first = len(sets) == 1 and tiles.blocks_go_first(data_bytes, words.nbytes)
    draft.line_rank, tiling = tiles.for_dot(
        draft.shape, (1,) if len(sets) > 1 else (2, 0), draft.isa
    )
    draft.tiling = replace(
        tiling, interleaved=interleaved and not tiling.paired, blocks_first=blocks_first
    )
    lanes = block_channels(draft.tiling, channels)[:, : tiling.block]
    packed = np.ascontiguousarray(words[:, lanes].transpose(1, 0, 3, 2)).view(factors.weights)
    data = first.with_axes((*first.axes[:3], Axis(channels, 0)))
    arguments = (
        draft.walk(data, [*loops, Axis(per_word, 1)]),
        draft.pack("weights", packed, per_line=len(sets) > 1),
    )

    def bound(turns: int) -> int:
        return largest_sum(factors, runs.reshape(-1, turns * per_word))

    return dot(draft, factors, arguments, loops, tiling.block * per_word, bound)


def dot(
    draft: Draft,
    factors: Factors,
    arguments: tuple[int, int],
    loops: list[Axis],
    weight_stride: int,
    bound: Bound,
) -> int:
    """The core that sums over `loops` of the data, moving `weight_stride` with each word."""
    partial: Element = I32
    total, flush = I32, 0
    if not factors.may_wrap and bound(_turns(loops)) >= 2**31:
        total = I64
        if factors.per_word == 1:
            partial = I64
        else:
            loops, flush = _flushing(loops, bound)
    strides = [weight_stride * _turns(loops[i + 1 :]) for i in range(len(loops))]
    nest = tuple(Tap(*loop, stride) for loop, stride in zip(loops, strides, strict=True))
    unroll = next(each for each in _UNROLLS if loops[-1].length % each == 0)
    return set_core(draft, Dot(*arguments, nest, unroll, partial, total, flush), total)


def _flushing(loops: list[Axis], bound: Bound) -> tuple[list[Axis], int]:
    """The loops, perhaps with the last one split, and how many must lie outside an int32 sum."""
    for outer in range(1, len(loops)):
        if bound(_turns(loops[outer:])) < 2**31:
            return loops, outer
    *others, (length, stride) = loops
    divisors = (each for each in range(length // 2, 0, -1) if length % each == 0)
    part = next(each for each in divisors if bound(each) < 2**31)
    return [*others, Axis(length // part, part * stride), Axis(part, stride)], len(loops)


def _turns(loops: Sequence[Axis]) -> int:
    return math.prod(loop.length for loop in loops)
