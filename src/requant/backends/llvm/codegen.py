"""The LLVM IR of a kernel: its loop nest and its steps. It makes no choice."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from llvmlite import ir

from requant.backends.llvm.buffers import ALIGNMENT
from requant.backends.llvm.ir_builder import (
    ADDRESS,
    FunctionBuilder,
    Offset,
    Pointer,
    Vector,
    at_most,
)
from requant.backends.llvm.isa import InstructionSet, look_up, pack, round_to_even, side_by_side
from requant.backends.llvm.kernels import (
    F64,
    I32,
    I64,
    DotLoop,
    Element,
    Kernel,
    Opcode,
    Step,
    interleaving,
)
from requant.backends.llvm.main_loops import emit_main_loop
from requant.backends.llvm.register_tile import Place, RegisterTile, locate
from requant.plan.views import Axis


def emit_kernel(name: str, kernel: Kernel, isa: InstructionSet) -> str:
    code = FunctionBuilder(name, [ADDRESS])
    starts = [
        code.pointer(code.listed_address(code.parameters[0], i), access.element, access.reach)
        for i, access in enumerate(kernel.arguments)
    ]
    if halo := kernel.halo:
        for offset, axes in halo.strips:
            _fill(code, starts[halo.buffer] + offset, axes, starts[halo.fill], kernel.tiling.lanes)
    with _tiles(code, kernel, isa, starts) as tile:
        results = emit_main_loop(tile)
        (_emit_rolled_steps if kernel.tiling.rolled else _emit_steps)(tile, results)
    return code.finish()


def _fill(
    code: FunctionBuilder, first: Pointer, axes: Sequence[Axis], fill: Pointer, most_lanes: int
) -> None:
    *outer, (length, _) = axes
    lanes = min(length, most_lanes)
    codes = fill.load_strided(lanes, 0)
    with code.loops([*(axis.length for axis in outer), math.ceil(length / lanes)], []) as turns:
        run = sum((turn * axis.stride for turn, axis in zip(turns, outer, strict=False)), 0)
        (first + run + _start(turns[-1], lanes, length)).store(codes)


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
def _tiles(
    code: FunctionBuilder, kernel: Kernel, isa: InstructionSet, starts: Sequence[Pointer]
) -> Iterator[RegisterTile]:
    tiling = kernel.tiling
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


_CONSTANTS = (Opcode.CONSTANT, Opcode.LITERAL)
_UNDER_A_HALF = math.nextafter(0.5, 0)


def _emit_steps(tile: RegisterTile, results: Sequence[Vector]) -> None:
    """Run the steps on each vector of the tile. `results` are the main loop's, if any."""
    steps = tile.kernel.steps
    used = dict.fromkeys(step.argument for step in steps if step.argument is not None)
    places = {argument: tile.places(argument) for argument in used}
    for i in range(len(results) or 1):
        values: list[Vector] = []
        for step in steps:
            operands = [values[operand] for operand in step.operands]
            if step.opcode in _CONSTANTS:
                values.append(tile.constant(step))
            elif step.opcode is Opcode.MAIN_LOOP:
                values.append(results[i])
            elif step.argument is not None:
                place = places[step.argument][i]
                values.append(_access(step, tile, step.argument, place, operands))
            elif step.opcode is Opcode.PACK:
                values.append(_pack(tile, operands[0], step.element))
            elif step.opcode is Opcode.ROUND_TO_EVEN:
                values.append(round_to_even(tile.isa, *operands))
            else:
                values.append(_ARITHMETIC[step.opcode](*operands).to(step.element))


def _access(
    step: Step, tile: RegisterTile, argument: int, place: Place, operands: list[Vector]
) -> Vector:
    tiling = tile.kernel.tiling
    if step.opcode is Opcode.LOAD:
        return tile.load(argument, place, step.offset).shuffle(tiling.order).to(step.element)
    value = operands[0]
    is_packed = value.element.itemsize == 2
    if step.opcode is Opcode.LOOKUP:
        entries = look_up(tile.isa, place[0], value)
        return (entries.shuffle(tiling.order) if is_packed else entries).to(step.element)
    order = range(tiling.lanes) if is_packed else np.argsort(tiling.order).tolist()
    vectors = [each.to(step.element).shuffle(order) for each in operands]
    if len(vectors) > 1:
        count = min(tiling.lanes, tile.kernel.channels)
        (place[0] + step.offset).store(side_by_side(vectors, count))
    else:
        tile.store(argument, place, step.offset, *vectors)
    return value


def _pack(tile: RegisterTile, x: Vector, element: Element) -> Vector:
    tiling = tile.kernel.tiling
    packed = pack(tile.isa, x, element)
    return packed if tiling.interleaved else packed.shuffle(interleaving(tiling.width))


def _multiply_high(
    x: Vector, multipliers: Vector, nudges: Vector, leans: Vector | None = None
) -> Vector:
    half = x.lanes // 2
    # Each wide lane has one of x in its low half. Its high half is never looked at.
    evens, odds = range(x.lanes), [lane | 1 for lane in range(x.lanes)]
    wide = x.shuffle([*evens, *odds]).bits_as(I64)
    total = _low_half(wide) * _low_half(multipliers) + nudges
    if leans is not None:
        total -= wide & leans
    return total.bits_as(I32).shuffle(2 * (i // 2 + i % 2 * half) + 1 for i in range(x.lanes))


def _low_half(wide: Vector) -> Vector:
    return (wide << 32) >> 32


def _round(x: Vector) -> Vector:
    """Adding exactly a half would round up the float just under it."""
    return x + x.like(_UNDER_A_HALF).call("llvm.copysign", x.value)


def _divide(a: Vector, b: Vector) -> Vector:
    if a.is_float:
        return a / b
    # The two divisors that can trap, 0 and -1, give the product instead.
    is_awkward = b.compare("==", 0) | b.compare("==", -1)
    divisor = is_awkward.select(b.like(1), b)
    # float64 divides int32 exactly, and unlike integer division it has vector instructions.
    quotient = (a.to(F64) / divisor.to(F64)).to(I32) if a.element == I32 else a / divisor
    return is_awkward.select(a * b, quotient)


_ARITHMETIC: dict[Opcode, Callable[..., Vector]] = {
    Opcode.CONVERT: lambda x: x,
    Opcode.ROUND: _round,
    Opcode.MULTIPLY_HIGH: _multiply_high,
    Opcode.ADD: operator.add,
    Opcode.SATURATING_ADD: lambda a, b: a.call("llvm.sadd.sat", b.value),
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: _divide,
    Opcode.MINIMUM: Vector.minimum,
    Opcode.MAXIMUM: Vector.maximum,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
    Opcode.SHIFT_LEFT: operator.lshift,
    Opcode.SHIFT_RIGHT: operator.rshift,
    Opcode.EQUAL: lambda a, b: a.compare("==", b),
    Opcode.GREATER: lambda a, b: a.compare(">", b),
    Opcode.GREATER_EQUAL: lambda a, b: a.compare(">=", b),
    Opcode.SELECT: lambda a, b, condition: condition.compare("!=", 0).select(a, b),
    Opcode.LEADING_ZEROS: lambda x: x.call("llvm.ctlz", ir.IntType(1)(0)),
}
"""Each result is then converted to its step's element type."""
