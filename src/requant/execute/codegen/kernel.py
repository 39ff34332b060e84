"""The loop nest of a kernel. Its function takes the list of its arguments' addresses."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from requant.execute.codegen.code import ADDRESS, Code, Offset, at_most
from requant.execute.codegen.cores import emit_core
from requant.execute.codegen.steps import emit_steps
from requant.execute.codegen.tile import Tile, locate
from requant.execute.isa import InstructionSet
from requant.execute.plan.kernels import Kernel


def emit_kernel(name: str, kernel: Kernel, isa: InstructionSet) -> str:
    code = Code(name, [ADDRESS])
    with _tiles(code, kernel, isa) as tile:
        results = emit_core(kernel.core, tile) if kernel.core else [None]
        used = dict.fromkeys(step.argument for step in kernel.steps)
        places = {argument: tile.places(argument) for argument in used if argument is not None}
        for i, result in enumerate(results):
            emit_steps(tile, {argument: each[i] for argument, each in places.items()}, result)
    return code.finish()


@contextmanager
def _tiles(code: Code, kernel: Kernel, isa: InstructionSet) -> Iterator[Tile]:
    tiling = kernel.tiling
    starts = [
        code.pointer(code.listed_address(code.parameters[0], i), access.element, access.reach)
        for i, access in enumerate(kernel.arguments)
    ]
    blocks = [math.ceil(kernel.channels / tiling.block)]
    places = [kernel.lines, math.ceil(kernel.length / tiling.rows)]
    with code.loops(blocks + places if tiling.blocks_first else places + blocks, []) as turns:
        block, line, number = turns if tiling.blocks_first else (turns[2], *turns[:2])
        channel = _start(block, tiling.block, kernel.channels)
        pointers = [
            start
            + locate(line, access.line_axes)
            + channel * access.channel_stride
            + block * access.block_stride
            for start, access in zip(starts, kernel.arguments, strict=True)
        ]
        yield Tile(code, isa, kernel, pointers, _start(number, tiling.rows, kernel.length))


def _start(number: Offset, size: int, total: int) -> Offset:
    """The last piece steps back, so as to end where the whole does."""
    return at_most(number * size, max(total - size, 0))
