"""The main loops of convolutions, of every kind, and of matrix products."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from requant import prims
from requant.backends.llvm import winograd
from requant.backends.llvm.buffers import BufferView, Layout
from requant.backends.llvm.dot import (
    Factors,
    Im2col,
    centred_weights,
    choose_factors,
    corrected_bias,
    dot_loop,
    im2col_dot,
    largest_sum,
)
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernel_builder import Expr, KernelBuilder, block_channels
from requant.backends.llvm.kernels import (
    I32,
    I64,
    DepthwiseLoop,
    ReduceLoop,
    Tap,
    Tiling,
    Word,
)
from requant.backends.llvm.scheduler import (
    LAYOUTS,
    MAIN_LOOPS,
    Piece,
    Scheduler,
    biased,
    corners,
    set_main_loop,
    slide,
    taps,
)
from requant.backends.llvm.tiling import depthwise_tiling, dot_tiling, width_for
from requant.ir import Array, Node
from requant.numerics.windows import Pair, Window
from requant.ops import Span
from requant.plan.views import Axis
from requant.prims import Fold
from requant.prims.bounds import CodeRange

_MOST_UNROLLED_TAPS = 49


def _method(node: Node[prims.Conv], isa: InstructionSet) -> tuple[Factors, winograd.Variant | None]:
    """Winograd's transforms outgrow a byte, so it must save more than byte products would."""
    direct, wide = choose_factors(node, isa), choose_factors(node, isa, allow_bytes=False)
    advantage = isa.byte_advantage if direct != wide else 1
    variant = winograd.choose_variant(node, wide, isa, advantage)
    return wide if variant else direct, variant


@LAYOUTS.register(prims.Conv)
def _conv_layout(node: Node[prims.Conv], isa: InstructionSet) -> Layout:
    factors, variant = _method(node, isa)
    return factors.with_halo(variant.halo(node) if variant else node.op.window.padding)


@MAIN_LOOPS.register(prims.Conv)
def _conv(node: Node[prims.Conv], scheduler: Scheduler) -> Iterator[Piece]:
    """A kernel for each group."""
    (factors, variant), shape = _method(node, scheduler.isa), node.output.shape
    data, weights = scheduler.data_of(node), centred_weights(node, factors)
    bias, bounds = corrected_bias(node, factors, weights), scheduler.bounds_of(node.output)
    if variant:
        kernel, sums = winograd.convolve(node, variant, factors, scheduler)
        yield kernel, biased(kernel, sums, bias, bounds)
        return
    depth = weights.shape[3]
    for group, filters in enumerate(np.split(weights, data.shape[3] // depth)):
        kernel = scheduler.kernel(shape, _channels(group, len(filters)))
        first, window = slide(data.sliced(_channels(group, depth)), node.op.window, shape)
        im2col = Im2col.of(factors, first, window, filters)
        yield kernel, biased(kernel, im2col_dot(kernel, factors, im2col), bias, bounds)


def _channels(group: int, size: int) -> list[Span]:
    return [Span(), Span(), Span(), Span(group * size, (group + 1) * size)]


class _Phase(NamedTuple):
    """Along one axis: some output pixels, and the window that slides over the input for them."""

    span: Span
    taps: list[int]
    first: int
    """The input pixel under the first tap, for the first output pixel."""
    dilation: int
    last: int
    """The same under the last tap, for the last one."""


def _phases(node: Node[prims.TransposeConv], axis: int) -> list[_Phase]:
    """The geometry that turns a transposed convolution into plain ones.

    Input pixel i reaches output pixel i * stride + k * dilation - padding through tap k. So the
    outputs of one phase of the stride all use the same taps, on inputs that are evenly spaced.
    """
    op = node.op
    stride, dilation = op.window.stride[axis], op.window.dilation[axis]
    found = []
    for phase in range(min(stride, op.size[axis])):
        start = phase + op.window.padding[axis][0]
        backwards = reversed(range(op.window.kernel[axis]))
        taps = [k for k in backwards if (start - k * dilation) % stride == 0]
        pixels = [(start - k * dilation) // stride for k in taps] or [0]
        spacing = pixels[1] - pixels[0] if len(pixels) > 1 else 1
        last = pixels[-1] + (op.size[axis] - 1 - phase) // stride
        found.append(_Phase(Span(phase, None, stride), taps, pixels[0], spacing, last))
    return found


def _halo_for(node: Node[prims.TransposeConv]) -> tuple[Pair, Pair]:
    """How far the windows reach beyond the input."""

    def along(axis: int) -> Pair:
        each, length = _phases(node, axis), node.input.shape[1 + axis]
        before = max(-phase.first for phase in each)
        return max(before, 0), max(max(phase.last for phase in each) + 1 - length, 0)

    return along(0), along(1)


@LAYOUTS.register(prims.TransposeConv)
def _transpose_conv_layout(node: Node[prims.TransposeConv], isa: InstructionSet) -> Layout:
    return choose_factors(node, isa).with_halo(_halo_for(node))


@MAIN_LOOPS.register(prims.TransposeConv)
def _transpose_conv(node: Node[prims.TransposeConv], scheduler: Scheduler) -> Iterator[Piece]:
    """A plain convolution for each phase of the stride, so that no zeros are multiplied."""
    factors, bounds = choose_factors(node, scheduler.isa), scheduler.bounds_of(node.output)
    data, weights = scheduler.data_of(node), centred_weights(node, factors)
    for down, across in product(_phases(node, axis=0), _phases(node, axis=1)):
        filters = weights[:, down.taps][:, :, across.taps]
        if not filters.size:
            filters = np.zeros((len(weights), 1, 1, 1), I32)
        kernel = scheduler.kernel(node.output.shape, (Span(), down.span, across.span, Span()))
        first = corners(data, (down.first, across.first), (1, 1), kernel.shape)
        window = Window(filters.shape[1:3], dilation=(down.dilation, across.dilation))
        sums = im2col_dot(kernel, factors, Im2col.of(factors, first, taps(data, window), filters))
        yield kernel, biased(kernel, sums, corrected_bias(node, factors, filters), bounds)


@LAYOUTS.register(prims.MatMul)
def _matmul_layout(node: Node[prims.MatMul], isa: InstructionSet) -> Layout:
    return choose_factors(node, isa).layout


@MAIN_LOOPS.register(prims.MatMul)
def _matmul(node: Node[prims.MatMul], scheduler: Scheduler) -> Iterator[Piece]:
    """The second matrix is packed anew for each sample. Its depth is a whole number of words."""
    factors, (batches, rows, columns) = choose_factors(node, scheduler.isa), node.output.shape
    data, kernel = scheduler.data_of(node), scheduler.kernel(node.output.shape)
    kernel.line_rank, kernel.tiling = dot_tiling(kernel.shape, (1,), kernel.isa)
    per_word, matrix = factors.per_word, node.inputs[1]
    depth, padded = data.shape[2] // per_word, max(columns, kernel.tiling.block)
    layout = Layout(factors.weights, node.op.weight_zero)
    packed = scheduler.scratch(matrix.name, (batches, depth, padded, per_word), layout)
    source = scheduler.view(matrix).split((batches, depth, per_word, columns))
    destination = packed.sliced([Span(), Span(), Span(0, columns), Span()]).transposed((0, 1, 3, 2))
    scheduler.copy(source, destination, scheduler.bounds_of(matrix))

    batch, words, lanes, word = packed.axes
    loop, spare_lanes = Axis(depth, per_word), Axis(padded - columns + 1, lanes.stride)
    weights = packed.with_axes((batch, Axis(rows, 0), Axis(columns, lanes.stride)))
    arguments = (
        kernel.walk(data.with_axes((*data.axes[:2], Axis(columns, 0))), [loop, word]),
        kernel.walk(weights, [words, spare_lanes, word]),
    )
    weight = CodeRange.of_type(matrix.dtype).moved(-node.op.weight_zero).magnitude
    each_word = weight * factors.stored.magnitude * per_word
    sums = dot_loop(
        kernel, factors, arguments, [loop], words.stride, lambda turns: turns * each_word
    )
    yield kernel, Expr(sums, scheduler.bounds_of(node.output))


@LAYOUTS.register(prims.DepthwiseConv)
def _depthwise_layout(node: Node[prims.DepthwiseConv], isa: InstructionSet) -> Layout:
    return choose_factors(node, isa).with_halo(node.op.window.padding)


@MAIN_LOOPS.register(prims.DepthwiseConv)
def _depthwise(node: Node[prims.DepthwiseConv], scheduler: Scheduler) -> Iterator[Piece]:
    """Canonical form has given it a multiplier of 1."""
    factors, data = choose_factors(node, scheduler.isa), scheduler.data_of(node)
    first, window = slide(data, node.op.window, node.output.shape)
    filters = centred_weights(node, factors)[0].transpose(2, 0, 1)
    is_narrow = factors.may_wrap or largest_sum(factors, filters.reshape(len(filters), -1)) < 2**31
    kernel = scheduler.kernel(node.output.shape)
    if factors.per_word > 1 and is_narrow and filters[0].size <= _MOST_UNROLLED_TAPS:
        sums = _in_words(kernel, first, window, filters, factors.per_word)
    else:
        sums = _one_by_one(kernel, first, window, filters.astype(I32 if is_narrow else I64))
    bias = corrected_bias(node, factors, filters)
    yield kernel, biased(kernel, sums, bias, scheduler.bounds_of(node.output))


def _in_words(
    kernel: KernelBuilder, first: BufferView, window: tuple[Axis, Axis], filters: Array, size: int
) -> int:
    """Interleaving `size` taps costs as much as multiplying them, so a tile's pixels share that."""
    _, _, width, channels = kernel.shape
    kernel.line_rank = along = 2 if width > 1 else 1
    kernel.tiling = tiling = depthwise_tiling(
        kernel.shape[along], channels, filters[0].size, kernel.isa
    )
    groups = list(_group_taps(*filters.shape[1:], size=size))
    weights = np.zeros((channels, len(groups), size), filters.dtype)
    unused = set(np.ndindex(*filters.shape[1:]))
    uses: dict[tuple[int, ...], list[Pair]] = defaultdict(list)
    for number, group in enumerate(groups):
        for place, tap in enumerate(group):
            if tap in unused:
                unused.remove(tap)
                weights[:, number, place] = filters[:, *tap]
        offsets = [down * window[0].stride + across * window[1].stride for down, across in group]
        for row in range(0, tiling.rows, tiling.share):
            moved = tuple(offset + row * first.axes[along].stride for offset in offsets)
            uses[moved].append((row // tiling.share, number))
    words = tuple(Word(offsets, tuple(each)) for offsets, each in sorted(uses.items()))
    packed = kernel.pack("weights", weights[block_channels(tiling, channels)].swapaxes(1, 2))
    return set_main_loop(kernel, DepthwiseLoop(kernel.walk(first, window), packed, words), I32)


def _group_taps(height: int, width: int, *, size: int) -> Iterator[list[Pair]]:
    """Up to `size` taps one above the other, and those of the last rows side by side if they fit.

    Taps that are left over go with neighbours that have been counted already.
    """
    for top in range(0, height, size):
        rows = range(top, min(top + size, height))
        span = min(size // len(rows), width)
        for left in (min(x, width - span) for x in range(0, width, span)):
            yield list(product(rows, range(left, left + span)))


def _one_by_one(
    kernel: KernelBuilder, first: BufferView, window: tuple[Axis, Axis], filters: Array
) -> int:
    channels, _, width = filters.shape
    kernel.tiling = tiling = Tiling(width_for(channels, kernel.isa))
    packed = kernel.pack("weights", np.moveaxis(filters[block_channels(tiling, channels)], 1, 3))
    nest = Tap(*window[0], width * tiling.block), Tap(*window[1], tiling.block)
    main_loop = ReduceLoop(kernel.walk(first, window), Fold.SUM, nest, filters.dtype, packed)
    return set_main_loop(kernel, main_loop, filters.dtype)
