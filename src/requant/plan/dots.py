"""Dot cores: their loops, their tiles, and their weights packed in the order of use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from requant.ir import Array, DType
from requant.plan.cores import set_main_loop
from requant.plan.draft import KernelBuilder, block_channels
from requant.plan.factors import Factors, largest_sum
from requant.plan.kernels import I8, I32, I64, Axis, DotLoop, Element, Tap, Tiling
from requant.plan.runs import Im2col
from requant.plan.tiles import dot_tiling, with_block_order
from requant.plan.views import WORD
from requant.prims.bounds import Interval

_LEAST_WORDS_TO_ROLL = 48  # beside so long a sum, a loop over the results costs nothing to speak of

Bound = Callable[[int], int]
"""The largest sum of so many consecutive words, which start at a multiple of their number."""


def im2col_dot(
    kernel: KernelBuilder, factors: Factors, im2col: Im2col, *, interleaved: bool = True
) -> int:
    """The step that gives the sums."""
    kernel.tiling = tiling = _choose_tiling(kernel, im2col, interleaved)
    data = kernel.walk(im2col.data(kernel.shape[3]), im2col.taps)
    is_used_once = math.prod(kernel.shape[:3]) == 1
    weights = _packed_weights(im2col, tiling, narrow=is_used_once)
    arguments = data, kernel.pack("weights", weights, per_line=len(im2col.weights) > 1)

    def bound(turns: int) -> int:
        return largest_sum(factors, im2col.weights.reshape(-1, turns * factors.per_word))

    return dot_loop(
        kernel, factors, arguments, im2col.loops, tiling.block * factors.per_word, bound
    )


def _choose_tiling(kernel: KernelBuilder, im2col: Im2col, interleaved: bool) -> Tiling:
    has_one_set = len(im2col.weights) == 1
    kernel.line_rank, tiling = dot_tiling(kernel.shape, (2, 0) if has_one_set else (1,), kernel.isa)
    is_long = _turns(im2col.loops) >= _LEAST_WORDS_TO_ROLL
    tiling = replace(tiling, interleaved=interleaved and not tiling.paired, rolled=is_long)
    if not has_one_set:
        return tiling
    positions = math.prod(kernel.shape[:3])
    data_bytes = positions * im2col.loops[-1].length * WORD
    return with_block_order(tiling, positions, data_bytes, im2col.weights.nbytes)


def _packed_weights(im2col: Im2col, tiling: Tiling, *, narrow: bool) -> Array:
    """[blocks, sets, words, a word for each channel of the block].

    A weight that is used once takes longer to fetch than to widen, so is best kept `narrow`.
    """
    sets, channels = im2col.weights.shape[:2]
    lanes = block_channels(tiling, channels)[:, : tiling.block]
    words = im2col.words.reshape(sets, channels, -1)[:, lanes].transpose(1, 0, 3, 2)
    weights = np.ascontiguousarray(words).view(im2col.weights.dtype)
    if narrow and Interval.around(weights.min(), weights.max()).fits(DType.INT8):
        return weights.astype(I8)
    return weights


def dot_loop(
    kernel: KernelBuilder,
    factors: Factors,
    arguments: tuple[int, int],
    loops: Sequence[Axis],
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
    unroll = math.gcd(loops[-1].length, 2)  # any more, and LLVM runs out of registers
    main_loop = DotLoop(*arguments, _nest(loops, weight_stride), unroll, partial, total, flush)
    return set_main_loop(kernel, main_loop, total)


def _nest(loops: Sequence[Axis], weight_stride: int) -> tuple[Tap, ...]:
    """The loops, moving straight on through the weights, by `weight_stride` for each turn."""
    return tuple(Tap(*each, weight_stride * _turns(loops[i + 1 :])) for i, each in enumerate(loops))


def _flushing(loops: Sequence[Axis], bound: Bound) -> tuple[Sequence[Axis], int]:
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
