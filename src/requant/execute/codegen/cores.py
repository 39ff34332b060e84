"""The loops that gather a tile's sums or extremes. Each gives a block for every row."""

from collections.abc import Callable, Sequence

import numpy as np

from requant.execute.codegen.code import Offset, Pointer
from requant.execute.codegen.instructions import dot
from requant.execute.codegen.tile import Place, Tile
from requant.execute.codegen.vectors import Vector, joined
from requant.execute.plan.kernels import I32, Core, Depthwise, Dot, Element, Pick, Sweep, Tap
from requant.prims import Fold


def emit_core(core: Core, tile: Tile) -> list[Vector]:
    match core:
        case Dot():
            return _dot(core, tile)
        case Depthwise():
            return _depthwise(core, tile)
        case Sweep():
            return [_sweep(core, tile, place) for place in tile.places(core.data)]
        case Pick():
            return _pick(core, tile)


def _dot(core: Dot, tile: Tile) -> list[Vector]:
    code, rows, weights = tile.code, tile.rows(core.data), tile.pointers[core.weights]
    outer, inner = core.taps[: core.flush], core.taps[core.flush :]
    totals = _registers(tile, core.total) if outer else []
    with code.loops([tap.turns for tap in outer], totals) as turns:
        along, across = _offsets(outer, turns)
        sums = _partial_sums(core, inner, tile, [row + along for row in rows], weights + across)
        totals[:] = (total + each.to(core.total) for total, each in zip(totals, sums, strict=False))
    return _blocks(totals or sums)


def _partial_sums(
    core: Dot, taps: Sequence[Tap], tile: Tile, rows: list[Pointer], weights: Pointer
) -> list[Vector]:
    code, width, (*others, last) = tile.code, tile.kernel.tiling.width, taps
    per_word = I32.itemsize // weights.element.itemsize
    unrolled = Tap(last.turns // core.unroll, *(stride * core.unroll for stride in last[1:]))
    sums = _registers(tile, core.partial)
    with code.loops([tap.turns for tap in (*others, unrolled)], sums) as turns:
        along, across = _offsets([*others, unrolled], turns)
        rows, weights = [row + along for row in rows], weights + across
        for turn in range(core.unroll):
            here = weights + turn * last.weight_stride
            starts = range(0, tile.kernel.tiling.block * per_word, width * per_word)
            columns = [(here + start).load(width * per_word) for start in starts]
            for i, row in enumerate(rows):
                word = (row + turn * last.stride).load(1, I32)
                data = word.shuffle([0] * width).bits_as(row.element)
                for j, column in enumerate(columns, start=i * len(columns)):
                    sums[j] = dot(tile.isa, sums[j], data, column)
    return sums


def _depthwise(core: Depthwise, tile: Tile) -> list[Vector]:
    tiling, first = tile.kernel.tiling, tile.places(core.data)[0]
    orders = np.reshape(tiling.order, (2, -1)).tolist()
    sides = [[lane for each in order for lane in (each, tiling.lanes + each)] for order in orders]
    sums = _registers(tile, I32)
    for offsets, uses in core.pairings:
        a, b = (tile.load(core.data, first, offset) for offset in offsets)
        for half, lanes in enumerate(sides):
            data = a.shuffle(lanes, b)
            for vector, pair in uses:
                weights = tile.pointers[core.weights] + (2 * pair + half) * tiling.lanes
                i = 2 * vector + half
                sums[i] = dot(tile.isa, sums[i], data, weights.load(tiling.lanes))
    return _blocks(sums)


_FOLDS: dict[Fold, Callable[[Vector, Vector], Vector]] = {
    Fold.SUM: Vector.__add__,
    Fold.MIN: Vector.minimum,
    Fold.MAX: Vector.maximum,
    Fold.ARGMAX: Vector.maximum,
}


def _sweep(core: Sweep, tile: Tile, first: Place) -> Vector:
    code, block = tile.code, tile.kernel.tiling.block
    is_sum, is_search = core.fold is Fold.SUM, core.fold is Fold.ARGMAX
    start = code.full(core.element, block) if is_sum else tile.load(core.data, first)
    # A search also carries the best index so far, and the present one.
    state = [start.to(core.element), *[code.full(I32, block)] * (2 * is_search)]
    with code.loops([tap.turns for tap in core.taps], state) as turns:
        along, across = _offsets(core.taps, turns)
        value = tile.load(core.data, first, along).to(core.element)
        if core.weights is not None:
            value *= (tile.pointers[core.weights] + across).load(block)
        if is_search:
            best, found, index = state
            state[1:] = value.compare(">", best).select(index, found), index + 1
        state[0] = _FOLDS[core.fold](state[0], value)
    return state[1] if is_search else state[0]


def _pick(core: Pick, tile: Tile) -> list[Vector]:
    (data,), (indices,) = tile.rows(core.data), tile.rows(core.indices)
    index = tile.code.index_or_fail(indices.load(1), core.axis.length)
    return [tile.load(core.data, [data], index * core.axis.stride).to(core.element)]


def _registers(tile: Tile, element: Element) -> list[Vector]:
    tiling = tile.kernel.tiling
    return [tile.code.full(element, tiling.width)] * (2 * tiling.rows // tiling.share)


def _blocks(registers: list[Vector]) -> list[Vector]:
    return [joined(registers[i : i + 2]) for i in range(0, len(registers), 2)]


def _offsets(taps: Sequence[Tap], turns: Sequence[Offset]) -> tuple[Offset, Offset]:
    """How far these turns have moved through the data, and through the weights."""
    pairs = list(zip(taps, turns, strict=True))
    along = sum((turn * tap.stride for tap, turn in pairs), 0)
    return along, sum((turn * tap.weight_stride for tap, turn in pairs), 0)
