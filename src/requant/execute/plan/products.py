"""Convolutions and matrix products, as dot products of words against packed weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from requant import prims
from requant.execute.isa import InstructionSet
from requant.execute.plan import tiles
from requant.execute.plan.cores import CORES, LAYOUTS, Piece, biased, corners, set_core, slide, taps
from requant.execute.plan.draft import Draft, block_channels
from requant.execute.plan.factors import (
    Factors,
    centred_weights,
    choose_factors,
    corrected_bias,
    largest_sum,
)
from requant.execute.plan.kernels import I32, I64, Axis, Dot, Element, Tap, Tiling
from requant.execute.plan.terms import Term
from requant.execute.plan.transposition import margins_for, phases
from requant.execute.plan.views import Layout, View, merge
from requant.execute.plan.workspace import Workspace
from requant.ir import Array, DType, Node
from requant.numerics.windows import NO_PADDING, Window
from requant.ops import Span
from requant.prims.bounds import Interval

_UNROLLS = (2, 3, 5, 1)  # in order of preference


@LAYOUTS.register(prims.Conv, prims.TransposeConv, prims.MatMul)
def _layout(node: Node, isa: InstructionSet) -> Layout:
    match node.op:
        case prims.Conv(window=window):
            margins = window.padding
        case prims.TransposeConv():
            margins = margins_for(node)
        case _:
            margins = NO_PADDING
    return choose_factors(node, isa).framed(margins)


@CORES.register(prims.Conv)
def _conv(node: Node, workspace: Workspace) -> Iterator[Piece]:
    """A kernel for each group."""
    factors, shape = choose_factors(node, workspace.isa), node.output.shape
    data = workspace.data_of(node)
    weights = centred_weights(node, factors)
    bias, bounds = corrected_bias(node, factors, weights), workspace.bounds_of(node.output)
    depth = weights.shape[3]
    groups = data.shape[3] // depth
    for group, filters in enumerate(np.split(weights, groups)):
        region = _channels(group, len(filters))
        draft = workspace.draft(shape, region)
        first, window = slide(data.sliced(_channels(group, depth)), node.op.window, shape)
        sums = _convolve(draft, node, factors, first, window, filters)
        yield draft, biased(draft, sums, bias, bounds)


def _channels(group: int, size: int) -> list[Span]:
    return [Span(), Span(), Span(), Span(group * size, (group + 1) * size)]


@CORES.register(prims.TransposeConv)
def _transpose_conv(node: Node, workspace: Workspace) -> Iterator[Piece]:
    """A plain convolution for each phase of the stride, so that no zeros are multiplied."""
    factors, bounds = choose_factors(node, workspace.isa), workspace.bounds_of(node.output)
    data = workspace.data_of(node)
    weights = centred_weights(node, factors)
    for down, across in product(phases(node, axis=0), phases(node, axis=1)):
        filters = weights[:, down.taps][:, :, across.taps]
        if not filters.size:
            filters = np.zeros((len(weights), len(down.taps) or 1, len(across.taps) or 1, 1), I32)
        draft = workspace.draft(node.output.shape, (Span(), down.span, across.span, Span()))
        first = corners(data, (down.first, across.first), (1, 1), draft.shape)
        window = Window(filters.shape[1:3], dilation=(down.dilation, across.dilation))
        sums = _convolve(draft, node, factors, first, taps(data, window), filters)
        yield draft, biased(draft, sums, corrected_bias(node, factors, filters), bounds)


def _convolve(
    draft: Draft, node: Node, factors: Factors, first: View, window: Sequence[Axis], filters: Array
) -> int:
    """The sums of `filters`, which are [out, height, width, in], with windows at `first`."""
    channels, per_word = len(filters), factors.per_word
    # The taps that lie side by side make one run, which is read a word at a time.
    *outer, run = merge([*window, Axis(filters.shape[3], 1)]) or [Axis(1, 1)]
    if run.stride != 1:
        outer, run = [*outer, run], Axis(1, 1)
    loops = [*outer, Axis(math.ceil(run.length / per_word), per_word)]
    runs = filters.reshape(channels, -1, run.length).astype(factors.weights, copy=False)
    if run.length % per_word:
        runs = np.pad(runs, ((0, 0), (0, 0), (0, -run.length % per_word)))
    words = np.ascontiguousarray(runs).reshape(channels, -1).view(I32)

    def bound(turns: int) -> int:
        return largest_sum(factors, runs.reshape(-1, turns * per_word))

    data_bytes = math.prod(first.shape[:3]) * filters.shape[3] * factors.weights.itemsize
    tiling = _tile(draft, line_ranks=(2, 0), interleaved=True)
    draft.tiling = replace(tiling, blocks_first=tiles.blocks_go_first(data_bytes, words.nbytes))
    packed = np.ascontiguousarray(words[block_channels(tiling, channels)].swapaxes(1, 2))
    data = first.with_axes((*first.axes[:3], Axis(channels, 0)))
    arguments = (
        draft.walk(data, [*loops, Axis(per_word, 1)]),
        draft.pack("weights", packed.view(factors.weights)),
    )
    return _dot(draft, node, factors, arguments, loops, tiling.block * per_word, bound)


@CORES.register(prims.MatMul)
def _matmul(node: Node, workspace: Workspace) -> Iterator[Piece]:
    """The second matrix is packed anew for each sample. Its depth is a whole number of words."""
    factors, (batches, rows, columns) = choose_factors(node, workspace.isa), node.output.shape
    data = workspace.data_of(node)
    draft = workspace.draft(node.output.shape)
    draft.tiling = _tile(draft, line_ranks=(1,), interleaved=False)
    per_word, matrix = factors.per_word, node.inputs[1]
    depth, padded = data.shape[2] // per_word, max(columns, draft.tiling.block)
    layout = Layout(factors.weights, node.op.weight_zero)
    packed = workspace.scratch(matrix.name, (batches, depth, padded, per_word), layout)
    source = workspace.view(matrix).split((batches, depth, per_word, columns))
    destination = packed.sliced([Span(), Span(), Span(0, columns), Span()]).transposed((0, 1, 3, 2))
    workspace.copy(source, destination, workspace.bounds_of(matrix))
    batch, words, lanes, word = packed.axes
    loop = Axis(depth, per_word)
    weights = packed.with_axes((batch, Axis(rows, 0), Axis(columns, lanes.stride)))
    spare_lanes = Axis(padded - columns + 1, lanes.stride)
    arguments = (
        draft.walk(data.with_axes((*data.axes[:2], Axis(columns, 0))), [loop, word]),
        draft.walk(weights, [words, spare_lanes, word]),
    )
    weight = Interval.of_type(matrix.dtype).moved(-node.op.weight_zero).magnitude
    each_word = weight * factors.stored.magnitude * per_word
    sums = _dot(draft, node, factors, arguments, [loop], words.stride, lambda n: n * each_word)
    yield draft, Term(sums, workspace.bounds_of(node.output))


def _tile(draft: Draft, line_ranks: Sequence[int], *, interleaved: bool) -> Tiling:
    *positions, channels = draft.shape
    draft.line_rank, rows = tiles.arrange(tuple(positions), line_ranks, tiles.most_rows(draft.isa))
    return Tiling(tiles.width_for(channels, draft.isa), rows, interleaved)


def _dot(
    draft: Draft,
    node: Node,
    factors: Factors,
    arguments: tuple[int, int],
    loops: list[Axis],
    weight_stride: int,
    bound: Callable[[int], int],
) -> int:
    """`bound` gives the largest sum of any so many consecutive words, starting at a multiple."""
    partial: Element = I32
    total, flush = I32, 0
    if node.op.accumulator is DType.INT64 and bound(_turns(loops)) >= 2**31:
        total = I64
        if factors.per_word == 1:
            partial = I64
        else:
            loops, flush = _flushing(loops, bound)
    strides = [weight_stride * _turns(loops[i + 1 :]) for i in range(len(loops))]
    nest = tuple(Tap(*loop, stride) for loop, stride in zip(loops, strides, strict=True))
    unroll = next(each for each in _UNROLLS if loops[-1].length % each == 0)
    return set_core(draft, Dot(*arguments, nest, unroll, partial, total, flush), total)


def _flushing(loops: list[Axis], bound: Callable[[int], int]) -> tuple[list[Axis], int]:
    """The loops, perhaps with the last one split, and how many must lie outside an int32 sum."""
    for outer in range(1, len(loops)):
        if bound(_turns(loops[outer:])) < 2**31:
            return loops, outer
    *others, (length, stride) = loops
    divisors = (each for each in range(length - 1, 0, -1) if length % each == 0)
    part = next(each for each in divisors if bound(each) < 2**31)
    return [*others, Axis(length // part, part * stride), Axis(part, stride)], len(loops)


def _turns(loops: Sequence[Axis]) -> int:
    return math.prod(loop.length for loop in loops)
