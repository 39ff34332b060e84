"""The LLVM IR of each kind of main loop."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from requant.backends.llvm.ir_builder import (
    Pointer,
    Vector,
    joined,
)
from requant.backends.llvm.isa import dot, interleave
from requant.backends.llvm.kernels import (
    I32,
    DepthwiseLoop,
    DotLoop,
    Element,
    GatherLoop,
    Opcode,
    ReduceLoop,
    Tap,
)
from requant.backends.llvm.register_tile import RegisterTile
from requant.prims import Fold


def emit_main_loop(tile: RegisterTile) -> list[Vector]:
    """Its result for each vector of the tile, if the kernel has one."""
    main_loop = tile.kernel.main_loop
    return _EMITTERS[type(main_loop)](main_loop, tile) if main_loop else []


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
    count = len(sums)
    sums += [sums[0].like(0)] * (count * (main_loop.chains - 1))
    with tile.taps([*others, unrolled], sums) as (along, across):
        rows, weights = [row + along for row in rows], weights + across
        for turn in range(main_loop.unroll):
            columns = _columns(tile, weights + turn * last.weight_stride, rows[0].element)
            for i, row in enumerate(rows):
                data = _word(tile, row + turn * last.stride)
                first = turn % main_loop.chains * count + i * len(columns)
                for j, column in enumerate(columns, first):
                    sums[j] = dot(tile.isa, sums[j], data, column)
    return [reduce(Vector.__add__, sums[j::count]) for j in range(count)]


def _emit_depthwise(main_loop: DepthwiseLoop, tile: RegisterTile) -> list[Vector]:
    tiling, first = tile.kernel.tiling, tile.places(main_loop.data)[0]
    sums, element = _registers(tile, I32), first[0].element
    per_word = I32.itemsize // element.itemsize
    zeros, size = tile.code.full(element, tiling.lanes), tiling.width * per_word
    for offsets, uses in main_loop.words:
        parts = [tile.load(main_loop.data, first, offset) for offset in offsets]
        parts += [zeros] * (per_word - len(parts))
        for half, data in enumerate(interleave(tile.isa, parts, tiling.order)):
            for vector, word in uses:
                weights = tile.pointers[main_loop.weights] + (2 * word + half) * size
                i = 2 * vector + half
                sums[i] = dot(tile.isa, sums[i], data, weights.load(size))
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
    """What the tile's sums start from."""
    tiling = tile.kernel.tiling
    return _initial_sums(tile, element).halves() * (tiling.rows // tiling.share)


def _initial_sums(tile: RegisterTile, element: Element) -> Vector:
    step = next(step for step in tile.kernel.steps if step.opcode is Opcode.MAIN_LOOP)
    if step.element == element:
        return tile.constant(step)
    return tile.code.full(element, tile.kernel.tiling.lanes)


def _vectors(registers: list[Vector]) -> list[Vector]:
    return [joined(registers[i : i + 2]) for i in range(0, len(registers), 2)]


_FOLDS: dict[Fold, Callable[[Vector, Vector], Vector]] = {
    Fold.SUM: Vector.__add__,
    Fold.MIN: Vector.minimum,
    Fold.MAX: Vector.maximum,
    Fold.ARGMAX: Vector.maximum,
}


def _emit_reduce(main_loop: ReduceLoop, tile: RegisterTile) -> list[Vector]:
    code, lanes, first = tile.code, tile.kernel.tiling.lanes, tile.rows(main_loop.data)
    is_sum, is_search = main_loop.fold is Fold.SUM, main_loop.fold is Fold.ARGMAX
    start = _initial_sums(tile, main_loop.element) if is_sum else tile.load(main_loop.data, first)
    # A search also carries the best index so far, and the present one.
    state = [start.to(main_loop.element), *[code.full(I32, lanes)] * (2 * is_search)]
    with tile.taps(main_loop.taps, state) as (along, across):
        value = tile.load(main_loop.data, first, along).to(main_loop.element)
        if main_loop.weights is not None:
            value *= (tile.pointers[main_loop.weights] + across).load(lanes)
        if is_search:
            best, found, index = state
            state[1:] = value.compare(">", best).select(index, found), index + 1
        state[0] = _FOLDS[main_loop.fold](state[0], value)
    return [state[1] if is_search else state[0]]


def _emit_gather(main_loop: GatherLoop, tile: RegisterTile) -> list[Vector]:
    (indices,) = tile.rows(main_loop.indices)
    index = tile.code.index_or_fail(indices.load(1), main_loop.axis.length)
    return [
        tile.load(main_loop.data, tile.rows(main_loop.data), index * main_loop.axis.stride).to(
            main_loop.element
        )
    ]


_EMITTERS: dict[type, Callable[[Any, RegisterTile], list[Vector]]] = {
    DotLoop: _emit_dot,
    DepthwiseLoop: _emit_depthwise,
    ReduceLoop: _emit_reduce,
    GatherLoop: _emit_gather,
}
