"""The cores that treat each channel on its own. Each gives the tile's one vector."""

from collections.abc import Callable

from requant.backends.llvm.tile import RegisterTile
from requant.backends.llvm.vectors import Vector
from requant.plan.kernels import I32, GatherLoop, ReduceLoop
from requant.prims import Fold

_FOLDS: dict[Fold, Callable[[Vector, Vector], Vector]] = {
    Fold.SUM: Vector.__add__,
    Fold.MIN: Vector.minimum,
    Fold.MAX: Vector.maximum,
    Fold.ARGMAX: Vector.maximum,
}


def _emit_reduce(main_loop: ReduceLoop, tile: RegisterTile) -> list[Vector]:
    code, lanes, first = tile.code, tile.kernel.tiling.lanes, tile.rows(main_loop.data)
    is_sum, is_search = main_loop.fold is Fold.SUM, main_loop.fold is Fold.ARGMAX
    start = code.full(main_loop.element, lanes) if is_sum else tile.load(main_loop.data, first)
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
