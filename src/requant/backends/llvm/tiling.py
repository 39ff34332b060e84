"""Choosing a register tile, by rough counts of the vector operations that each would take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernels import Tiling
from requant.ir import Shape

_OPERAND_REGISTERS = 4  # two of weights, one of data, one for a product
_MOST_SCATTERED_ROWS = 8  # more would outnumber the registers that hold addresses
_MOST_DEPTHWISE_VECTORS = 7
_TILE_OVERHEAD = 0.3  # what loading its weights costs a tile, in vectors
_SCATTER_OVERHEAD = 1.04  # for finding each row's address by division
_DOT_PAIRING_OVERHEAD = 1.06  # for loading twice the data per product
_DEPTHWISE_PAIRING_OVERHEAD = 1.4  # for joining two rows, which share fewer of their taps
_PREFETCHING_TILES = 4  # fewer cannot hide the wait
_CACHED_BYTES = 2**18  # what surely stays in a core's second-level cache


def width_for(channels: int, isa: InstructionSet) -> int:
    """The narrowest registers that need no more blocks than the widest."""
    return min(reversed(isa.widths), key=lambda width: math.ceil(channels / (2 * width)))


def dot_tiling(shape: Shape, line_ranks: Sequence[int], isa: InstructionSet) -> tuple[int, Tiling]:
    """How many axes to give to the lines, and the tiling.

    Tiles within the last axis find their rows by a stride. Others waste less on a narrow picture.
    """
    most_vectors = min((isa.registers - _OPERAND_REGISTERS) // 2, _MOST_SCATTERED_ROWS)
    costs: dict[tuple[int, Tiling], float] = {}
    for line_rank in line_ranks:
        lines, length = math.prod(shape[:line_rank]), math.prod(shape[line_rank:-1])
        is_scattered = length != shape[-2]
        for tiling in _tilings(length, shape[-1], most_vectors, isa):
            if not is_scattered or tiling.rows <= _MOST_SCATTERED_ROWS:
                cost = lines * _cost(tiling, length, shape[-1], _DOT_PAIRING_OVERHEAD)
                costs[line_rank, tiling] = cost * _SCATTER_OVERHEAD**is_scattered
    return min(costs, key=costs.__getitem__)


def depthwise_tiling(length: int, channels: int, taps: int, isa: InstructionSet) -> Tiling:
    tilings = _tilings(length, channels, _MOST_DEPTHWISE_VECTORS, isa)
    best = min(tilings, key=lambda each: _cost(each, length, channels, _DEPTHWISE_PAIRING_OVERHEAD))
    # A large window's weights crowd its data out of the nearest cache, unless a line shares them.
    return replace(best, interleaved=True, block_depth=1 if taps > 9 else 2)


def with_block_order(tiling: Tiling, positions: int, data_bytes: int, weight_bytes: int) -> Tiling:
    """Pass over the data for each block where that moves less than the weights for each tile."""
    if data_bytes < weight_bytes or weight_bytes > _CACHED_BYTES:
        prefetch = positions >= _PREFETCHING_TILES * tiling.rows
        return replace(tiling, block_depth=0, prefetch=prefetch)
    return tiling


def _tilings(
    length: int, channels: int, most_vectors: int, isa: InstructionSet
) -> Iterator[Tiling]:
    for rows in range(1, min(most_vectors, length) + 1):
        yield Tiling(width_for(channels, isa), rows)
    for rows in range(2, min(2 * most_vectors, length) + 1, 2):
        yield Tiling(width_for(2 * channels, isa), rows, paired=True)


def _cost(tiling: Tiling, length: int, channels: int, pairing_overhead: float) -> float:
    count = math.ceil(length / tiling.rows) * math.ceil(channels / tiling.block)
    return count * (tiling.rows / tiling.share + _TILE_OVERHEAD) * pairing_overhead**tiling.paired
