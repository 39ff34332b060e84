"""The code for a kernel's steps, on one block of channels."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from requant.backends.llvm.instructions import look_up, pack
from requant.backends.llvm.tile import Place, RegisterTile
from requant.backends.llvm.vectors import Vector
from requant.plan.kernels import F64, I32, I64, Element, Opcode, Step, interleaving

_CONSTANTS = (Opcode.CONSTANT, Opcode.LITERAL)
_UNDER_A_HALF = math.nextafter(0.5, 0)


def _emit_steps(tile: RegisterTile, results: Sequence[Vector]) -> None:
    """Run the steps on each vector of the tile. `results` are the core's, if there is one."""
    steps = tile.kernel.steps
    used = dict.fromkeys(step.argument for step in steps if step.argument is not None)
    places = {argument: tile.places(argument) for argument in used}
    for i in range(len(results) or 1):
        values: list[Vector] = []
        for step in steps:
            operands = [values[operand] for operand in step.operands]
            if step.opcode in _CONSTANTS:
                values.append(_constant(step, tile))
            elif step.opcode is Opcode.MAIN_LOOP:
                values.append(results[i])
            elif step.argument is not None:
                place = places[step.argument][i]
                values.append(_access(step, tile, step.argument, place, operands))
            elif step.opcode is Opcode.PACK:
                values.append(_pack(tile, operands[0], step.element))
            else:
                values.append(_ARITHMETIC[step.opcode](*operands).to(step.element))


def _constant(step: Step, tile: RegisterTile) -> Vector:
    """Loaded anew for each vector: held for the whole tile, constants would spill its sums."""
    lanes = tile.kernel.tiling.lanes
    if step.argument is None:
        return tile.code.full(step.element, lanes, step.offset)
    return (tile.pointers[step.argument] + step.offset).load(lanes, step.element)


def _access(
    step: Step, tile: RegisterTile, argument: int, place: Place, operands: list[Vector]
) -> Vector:
    tiling = tile.kernel.tiling
    if step.opcode is Opcode.LOAD:
        return tile.load(argument, place, step.offset).shuffle(tiling.order).to(step.element)
    if step.opcode is Opcode.LOOKUP:
        return look_up(tile.isa, place[0], *operands).to(step.element)
    (value,) = operands
    is_packed = value.element.itemsize == 2
    order = range(tiling.lanes) if is_packed else np.argsort(tiling.order).tolist()
    tile.store(argument, place, step.offset, value.to(step.element).shuffle(order))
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
