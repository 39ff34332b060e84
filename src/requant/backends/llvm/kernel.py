"""The loop nest of a kernel. Its function takes the list of its arguments' addresses."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from requant.backends.llvm.code import ADDRESS, FunctionBuilder, Offset, at_most
from requant.backends.llvm.folds import _emit_gather, _emit_reduce
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.products import _emit_depthwise, _emit_dot
from requant.backends.llvm.steps import _emit_steps
from requant.backends.llvm.tile import RegisterTile, locate
from requant.backends.llvm.vectors import Vector
from requant.plan.alignment import ALIGNMENT
from requant.plan.kernels import DepthwiseLoop, DotLoop, GatherLoop, Kernel, ReduceLoop

_MAIN_LOOPS: dict[type, Callable[[Any, RegisterTile], list[Vector]]] = {
    DotLoop: _emit_dot,
    DepthwiseLoop: _emit_depthwise,
    ReduceLoop: _emit_reduce,
    GatherLoop: _emit_gather,
}


def emit_kernel(name: str, kernel: Kernel, isa: InstructionSet) -> str:
    code = FunctionBuilder(name, [ADDRESS])
    with _tiles(code, kernel, isa) as tile:
        results = (
            _MAIN_LOOPS[type(kernel.main_loop)](kernel.main_loop, tile) if kernel.main_loop else []
        )
        (_emit_rolled_steps if kernel.tiling.rolled else _emit_steps)(tile, results)
    return code.finish()


def _emit_rolled_steps(tile: RegisterTile, results: Sequence[Vector]) -> None:
    """The results wait on the stack, and each in turn is a tile of its own."""
    tiling = tile.kernel.tiling
    waiting = tile.code.on_stack(results[0].element, len(results) * tiling.lanes)
    for i, result in enumerate(results):
        (waiting + i * tiling.lanes).store(result)
    kernel = replace(tile.kernel, tiling=replace(tiling, rows=tiling.share))
    with tile.code.loop(len(results)) as turn:
        part = replace(tile, kernel=kernel, position=tile.position + turn * tiling.share)
        _emit_steps(part, [(waiting + turn * tiling.lanes).load(tiling.lanes)])


@contextmanager
def _tiles(code: FunctionBuilder, kernel: Kernel, isa: InstructionSet) -> Iterator[RegisterTile]:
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
        tile = RegisterTile(code, isa, kernel, pointers, _start(number, tiling.rows, kernel.length))
        if tiling.prefetch:
            _prefetch_weights(tile, line * tiles + number, kernel.lines * tiles)
        yield tile


def _prefetch_weights(tile: RegisterTile, part: Offset, parts: int) -> None:
    """Ask for one of so many parts of the next block's weights."""
    assert isinstance(tile.kernel.main_loop, DotLoop)
    weights = tile.kernel.main_loop.weights
    size = tile.kernel.arguments[weights].block_stride
    following = tile.pointers[weights] + size
    step = ALIGNMENT // following.element.itemsize
    turns = math.ceil(size / (step * parts))
    with tile.code.loop(turns) as turn:
        (following + (part * turns + turn) * step).prefetch()


def _start(number: Offset, size: int, total: int) -> Offset:
    """The last piece steps back, so as to end where the whole does."""
    return at_most(number * size, max(total - size, 0))
