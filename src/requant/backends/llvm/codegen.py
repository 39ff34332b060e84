"""The LLVM IR of a kernel: its loop nest, its main loop and its steps. It makes no choice."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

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
    joined,
)
from requant.backends.llvm.isa import InstructionSet, dot, interleave, look_up, pack, round_to_even
from requant.backends.llvm.kernels import (
    F64,
    I32,
    I64,
    DepthwiseLoop,
    DotLoop,
    Element,
    GatherLoop,
    Kernel,
    Opcode,
    ReduceLoop,
    Step,
    Tap,
    interleaving,
)
from requant.plan.views import Axis
from requant.prims import Fold

Place = Sequence[Pointer]
"""Where an argument is for the one or two rows that share a vector."""


@dataclass(frozen=True)
class RegisterTile:
    code: FunctionBuilder
    isa: InstructionSet
    kernel: Kernel
    pointers: Sequence[Pointer]
    """For each argument, its place for this line and block."""
    position: Offset
    """Of the first row."""

    def rows(self, argument: int) -> list[Pointer]:
        """The argument's place for each row of the tile."""
        axes, start = self.kernel.arguments[argument].axes, self.pointers[argument]
        rows = range(self.kernel.tiling.rows)
        if len(axes) > 1:
            return [start + locate(self.position + row, axes) for row in rows]
        stride = axes[0].stride if axes else 0
        first = start + self.position * stride
        return [first + row * stride for row in rows]

    def places(self, argument: int) -> list[Place]:
        """The same, for each vector of the tile."""
        rows, share = self.rows(argument), self.kernel.tiling.share
        return [rows[i : i + share] for i in range(0, len(rows), share)]

    @contextmanager
    def taps(self, taps: Sequence[Tap], carried: list[Vector]) -> Iterator[tuple[Offset, Offset]]:
        """Loops that give how far they have moved through the data, and through the weights."""
        with self.code.loops([tap.turns for tap in taps], carried) as turns:
            pairs = list(zip(taps, turns, strict=True))
            along = sum((turn * tap.stride for tap, turn in pairs), 0)
            yield along, sum((turn * tap.weight_stride for tap, turn in pairs), 0)

    def load(self, argument: int, place: Place, offset: Offset = 0) -> Vector:
        """A vector in the order of the channels. Lanes beyond the last channel hold zeros.

        Were they to repeat it, LLVM 22 would take two int64 channels for a broadcast on AVX-512.
        """
        block, stride = self.kernel.tiling.block, self.kernel.arguments[argument].channel_stride
        if self._rows_adjoin(argument):
            return (place[0] + offset).load(self.kernel.tiling.lanes)
        count = min(block, self.kernel.channels)
        lanes = [min(lane, count) for lane in range(block)]
        loaded = ((row + offset).load_strided(count, stride) for row in place)
        return joined([each.shuffle(lanes, each.like(0)) for each in loaded])

    def store(self, argument: int, place: Place, offset: int, vector: Vector) -> None:
        block, stride = self.kernel.tiling.block, self.kernel.arguments[argument].channel_stride
        if self._rows_adjoin(argument):
            return (place[0] + offset).store(vector)
        count = min(block, self.kernel.channels)
        for i, row in enumerate(place):
            (row + offset).store_strided(
                vector.shuffle(range(i * block, i * block + count)), stride
            )
        return None

    def _rows_adjoin(self, argument: int) -> bool:
        """Whether each row's block starts where that of the row before it ends."""
        access, block = self.kernel.arguments[argument], self.kernel.tiling.block
        strides = [*(axis.stride for axis in access.axes), access.channel_stride]
        return strides == [block, 1] and self.kernel.channels == block


def locate(number: Offset, axes: Sequence[Axis]) -> Offset:
    """The offset of the element with this number, counting along the last axis first."""
    offset: Offset = 0
    for axis in reversed(axes[1:]):
        number, along = divmod(number, axis.length)
        offset = offset + along * axis.stride
    return offset + number * axes[0].stride if axes else 0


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
    with tile.taps([*others, unrolled], sums) as (along, across):
        rows, weights = [row + along for row in rows], weights + across
        for turn in range(main_loop.unroll):
            columns = _columns(tile, weights + turn * last.weight_stride, rows[0].element)
            for i, row in enumerate(rows):
                data = _word(tile, row + turn * last.stride)
                for j, column in enumerate(columns, start=i * len(columns)):
                    sums[j] = dot(tile.isa, sums[j], data, column)
    return sums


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
        return _constant(step, tile)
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
                values.append(_constant(step, tile))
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
    (value,) = operands
    is_packed = value.element.itemsize == 2
    if step.opcode is Opcode.LOOKUP:
        entries = look_up(tile.isa, place[0], value)
        return (entries.shuffle(tiling.order) if is_packed else entries).to(step.element)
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


_MAIN_LOOPS: dict[type, Callable[[Any, RegisterTile], list[Vector]]] = {
    DotLoop: _emit_dot,
    DepthwiseLoop: _emit_depthwise,
    ReduceLoop: _emit_reduce,
    GatherLoop: _emit_gather,
}
