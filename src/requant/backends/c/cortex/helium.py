"""Convolutions for Helium. A routine sums a few channels of many pixels, and `lanes` finishes them.

VMLADAV adds 16 products to an even-numbered register. There are eight of those, for four channels
of two pixels, or eight channels of one. Loads and products alternate, so that they overlap.
"""

import math
from collections.abc import Sequence

import numpy as np

from requant import prims
from requant.backends.c.cores import M55_TIMING, CKernel, Core
from requant.backends.c.cortex.assembly import AddressRegister, Routine, listed_registers
from requant.backends.c.cortex.lanes import LANES, Finisher, elementwise_kernel
from requant.backends.c.cortex.pooling import pooling_kernel
from requant.backends.c.cortex.strips import (
    Run,
    Strip,
    filters_and_bias,
    padded,
    stripe_within,
    tunable_convolution,
)
from requant.backends.c.function import CFunction, fits_nibbles
from requant.backends.c.source import AffineIndex
from requant.ir import Node
from requant.plan.arena import round_up
from requant.plan.fusion import Group
from requant.prims.bounds import Bounds

_VECTOR = 16
_SUMS = ("r0", "r2", "r4", "r6", "r8", "r10", "r12", "lr")
_DEPTHWISE_BLOCK = 8
_ENOUGH_PIXELS = 16  # to repay a call, and the loading of a block's multipliers
_MOST_PIXELS = 48
_MOST_GATHERED = 1024  # bytes
_CYCLES_PER_BYTE_COPIED = 0.25
_CYCLES_PER_CALL = 8


def _cycles(instruction: str, previous: str) -> int:
    """A vector instruction takes two, of which one overlaps an instruction of another unit."""
    if instruction.startswith("v"):
        return 2 if _unit(instruction) == _unit(previous) else 1
    if instruction.startswith("bne"):
        return M55_TIMING.branch
    return 1 + listed_registers(instruction) // 2


def _unit(instruction: str) -> str:
    if instruction.startswith(("vld", "vst", "vpush", "vpop")):
        return "memory"
    return "multiplier" if instruction.startswith(("vmul", "vmla")) else instruction[:1]


def _kernel(group: Group, bounds: Bounds) -> CKernel | None:
    if not group.anchor:
        return elementwise_kernel(group, bounds)
    if node := tunable_convolution(group):
        make = _convolution if isinstance(node.op, prims.Conv) else _depthwise
        return make(group, node, bounds)
    return pooling_kernel(group, M55_TIMING, sum_lanes=8, max_lanes=16)


def _stripe(group: Group) -> int:
    width = group.result.shape[2]
    return stripe_within(group, round_up(math.ceil(_ENOUGH_PIXELS / width), 1 + width % 2))


def _convolution(group: Group, node: Node[prims.WindowProduct], bounds: Bounds) -> CKernel:
    """Windows are read from the strip, unless gathering their runs (im2col) saves vectors."""
    _, _, width, channels = node.output.shape
    window, row = node.op.window, Strip(node)
    length = sum(run.length for run in row.runs)
    gathers = len(row.runs) * round_up(row.runs[0].length, _VECTOR) > round_up(length, _VECTOR)
    is_one_row = gathers or window.kernel == window.stride == (1, 1)
    stripe = _stripe(group) if is_one_row else 1
    together = min(stripe * width, 2)
    block, has_spare = len(_SUMS) // together, together == 2 and width % 2
    overrun = -row.runs[0].length % _VECTOR + (row.step if has_spare and not gathers else 0)
    strip, finisher = Strip(node, stripe, overrun), Finisher(group, node, bounds, block)

    runs = [Run(0, length)] if gathers else strip.runs
    step = round_up(length, _VECTOR) if gathers else strip.step
    most = min(max(_MOST_GATHERED // step, 2), _MOST_PIXELS) if gathers else _MOST_PIXELS
    tile = round_up(math.ceil(stripe * width / math.ceil(stripe * width / most)), together)
    patches = tile * step + _VECTOR if gathers else 0
    has_nibbles = fits_nibbles(node.inputs[1].array)
    gather, multiply = (
        _gathering(strip.runs),
        _multiplying(runs, step, together, strip.itemsize, has_nibbles=has_nibbles),
    )

    def write(f: CFunction) -> None:
        filters, _ = filters_and_bias(node)
        lanes = _VECTOR // strip.itemsize
        vectors = padded(filters.reshape(channels, len(runs), -1), block, 1, lanes)
        vectors = vectors.reshape(-1, block, vectors[0].size // lanes, lanes)
        if has_nibbles:
            vectors = vectors[:, 0::2] << 4 | vectors[:, 1::2] & 15
        weights = f.constants.add("weights", vectors.swapaxes(1, 2).astype(np.int8))
        f.line(f"int32_t *const sums = (int32_t *)({f.scratch} + {strip.nbytes + patches});")
        with strip.stripes(f) as at, f.loop("p", str(at.rows * width), step=tile) as p:
            count = f.index("count", f"least({tile}, {at.rows * width - p})")
            windows = f"&strip[{p * step}]"
            if gathers:
                windows = "patches"
                f.line(f"int8_t *const patches = (int8_t *){f.scratch} + {strip.nbytes};")
                with f.loop("i", str(count)) as i:
                    gather.call(f, f"&patches[{i * step}]", strip.corner(p + i))
            with f.loop("block", channels, step=block) as c:
                stream = f"&{weights}[{c // block * vectors[0].size}]"
                multiply.call(f, windows, stream, (count + (together - 1)) // together, "sums")
                finisher.write(f, at, p, c, count)

    counts = strip.pixel_counts
    calls = sum(math.ceil(count / tile) for count in counts) * math.ceil(channels / block)
    turns = sum(math.ceil(count / together) for count in counts) * math.ceil(channels / block)
    cycles = _cycles_of_calls(multiply, calls, turns) + finisher.cycles(calls * block // LANES)
    cycles += sum(counts) * (gather.cycles + _CYCLES_PER_CALL) if gathers else 0
    needs = strip.needs(patches + 4 * block * tile)
    return CKernel(write, cycles + strip.cycles(_CYCLES_PER_BYTE_COPIED), needs)


def _cycles_of_calls(routine: Routine, calls: int, turns: int) -> int:
    once = routine.cycles - routine.cycles_per_turn + _CYCLES_PER_CALL
    return calls * once + turns * routine.cycles_per_turn


def _gathering(runs: Sequence[Run]) -> Routine:
    """It copies whole vectors. What overshoots a run is overwritten, or meets weights of 0."""
    a = Routine("gather", "int8_t *patch, const int8_t *window", _cycles)

    def vector(a: Routine) -> None:
        a.emit("vldrb.8 q0, [r1], #16", "vstrb.8 q0, [r0], #16")

    place = 0
    for offset, length in runs:
        a.advance("r1", offset - place)
        whole = (length - 1) // _VECTOR
        a.repeat(whole, vector, "r2")
        a.emit("vldrb.8 q0, [r1]", f"vstrb.8 q0, [r0], #{length - whole * _VECTOR}")
        place = offset + whole * _VECTOR
    a.emit("bx lr")
    return a


def _multiplying(
    runs: Sequence[Run], step: int, together: int, itemsize: int, *, has_nibbles: bool
) -> Routine:
    """Each turn stores the sums of `together` pixels, whose windows are `step` bytes apart."""
    parameters = "const int8_t *windows, const int8_t *weights, int turns, int32_t *sums"
    a = Routine("multiply", parameters, _cycles)
    pointers, block = ("r5", "r7")[:together], len(_SUMS) // together

    bits, lanes = 8 * itemsize, _VECTOR // itemsize

    def vector(a: Routine, verb: str = "vmladava") -> None:
        for channel in range(block):
            weights = f"q{2 + channel % 2}"
            if not has_nibbles:
                a.emit(f"vldrb.s{bits} {weights}, [r1], #{lanes}")
            elif channel % 2:  # the low half of the bytes that the channel before it loaded
                a.emit(f"vshl.i{bits} q3, q3, #{bits - 4}", f"vshr.s{bits} q3, q3, #{bits - 4}")
            else:
                a.emit(f"vldrb.s{bits} q3, [r1], #{lanes}", f"vshr.s{bits} q2, q3, #4")
            for pixel, pointer in enumerate(pointers):
                if not channel:
                    a.emit(f"vldrb.8 q{pixel}, [{pointer}], #16")
                a.emit(f"{verb}.s{bits} {_SUMS[pixel * block + channel]}, q{pixel}, {weights}")

    a.emit("push {r4-r11, lr}", "mov r5, r0", "mov r11, r2")
    if together == 2:
        a.emit("mov r7, r0")
        a.advance("r7", step)
    with a.given_loop("r11"):
        vector(a, "vmladav")
        place = 0
        for offset, length in runs:
            for pointer in pointers:
                a.advance(pointer, offset - place)
            a.repeat(math.ceil(length / _VECTOR) - (not offset), vector, "r9")
            place = offset + round_up(length, _VECTOR)
        a.emit(f"stm r3!, {{{', '.join(_SUMS)}}}")
        for pointer in pointers:
            a.advance(pointer, together * step - place)
        loads = block // (1 + has_nibbles) * len(runs) * math.ceil(runs[0].length / _VECTOR)
        a.advance("r1", -loads * lanes)
    a.emit("pop {r4-r11, pc}")
    return a


def _depthwise(group: Group, node: Node[prims.WindowProduct], bounds: Bounds) -> CKernel:
    batch, rows, width, channels = node.output.shape
    block = _DEPTHWISE_BLOCK
    strip = Strip(node, _stripe(group), overrun=-channels % block * node.input.dtype.numpy.itemsize)
    slide, finisher = _sliding(strip), Finisher(group, node, bounds, block)

    def write(f: CFunction) -> None:
        filters, _ = filters_and_bias(node)
        vectors = padded(filters, block).reshape(-1, block, len(strip.taps)).swapaxes(1, 2)
        weights = f.constants.add("weights", vectors.astype(np.int8))
        f.line(f"int32_t *const sums = (int32_t *)({f.scratch} + {strip.nbytes});")
        with strip.stripes(f) as at, f.loop("block", channels, step=block) as c:
            slide.call(
                f,
                f"&strip[{c * strip.itemsize}]",
                f"&{weights}[{c * len(strip.taps)}]",
                at.rows,
                "sums",
            )
            finisher.write(f, at, AffineIndex(), c, at.rows * width)

    stripes, blocks = len(strip.pixel_counts), math.ceil(channels / block)
    cycles = _cycles_of_calls(slide, stripes * blocks, batch * rows * blocks)
    cycles += finisher.cycles(stripes * math.ceil(channels / LANES))
    needs = strip.needs(4 * block * strip.stripe * width)
    return CKernel(write, cycles + strip.cycles(_CYCLES_PER_BYTE_COPIED), needs)


def _sliding(strip: Strip) -> Routine:
    """Eight channels of a depthwise convolution. q0 sums the even ones, and q1 the odd."""
    parameters = "const int8_t *strip, const int8_t *weights, int rows, int32_t *sums"
    a = Routine("slide", parameters, _cycles)
    a.emit("vpush {d8-d9}")
    with a.given_loop("r2"):
        with a.loop(strip.width, "r12"):
            x, weights = (
                AddressRegister(a, register, range(-127, 128)) for register in ("r0", "r1")
            )
            for number, tap in enumerate(strip.taps):
                a.emit(f"vldrb.{'s16' if strip.itemsize == 1 else 8} q2, {x.at(tap)}")
                a.emit(f"vldrb.s16 q3, {weights.at(number * _DEPTHWISE_BLOCK)}")
                for total, half in (("q0", "b"), ("q1", "t")):
                    a.emit(f"vmull{half}.s16 {'q4' if number else total}, q2, q3")
                    if number:
                        a.emit(f"vadd.i32 {total}, {total}, q4")
            a.emit("vst20.32 {q0, q1}, [r3]", "vst21.32 {q0, q1}, [r3]!")
            x.move(strip.step)
            weights.move(0)
        a.advance("r0", strip.window.stride[0] * strip.pitch - strip.width * strip.step)
    a.emit("vpop {d8-d9}", "bx lr")
    return a


CORTEX_M55 = Core("cortex-m55", M55_TIMING, _kernel, header="helium.h", channel_multiple=LANES)
