"""The loop nest of a kernel. Its function takes the list of its arguments' addresses."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from requant.backends.llvm import folds, products
from requant.backends.llvm.code import ADDRESS, Code, Offset, at_most
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.steps import emit_steps
from requant.backends.llvm.tile import Tile, locate
from requant.backends.llvm.vectors import Vector
from requant.plan import kernels
from requant.plan.alignment import ALIGNMENT
from requant.plan.kernels import Kernel

_CORES: dict[type, Callable[[Any, Tile], list[Vector]]] = {
    kernels.Dot: products.emit_dot,
    kernels.Depthwise: products.emit_depthwise,
    kernels.Sweep: folds.emit_sweep,
    kernels.Pick: folds.emit_pick,
}


def emit_kernel(name: str, kernel: Kernel, isa: InstructionSet) -> str:
    code = Code(name, [ADDRESS])
    with _tiles(code, kernel, isa) as tile:
        results = _CORES[type(kernel.core)](kernel.core, tile) if kernel.core else []
        (_emit_rolled_steps if kernel.tiling.rolled else emit_steps)(tile, results)
    return code.finish()


def _emit_rolled_steps(tile: Tile, results: Sequence[Vector]) -> None:
    """The results wait on the stack, and each in turn is a tile of its own."""
    tiling = tile.kernel.tiling
    waiting = tile.code.on_stack(results[0].element, len(results) * tiling.lanes)
    for i, result in enumerate(results):
        (waiting + i * tiling.lanes).store(result)
    kernel = replace(tile.kernel, tiling=replace(tiling, rows=tiling.share))
    with tile.code.loop(len(results)) as turn:
        part = replace(tile, kernel=kernel, position=tile.position + turn * tiling.share)
        emit_steps(part, [(waiting + turn * tiling.lanes).load(tiling.lanes)])


@contextmanager
def _tiles(code: Code, kernel: Kernel, isa: InstructionSet) -> Iterator[Tile]:
    tiling = kernel.tiling
    starts = [
        code.pointer(code.listed_address(code.parameters[0], i), access.element, access.reach)
        for i, access in enumerate(kernel.arguments)
    ]
    tiles = math.ceil(kernel.length / tiling.rows)
    nest = [kernel.lines, tiles]
    nest.insert(tiling.block_depth, math.ceil(kernel.channels / tiling.block))
    with code.loops(nest, []) as turns:
        block = turns.pop(tiling.block_depth)
        line, number = turns
        channel = _start(block, tiling.block, kernel.channels)
        pointers = [
            start
            + locate(line, access.line_axes)
            + channel * access.channel_stride
            + block * access.block_stride
            for start, access in zip(starts, kernel.arguments, strict=True)
        ]
        tile = Tile(code, isa, kernel, pointers, _start(number, tiling.rows, kernel.length))
        if tiling.prefetch:
            _prefetch_weights(tile, line * tiles + number, kernel.lines * tiles)
        yield tile


def _prefetch_weights(tile: Tile, part: Offset, parts: int) -> None:
    """Ask for one of so many parts of the next block's weights."""
    assert isinstance(tile.kernel.core, kernels.Dot)
    weights = tile.kernel.core.weights
    size = tile.kernel.arguments[weights].block_stride
    following = tile.pointers[weights] + size
    step = ALIGNMENT // following.element.itemsize
    turns = math.ceil(size / (step * parts))
    with tile.code.loop(turns) as turn:
        (following + (part * turns + turn) * step).prefetch()


def _start(number: Offset, size: int, total: int) -> Offset:
    """The last piece steps back, so as to end where the whole does."""
    return at_most(number * size, max(total - size, 0))
