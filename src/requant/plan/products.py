"""Convolutions and matrix products, as dot products of words against packed weights."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from requant import prims
from requant.backends.llvm.isa import InstructionSet
from requant.ir import Node
from requant.numerics.windows import Window
from requant.ops import Span
from requant.plan import tiles, winograd
from requant.plan.cores import CORES, LAYOUTS, Piece, biased, corners, slide, taps
from requant.plan.dots import convolve, dot
from requant.plan.factors import centred_weights, choose_factors, corrected_bias
from requant.plan.kernels import I32, Axis
from requant.plan.phases import margins_for, phases
from requant.plan.runs import Runs
from requant.plan.terms import Term
from requant.plan.views import Layout
from requant.plan.workspace import Workspace
from requant.prims.bounds import Interval


@LAYOUTS.register(prims.Conv)
def _conv_layout(node: Node, isa: InstructionSet) -> Layout:
    factors = choose_factors(node, isa)
    method = winograd.choose_method(node, factors, isa)
    return factors.framed(method.margins(node) if method else node.op.window.padding)


@CORES.register(prims.Conv)
def _conv(node: Node, workspace: Workspace) -> Iterator[Piece]:
    """A kernel for each group."""
    factors, shape = choose_factors(node, workspace.isa), node.output.shape
    data, weights = workspace.data_of(node), centred_weights(node, factors)
    bias, bounds = corrected_bias(node, factors, weights), workspace.bounds_of(node.output)
    if method := winograd.choose_method(node, factors, workspace.isa):
        draft, sums = winograd.convolve(node, method, factors, workspace)
        yield draft, biased(draft, sums, bias, bounds)
        return
    depth = weights.shape[3]
    for group, filters in enumerate(np.split(weights, data.shape[3] // depth)):
        draft = workspace.draft(shape, _channels(group, len(filters)))
        first, window = slide(data.sliced(_channels(group, depth)), node.op.window, shape)
        runs = Runs.of(factors, first, window, filters)
        yield draft, biased(draft, convolve(draft, factors, runs), bias, bounds)


def _channels(group: int, size: int) -> list[Span]:
    return [Span(), Span(), Span(), Span(group * size, (group + 1) * size)]


@LAYOUTS.register(prims.TransposeConv)
def _transpose_conv_layout(node: Node, isa: InstructionSet) -> Layout:
    return choose_factors(node, isa).framed(margins_for(node))


@CORES.register(prims.TransposeConv)
def _transpose_conv(node: Node, workspace: Workspace) -> Iterator[Piece]:
    """A plain convolution for each phase of the stride, so that no zeros are multiplied."""
    factors, bounds = choose_factors(node, workspace.isa), workspace.bounds_of(node.output)
    data, weights = workspace.data_of(node), centred_weights(node, factors)
    for down, across in product(phases(node, axis=0), phases(node, axis=1)):
        filters = weights[:, down.taps][:, :, across.taps]
        if not filters.size:
            filters = np.zeros((len(weights), 1, 1, 1), I32)
        draft = workspace.draft(node.output.shape, (Span(), down.span, across.span, Span()))
        first = corners(data, (down.first, across.first), (1, 1), draft.shape)
        window = Window(filters.shape[1:3], dilation=(down.dilation, across.dilation))
        sums = convolve(draft, factors, Runs.of(factors, first, taps(data, window), filters))
        yield draft, biased(draft, sums, corrected_bias(node, factors, filters), bounds)


@LAYOUTS.register(prims.MatMul)
def _matmul_layout(node: Node, isa: InstructionSet) -> Layout:
    return choose_factors(node, isa).layout


@CORES.register(prims.MatMul)
def _matmul(node: Node, workspace: Workspace) -> Iterator[Piece]:
    """The second matrix is packed anew for each sample. Its depth is a whole number of words."""
    factors, (batches, rows, columns) = choose_factors(node, workspace.isa), node.output.shape
    data, draft = workspace.data_of(node), workspace.draft(node.output.shape)
    draft.line_rank, draft.tiling = tiles.for_dot(draft.shape, (1,), draft.isa)
    per_word, matrix = factors.per_word, node.inputs[1]
    depth, padded = data.shape[2] // per_word, max(columns, draft.tiling.block)
    layout = Layout(factors.weights, node.op.weight_zero)
    packed = workspace.scratch(matrix.name, (batches, depth, padded, per_word), layout)
    source = workspace.view(matrix).split((batches, depth, per_word, columns))
    destination = packed.sliced([Span(), Span(), Span(0, columns), Span()]).transposed((0, 1, 3, 2))
    workspace.copy(source, destination, workspace.bounds_of(matrix))

    batch, words, lanes, word = packed.axes
    loop, spare_lanes = Axis(depth, per_word), Axis(padded - columns + 1, lanes.stride)
    weights = packed.with_axes((batch, Axis(rows, 0), Axis(columns, lanes.stride)))
    arguments = (
        draft.walk(data.with_axes((*data.axes[:2], Axis(columns, 0))), [loop, word]),
        draft.walk(weights, [words, spare_lanes, word]),
    )
    weight = Interval.of_type(matrix.dtype).moved(-node.op.weight_zero).magnitude
    each_word = weight * factors.stored.magnitude * per_word
    sums = dot(draft, factors, arguments, [loop], words.stride, lambda turns: turns * each_word)
    yield draft, Term(sums, workspace.bounds_of(node.output))
