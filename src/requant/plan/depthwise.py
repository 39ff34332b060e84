"""Depthwise convolutions. Canonical form has given each a multiplier of 1."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from requant import prims
from requant.backends.llvm.isa import InstructionSet
from requant.ir import Array, Node
from requant.numerics.windows import Pair
from requant.plan.cores import LAYOUTS, MAIN_LOOPS, Piece, biased, set_main_loop, slide
from requant.plan.draft import KernelBuilder, block_channels
from requant.plan.factors import (
    centred_weights,
    choose_factors,
    corrected_bias,
    largest_sum,
)
from requant.plan.kernels import (
    I16,
    I32,
    I64,
    Axis,
    DepthwiseLoop,
    Pairing,
    ReduceLoop,
    Tap,
    Tiling,
)
from requant.plan.tiles import depthwise_tiling, width_for
from requant.plan.views import Layout, View
from requant.plan.workspace import Scheduler
from requant.prims import Fold

_MOST_UNROLLED_TAPS = 49


@LAYOUTS.register(prims.DepthwiseConv)
def _depthwise_layout(node: Node, isa: InstructionSet) -> Layout:
    return choose_factors(node, isa, allow_bytes=False).with_halo(node.op.window.padding)


@MAIN_LOOPS.register(prims.DepthwiseConv)
def _depthwise(node: Node, scheduler: Scheduler) -> Iterator[Piece]:
    factors = choose_factors(node, scheduler.isa, allow_bytes=False)
    data = scheduler.data_of(node)
    first, window = slide(data, node.op.window, node.output.shape)
    filters = centred_weights(node, factors)[0].transpose(2, 0, 1)
    is_narrow = factors.may_wrap or largest_sum(factors, filters.reshape(len(filters), -1)) < 2**31
    kernel = scheduler.kernel(node.output.shape)
    if factors.weights == I16 and is_narrow and filters[0].size <= _MOST_UNROLLED_TAPS:
        sums = _in_pairs(kernel, first, window, filters)
    else:
        sums = _one_by_one(kernel, first, window, filters.astype(I32 if is_narrow else I64))
    bias = corrected_bias(node, factors, filters)
    yield kernel, biased(kernel, sums, bias, scheduler.bounds_of(node.output))


def _in_pairs(kernel: KernelBuilder, first: View, window: tuple[Axis, Axis], filters: Array) -> int:
    """Interleaving two taps costs as much as multiplying them, so a tile's pixels share that."""
    channels = kernel.shape[3]
    kernel.line_rank, kernel.tiling = 2, depthwise_tiling(kernel.shape, filters[0].size, kernel.isa)
    tiling = kernel.tiling
    pairs = _pair_taps(*filters.shape[1:])
    weights = np.zeros((channels, len(pairs), 2), I16)
    unused = set(np.ndindex(*filters.shape[1:]))
    uses: dict[tuple[int, int], list[Pair]] = defaultdict(list)
    for number, pair in enumerate(pairs):
        for side, tap in enumerate(pair):
            if tap in unused:
                unused.remove(tap)
                weights[:, number, side] = filters[:, *tap]
        a, b = (down * window[0].stride + across * window[1].stride for down, across in pair)
        for row in range(0, tiling.rows, tiling.share):
            along = row * first.axes[2].stride
            uses[a + along, b + along].append((row // tiling.share, number))
    pairings = tuple(Pairing(offsets, tuple(each)) for offsets, each in sorted(uses.items()))
    packed = kernel.pack("weights", weights[block_channels(tiling, channels)].swapaxes(1, 2))
    return set_main_loop(kernel, DepthwiseLoop(kernel.walk(first, window), packed, pairings), I32)


def _pair_taps(height: int, width: int) -> list[tuple[Pair, Pair]]:
    """Taps one above the other, and those of an odd last row side by side.

    A tap that is left over goes with a neighbour that has been counted already.
    """
    pairs = [((y, x), (y + 1, x)) for y in range(0, height - 1, 2) for x in range(width)]
    if height % 2:
        starts = [max(min(x, width - 2), 0) for x in range(0, width, 2)]
        pairs += [((height - 1, x), (height - 1, min(x + 1, width - 1))) for x in starts]
    return pairs


def _one_by_one(
    kernel: KernelBuilder, first: View, window: tuple[Axis, Axis], filters: Array
) -> int:
    channels, _, width = filters.shape
    kernel.tiling = tiling = Tiling(width_for(channels, kernel.isa))
    packed = kernel.pack("weights", np.moveaxis(filters[block_channels(tiling, channels)], 1, 3))
    nest = Tap(*window[0], width * tiling.block), Tap(*window[1], tiling.block)
    main_loop = ReduceLoop(kernel.walk(first, window), Fold.SUM, nest, filters.dtype, packed)
    return set_main_loop(kernel, main_loop, filters.dtype)
