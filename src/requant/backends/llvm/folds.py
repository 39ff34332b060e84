"""The cores that treat each channel on its own. Each gives the tile's one vector."""

from collections.abc import Callable

from requant.backends.llvm.tile import Tile
from requant.backends.llvm.vectors import Vector
from requant.plan.kernels import I32, Pick, Sweep
from requant.prims import Fold

_FOLDS: dict[Fold, Callable[[Vector, Vector], Vector]] = {
    Fold.SUM: Vector.__add__,
    Fold.MIN: Vector.minimum,
    Fold.MAX: Vector.maximum,
    Fold.ARGMAX: Vector.maximum,
}


def emit_sweep(core: Sweep, tile: Tile) -> list[Vector]:
    code, lanes, first = tile.code, tile.kernel.tiling.lanes, tile.rows(core.data)
    is_sum, is_search = core.fold is Fold.SUM, core.fold is Fold.ARGMAX
    start = code.full(core.element, lanes) if is_sum else tile.load(core.data, first)
    # A search also carries the best index so far, and the present one.
    state = [start.to(core.element), *[code.full(I32, lanes)] * (2 * is_search)]
    with tile.taps(core.taps, state) as (along, across):
        value = tile.load(core.data, first, along).to(core.element)
        if core.weights is not None:
            value *= (tile.pointers[core.weights] + across).load(lanes)
        if is_search:
            best, found, index = state
            state[1:] = value.compare(">", best).select(index, found), index + 1
        state[0] = _FOLDS[core.fold](state[0], value)
    return [state[1] if is_search else state[0]]


def emit_pick(core: Pick, tile: Tile) -> list[Vector]:
    (indices,) = tile.rows(core.indices)
    index = tile.code.index_or_fail(indices.load(1), core.axis.length)
    return [tile.load(core.data, tile.rows(core.data), index * core.axis.stride).to(core.element)]
