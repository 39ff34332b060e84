"""Choosing the size of a register tile."""

import math
from collections.abc import Sequence

from requant.execute.isa import InstructionSet
from requant.ir import Shape

_OPERAND_REGISTERS = 4  # two of weights, one of data, one for a product
_MOST_ROWS = 8  # more would outnumber the registers that hold addresses
_TILE_OVERHEAD = 0.5  # what loading its weights costs a tile, in rows
_SCATTER_OVERHEAD = 1.04  # for finding each row's address by division
_CACHED_BYTES = 2**18  # what surely stays in a core's second-level cache


def width_for(channels: int, isa: InstructionSet) -> int:
    """The narrowest registers that need no more blocks than the widest."""
    return min(reversed(isa.widths), key=lambda width: math.ceil(channels / (2 * width)))


def most_rows(isa: InstructionSet) -> int:
    return min((isa.registers - _OPERAND_REGISTERS) // 2, _MOST_ROWS)


def rows_for(length: int, most: int) -> int:
    return min(range(min(most, length), 0, -1), key=lambda rows: _cost(length, rows))


def arrange(positions: Shape, line_ranks: Sequence[int], most: int) -> tuple[int, int]:
    """How many axes to give to the lines, and the rows of a tile, for the least wasted work.

    Tiles within the last axis find their rows by a stride. Others waste less on a narrow picture.
    """

    def cost(line_rank: int) -> float:
        lines, length = math.prod(positions[:line_rank]), math.prod(positions[line_rank:])
        overhead = 1.0 if length == positions[-1] else _SCATTER_OVERHEAD
        return lines * _cost(length, rows_for(length, most)) * overhead

    line_rank = min(line_ranks, key=cost)
    return line_rank, rows_for(math.prod(positions[line_rank:]), most)


def blocks_go_first(data_bytes: int, weight_bytes: int) -> bool:
    """Whether to pass over the data for each block, rather than over the weights for each tile."""
    return data_bytes < min(weight_bytes, _CACHED_BYTES) or weight_bytes > _CACHED_BYTES


def _cost(length: int, rows: int) -> float:
    return math.ceil(length / rows) * (rows + _TILE_OVERHEAD)
