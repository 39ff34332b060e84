"""The loops that sum products into a tile of registers. Each gives the tile's vectors."""

from collections.abc import Sequence

import numpy as np

from requant.backends.llvm.code import Pointer
from requant.backends.llvm.instructions import dot
from requant.backends.llvm.tile import RegisterTile
from requant.backends.llvm.vectors import Vector, joined
from requant.plan.kernels import I32, DepthwiseLoop, DotLoop, Element, Tap


def _emit_dot(main_loop: DotLoop, tile: RegisterTile) -> list[Vector]:
    rows, weights = tile.rows(main_loop.data), tile.pointers[main_loop.weights]
    outer, inner = main_loop.taps[: main_loop.flush], main_loop.taps[main_loop.flush :]
    totals = _registers(tile, main_loop.total) if outer else []
    with tile.taps(outer, totals) as (along, across):
        sums = _partial_sums(
            main_loop, inner, tile, [row + along for row in rows], weights + across
        )
        totals[:] = (
            total + each.to(main_loop.total) for total, each in zip(totals, sums, strict=False)
        )
    return _vectors(totals or sums)


def _partial_sums(
    main_loop: DotLoop,
    taps: Sequence[Tap],
    tile: RegisterTile,
    rows: list[Pointer],
    weights: Pointer,
) -> list[Vector]:
    *others, last = taps
    unrolled = Tap(
        last.turns // main_loop.unroll, *(stride * main_loop.unroll for stride in last[1:])
    )
    sums = _registers(tile, main_loop.partial)
    with tile.taps([*others, unrolled], sums) as (along, across):
        rows, weights = [row + along for row in rows], weights + across
        for turn in range(main_loop.unroll):
            columns = _columns(tile, weights + turn * last.weight_stride, rows[0].element)
            for i, row in enumerate(rows):
                data = _word(tile, row + turn * last.stride)
                for j, column in enumerate(columns, start=i * len(columns)):
                    sums[j] = dot(tile.isa, sums[j], data, column)
    return sums


def _emit_depthwise(main_loop: DepthwiseLoop, tile: RegisterTile) -> list[Vector]:
    tiling, first = tile.kernel.tiling, tile.places(main_loop.data)[0]
    orders = np.reshape(tiling.order, (2, -1)).tolist()
    sides = [[lane for each in order for lane in (each, tiling.lanes + each)] for order in orders]
    sums = _registers(tile, I32)
    for offsets, uses in main_loop.pairings:
        a, b = (tile.load(main_loop.data, first, offset) for offset in offsets)
        for half, lanes in enumerate(sides):
            data = a.shuffle(lanes, b)
            for vector, pair in uses:
                weights = tile.pointers[main_loop.weights] + (2 * pair + half) * tiling.lanes
                i = 2 * vector + half
                sums[i] = dot(tile.isa, sums[i], data, weights.load(tiling.lanes))
    return _vectors(sums)


def _word(tile: RegisterTile, data: Pointer) -> Vector:
    """One word in every lane of a register."""
    return data.load(1, I32).shuffle([0] * tile.kernel.tiling.width).bits_as(data.element)


def _columns(tile: RegisterTile, weights: Pointer, data: Element) -> list[Vector]:
    """A word for each channel of the block, a register at a time."""
    tiling, per_word = tile.kernel.tiling, I32.itemsize // data.itemsize
    starts = range(0, tiling.block, tiling.width)
    loaded = ((weights + start * per_word).load(tiling.width * per_word) for start in starts)
    return [each.to(np.dtype(f"int{8 * data.itemsize}")) for each in loaded]


def _registers(tile: RegisterTile, element: Element) -> list[Vector]:
    tiling = tile.kernel.tiling
    return [tile.code.full(element, tiling.width)] * (2 * tiling.rows // tiling.share)


def _vectors(registers: list[Vector]) -> list[Vector]:
    return [joined(registers[i : i + 2]) for i in range(0, len(registers), 2)]
