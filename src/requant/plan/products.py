"""Convolutions and matrix products, as dot products of words against packed weights."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from requant import prims
from requant.backends.llvm.isa import InstructionSet
from requant.ir import Node
from requant.numerics.windows import Window
from requant.ops import Span
from requant.plan import winograd
from requant.plan.cores import LAYOUTS, MAIN_LOOPS, Piece, biased, corners, slide, taps
from requant.plan.dots import dot_loop, im2col_dot
from requant.plan.factors import centred_weights, choose_factors, corrected_bias
from requant.plan.kernels import I32, Axis
from requant.plan.phases import _halo_for, phases
from requant.plan.runs import Im2col
from requant.plan.terms import Expr
from requant.plan.tiles import dot_tiling
from requant.plan.views import Layout
from requant.plan.workspace import Scheduler
from requant.prims.bounds import Interval


@LAYOUTS.register(prims.Conv)
def _conv_layout(node: Node, isa: InstructionSet) -> Layout:
    factors = choose_factors(node, isa)
    variant = winograd.choose_variant(node, factors, isa)
    return factors.with_halo(variant.halo(node) if variant else node.op.window.padding)


@MAIN_LOOPS.register(prims.Conv)
def _conv(node: Node, scheduler: Scheduler) -> Iterator[Piece]:
    """A kernel for each group."""
    factors, shape = choose_factors(node, scheduler.isa), node.output.shape
    data, weights = scheduler.data_of(node), centred_weights(node, factors)
    bias, bounds = corrected_bias(node, factors, weights), scheduler.bounds_of(node.output)
    if variant := winograd.choose_variant(node, factors, scheduler.isa):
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


@LAYOUTS.register(prims.TransposeConv)
def _transpose_conv_layout(node: Node, isa: InstructionSet) -> Layout:
    return choose_factors(node, isa).with_halo(_halo_for(node))


@MAIN_LOOPS.register(prims.TransposeConv)
def _transpose_conv(node: Node, scheduler: Scheduler) -> Iterator[Piece]:
    """A plain convolution for each phase of the stride, so that no zeros are multiplied."""
    factors, bounds = choose_factors(node, scheduler.isa), scheduler.bounds_of(node.output)
    data, weights = scheduler.data_of(node), centred_weights(node, factors)
    for down, across in product(phases(node, axis=0), phases(node, axis=1)):
        filters = weights[:, down.taps][:, :, across.taps]
        if not filters.size:
            filters = np.zeros((len(weights), 1, 1, 1), I32)
        kernel = scheduler.kernel(node.output.shape, (Span(), down.span, across.span, Span()))
        first = corners(data, (down.first, across.first), (1, 1), kernel.shape)
        window = Window(filters.shape[1:3], dilation=(down.dilation, across.dilation))
        sums = im2col_dot(kernel, factors, Im2col.of(factors, first, taps(data, window), filters))
        yield kernel, biased(kernel, sums, corrected_bias(node, factors, filters), bounds)


@LAYOUTS.register(prims.MatMul)
def _matmul_layout(node: Node, isa: InstructionSet) -> Layout:
    return choose_factors(node, isa).layout


@MAIN_LOOPS.register(prims.MatMul)
def _matmul(node: Node, scheduler: Scheduler) -> Iterator[Piece]:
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
    weight = Interval.of_type(matrix.dtype).moved(-node.op.weight_zero).magnitude
    each_word = weight * factors.stored.magnitude * per_word
    sums = dot_loop(
        kernel, factors, arguments, [loop], words.stride, lambda turns: turns * each_word
    )
    yield kernel, Expr(sums, scheduler.bounds_of(node.output))
