"""Dot products: the types of their factors, their loops, and their packed weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from requant import prims
from requant.backends.llvm.buffers import WORD, BufferView, Layout
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernel_builder import KernelBuilder, block_channels
from requant.backends.llvm.kernels import I8, I16, I32, I64, DotLoop, Element, Tap, Tiling
from requant.backends.llvm.scheduler import set_main_loop
from requant.backends.llvm.tiling import dot_tiling, with_block_order
from requant.ir import Array, DType, Node
from requant.numerics.windows import Pair
from requant.plan.views import Axis, merge
from requant.prims.bounds import CodeRange


@dataclass(frozen=True)
class Factors:
    """The narrowest types in which an instruction can multiply a node's data and weights."""

    layout: Layout
    """Of the data. Its fill is what the zero point is stored as, so padding counts for nothing."""
    weights: Element
    stored: CodeRange
    """What the data can be, as it is stored."""
    may_wrap: bool
    """Whether the sums are int32, which wrap, so that nothing need be proved of them."""

    @property
    def per_word(self) -> int:
        return WORD // self.weights.itemsize

    def with_halo(self, halo: tuple[Pair, Pair]) -> Layout:
        return replace(self.layout, halo=halo)


def choose_factors(
    node: Node[prims.Product], isa: InstructionSet, *, allow_bytes: bool = True
) -> Factors:
    op = node.op
    x, weights = node.inputs[:2]
    codes = CodeRange.around(x.dtype.lowest, x.dtype.highest, op.x_zero)
    centred_weights = CodeRange.of_type(weights.dtype).moved(-op.weight_zero)
    choices = [(I16, DType.INT16, op.x_zero), (I16, DType.INT16, x.dtype.lowest + 2**15)]
    if isa.byte_type and allow_bytes:
        choices.insert(0, (I8, isa.byte_type, x.dtype.lowest - isa.byte_type.lowest))
    # A word's own sum must not wrap where the accumulator would not.
    may_wrap = op.accumulator is DType.INT32
    for element, data_type, zero in choices:
        stored = codes.moved(-zero)
        fits = stored.fits(data_type) and centred_weights.fits(DType(element.name))
        word = stored.magnitude * centred_weights.magnitude * (WORD // element.itemsize)
        # Only constant weights let a bias make up for a zero point that is not stored as 0.
        is_centred = zero == op.x_zero or not isinstance(op, prims.MatMul)
        if fits and is_centred and (may_wrap or word < 2**31):
            layout = Layout(data_type.numpy, zero, fill=op.x_zero - zero)
            return Factors(layout, element, stored, may_wrap)
    return Factors(Layout(I32, op.x_zero), I32, codes.moved(-op.x_zero), may_wrap)


def centred_weights(node: Node[prims.Product], factors: Factors) -> Array:
    weights: Array = node.inputs[1].array
    if node.op.weight_zero:
        weights = np.subtract(weights, node.op.weight_zero, dtype=np.int32)
    return weights.astype(factors.weights, copy=False)


def corrected_bias(node: Node, factors: Factors, filters: Array) -> Array:
    """The bias, less what the stored zero point adds. `filters` has a row for each channel."""
    bias: Array = node.inputs[2].array.astype(np.int64)
    if factors.layout.fill:
        bias -= factors.layout.fill * filters.reshape(len(bias), -1).sum(1, np.int64)
    return bias


def largest_sum(factors: Factors, filters: Array) -> int:
    """The most that any row of `filters` can sum to, in magnitude."""
    weight = np.abs(filters.astype(np.int32)).sum(-1, np.int64).max()
    return int(weight) * factors.stored.magnitude


@dataclass(frozen=True)
class Im2col:
    """An im2col that copies nothing: a window as runs of adjacent data, read a word at a time."""

    first: BufferView
    """The corner of the window, for each pixel of the result."""
    loops: tuple[Axis, ...]
    """From run to run, and last from word to word."""
    weights: Array
    """[sets, channels, runs, length]. Zeros fill the last word of a run."""

    @classmethod
    def of(
        cls, factors: Factors, first: BufferView, window: Sequence[Axis], filters: Array
    ) -> Self:
        """`filters` are [out, height, width, in], or a stack with a set for each of the batch."""
        *outer, run = merge([*window, Axis(filters.shape[-1], 1)]) or [Axis(1, 1)]
        if run.stride != 1:
            outer, run = [*outer, run], Axis(1, 1)
        words = Axis(math.ceil(run.length / factors.per_word), factors.per_word)
        sets, channels = math.prod(filters.shape[:-4]), filters.shape[-4]
        given = filters.reshape(sets, channels, -1, run.length)
        if lacking := -run.length % factors.per_word:
            given = np.pad(given, ((0, 0), (0, 0), (0, 0), (0, lacking)))
        return cls(first, (*outer, words), np.ascontiguousarray(given, factors.weights))

    @property
    def words(self) -> Array:
        """The weights, a word to an element."""
        return self.weights.view(I32)

    @property
    def taps(self) -> list[Axis]:
        """All that a window reads, which may end a little beyond its last run."""
        return [*self.loops, Axis(self.loops[-1].stride, 1)]

    def data(self, channels: int) -> BufferView:
        """The corners, alike for each of so many channels of a result."""
        return self.first.with_axes((*self.first.axes[:3], Axis(channels, 0)))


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
    if narrow and CodeRange.around(weights.min(), weights.max()).fits(DType.INT8):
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
    """The main loop that sums over `loops` of the data, moving `weight_stride` with each word."""
    partial: Element = I32
    total, flush = I32, 0
    if not factors.may_wrap and bound(_turns(loops)) >= 2**31:
        total = I64
        if factors.per_word == 1:
            partial = I64
        else:
            loops, flush = _flushing(loops, bound)
    nest, (unroll, chains) = _nest(loops, weight_stride), _unrolling(kernel, loops[-1].length)
    main_loop = DotLoop(*arguments, nest, unroll, chains, partial, total, flush)
    return set_main_loop(kernel, main_loop, total)


def _unrolling(kernel: KernelBuilder, turns: int) -> tuple[int, int]:
    """`DotLoop.unroll` and `chains`. The sums of one vector are too few to keep a CPU busy."""
    assert kernel.tiling
    if kernel.tiling.rows == kernel.tiling.share:
        return math.gcd(turns, 4), math.gcd(turns, 4)
    return math.gcd(turns, 2), 1  # any more, and LLVM runs out of registers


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
