"""Convolutions for the DSP extension, whose SMLAD adds two products of 16-bit numbers.

Four channels are computed at a time, from one stream of words: their weights, then what
requantizes them. A convolution first widens the windows of two pixels to 16 bits (im2col).
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from requant import prims
from requant.backends.c.cores import M4_TIMING, CKernel, Core
from requant.backends.c.cortex.assembly import AddressRegister, Routine, Spilled, listed_registers
from requant.backends.c.cortex.pooling import pooling_kernel
from requant.backends.c.cortex.requantizing import BLOCK, Results
from requant.backends.c.cortex.strips import (
    Strip,
    padded,
    stripe_within,
    sums_fit,
    tunable_convolution,
)
from requant.backends.c.function import CFunction, fits_nibbles
from requant.backends.c.source import AffineIndex
from requant.ir import Array, Node
from requant.plan.arena import round_up
from requant.plan.fusion import Group
from requant.prims.bounds import Bounds

_SUMS = tuple(f"r{number}" for number in range(4, 12))
_CYCLES_PER_BYTE_COPIED = 0.8
_CYCLES_PER_CALL = 10


def _cycles(instruction: str, previous: str) -> int:
    """From the Cortex-M4's reference manual. A load that follows another is pipelined."""
    verb = instruction.split()[0]
    if verb == "ldr":
        return 1 if previous.startswith("ldr ") else M4_TIMING.load
    if verb == "bne":
        return M4_TIMING.branch
    return 3 if verb in ("ldrd", "strd") else 1 + listed_registers(instruction)


def _kernel(group: Group, bounds: Bounds) -> CKernel | None:
    if node := tunable_convolution(group):
        make = _convolution if isinstance(node.op, prims.Conv) else _depthwise
        return make(group, node, Results(group, node))
    return pooling_kernel(group, M4_TIMING, sum_lanes=4, max_lanes=4)


class _Field(NamedTuple):
    """How a channel's two weights come out of the word `w`: 2**excess times too large."""

    instructions: Sequence[str]
    register: str
    excess: int = 0


class _Packing(NamedTuple):
    """Each half of a word holds a weight of several channels."""

    half: Callable[..., Array]
    fields: Sequence[_Field]


_LOW_BYTE = _Field(["sxtb16 {w}, {w}"], "{w}")
_BYTES = _Packing(
    lambda a, b: a << 8 | b & 255, [_Field(["sxtb16 lr, {w}, ror #8"], "lr"), _LOW_BYTE]
)
_MERGED = _Packing(lambda a, b: 256 * a + b, [_Field([], "{w}", 8), _LOW_BYTE])
"""The word itself serves for a, once b's sum is taken off. That saves a register too."""
_NIBBLES = _Packing(
    lambda a, b, c, d: a << 12 | (b & 15) << 4 | (c & 15) << 8 | d & 15,
    [
        _Field(["and lr, {w}, #0xF0F0F0F0", "sxtb16 lr, lr, ror #8"], "lr", 4),
        _Field(["and lr, {w}, #0xF0F0F0F0", "sxtb16 lr, lr"], "lr", 4),
        _Field(
            ["lsl {w}, {w}, #4", "and {w}, {w}, #0xF0F0F0F0", "sxtb16 lr, {w}, ror #8"], "lr", 4
        ),
        _LOW_BYTE._replace(excess=4),
    ],
)


def _packing(node: Node[prims.WindowProduct]) -> _Packing | None:
    weights = node.inputs[1].array
    if fits_nibbles(weights):
        return _NIBBLES if sums_fit(node, 32 - 4) else None
    return _MERGED if sums_fit(node, 32 - 8) and weights.min() > -128 else _BYTES


def _convolution(group: Group, node: Node[prims.WindowProduct], results: Results) -> CKernel | None:
    packing = _packing(node)
    if packing is None:
        return None
    _, rows, width, channels = node.output.shape
    stripe = stripe_within(group, 1 + width % 2)
    pixels = min(stripe * width, 2)
    strip = Strip(node, stripe, overrun=-Strip(node).runs[0].length % 4)
    order = _column_order(strip, pixels)
    blocks, steps = math.ceil(channels / BLOCK), len(order) // 2
    widen, multiply = (
        _widening(strip, pixels),
        _multiplying(blocks, steps, pixels, packing, results),
    )
    columns = 4 * steps * pixels

    def write(f: CFunction) -> None:
        filters, count = np.pad(results.filters, ((0, 0), (0, 1)))[:, order], len(packing.fields)
        halves = packing.half(*(padded(filters, BLOCK)[first::count] for first in range(count)))
        by_step = halves.reshape(blocks, -1, steps, 2).swapaxes(1, 2)
        weights = f.constants.add("weights", results.stream(by_step.reshape(blocks, -1)))
        f.line(f"void *const columns = {f.scratch} + {strip.nbytes};")
        results.declare(f, strip.nbytes + columns)
        with strip.stripes(f) as at, f.loop("p", str(at.rows * width), step=pixels) as p:
            q = p + (pixels - 1)
            if pixels == 2 and width % 2 and (stripe == 1 or rows % 2):  # the last is done twice
                q = f.index("q", f"least({q}, {at.rows * width - 1})")
            widen.call(f, "columns", strip.corner(p), strip.corner(q))
            multiply.call(f, "columns", weights, *(results.pointer(f, at, p, x) for x in (p, q)))
            results.finish(f, at, p, q)

    calls = sum(math.ceil(count / pixels) for count in strip.pixel_counts)
    cycles = calls * (widen.cycles + multiply.cycles + 2 * _CYCLES_PER_CALL)
    cycles += strip.cycles(_CYCLES_PER_BYTE_COPIED) + results.cycles
    return CKernel(write, cycles, strip.needs(columns + pixels * results.pitch))


def _column_order(strip: Strip, pixels: int) -> list[int]:
    """The place in the window of each number of a column, or -1 where it belongs to none."""
    length = strip.runs[0].length // strip.itemsize
    in_word = (0, 2, 1, 3) if strip.itemsize == 1 else (0, 1)
    places = [word + each for word in range(0, length, len(in_word)) for each in in_word]
    places = places[:-2] if _ends_with_one_byte(strip, pixels) else places
    starts = range(0, len(strip.runs) * length, length)
    order = [start + place if place < length else -1 for start in starts for place in places]
    return order + [-1] * (len(order) % 4 if pixels == 1 else 0)


def _ends_with_one_byte(strip: Strip, pixels: int) -> bool:
    """Then only the even bytes of a run's last word are widened."""
    return strip.runs[0].length % 4 == 1 and pixels == 2


def _widening(strip: Strip, pixels: int) -> Routine:
    a = Routine("widen", "void *columns, const int8_t *first, const int8_t *second", _cycles)
    sources, evens, odds = ("r1", "r2")[:pixels], ("r3", "r4")[:pixels], ("r5", "r6")[:pixels]

    def word(a: Routine, *, is_one_byte: bool = False) -> None:
        a.emit(*(f"ldr {x}, [{source}], #4" for x, source in zip(odds, sources, strict=True)))
        widened = odds
        if strip.itemsize == 1:
            a.emit(*(f"sxtb16 {even}, {x}" for even, x in zip(evens, odds, strict=True)))
            a.emit(*(f"sxtb16 {x}, {x}, ror #8" for x in odds if not is_one_byte))
            widened = evens if is_one_byte else evens + odds
        a.emit(f"stm r0!, {{{', '.join(widened)}}}")

    a.emit("push {r4-r6, lr}")
    place = 0
    for offset, length in strip.runs:
        for source in sources:
            a.advance(source, offset - place)
        a.repeat(length // 4, word, "r12")
        if length % 4:
            word(a, is_one_byte=_ends_with_one_byte(strip, pixels))
        place = offset + round_up(length, 4)
    a.emit("pop {r4-r6, pc}")
    return a


def _multiplying(
    blocks: int, steps: int, pixels: int, packing: _Packing, results: Results
) -> Routine:
    """A step takes a word of each column, and the same two weights of each channel."""
    parameters = "const void *columns, const uint32_t *weights, void *first, void *second"
    a = Routine("multiply", parameters, _cycles)
    sums = [_SUMS[channel::BLOCK][:pixels] for channel in range(BLOCK)]
    firsts = range(0, BLOCK, len(packing.fields))  # the first channel of each word

    def products(a: Routine, word: str, first: int, xs: Sequence[str], *, starts: bool) -> None:
        for channel, field in enumerate(packing.fields, first):
            a.emit(*(each.format(w=word) for each in field.instructions))
            for total, x in zip(sums[channel], xs, strict=True):
                a.emit(_dual_product(total, x, field.register.format(w=word), starts=starts))

    def step_of_two_pixels(a: Routine, *, starts: bool = False) -> None:
        a.emit("ldrd r2, r3, [r0], #8")
        if packing is _MERGED:
            a.emit("ldrd r12, lr, [r1], #8")
            for word, first in zip(("r12", "lr"), firsts, strict=True):
                products(a, word, first, ("r2", "r3"), starts=starts)
            return
        for first in firsts:
            a.emit("ldr r12, [r1], #4")
            products(a, "r12", first, ("r2", "r3"), starts=starts)

    def two_steps_of_one_pixel(a: Routine, *, starts: bool = False) -> None:
        uses = [(x, first) for x in ("r2", "r3") for first in firsts]
        words = _SUMS[BLOCK:][: len(uses)]
        a.emit("ldrd r2, r3, [r0], #8", f"ldm r1!, {{{', '.join(words)}}}")
        for word, (x, first) in zip(words, uses, strict=True):
            products(a, word, first, [x], starts=starts and x == "r2")

    step = step_of_two_pixels if pixels == 2 else two_steps_of_one_pixel
    a.emit("push {r0, r2-r11, lr}", "sub sp, #8")
    with a.loop(blocks, Spilled(0, "r2")):
        a.emit("ldr r0, [sp, #8]")
        step(a, starts=True)
        a.repeat(steps * pixels // 2 - 1, step, Spilled(4, "r2"))
        a.comment("the sums are whole")
        for first in firsts:
            if packing is _MERGED:
                both = zip(sums[first], sums[first + 1], strict=True)
                a.emit(*(f"sub {x}, {x}, {y}" for x, y in both))
            for channel, field in enumerate(packing.fields, first):
                results.scale(a, sums[channel], field.excess, ("r2", "r3", "r12", "lr", "r0"))
        a.emit("ldrd r2, r3, [sp, #12]")
        for pixel, pointer in enumerate(("r2", "r3")[:pixels]):
            results.store(a, [channel[pixel] for channel in sums], pointer)
        a.emit("strd r2, r3, [sp, #12]")
    a.emit("add sp, #20", "pop {r4-r11, pc}")
    return a


def _dual_product(total: str, x: str, weights: str, *, starts: bool) -> str:
    return f"smuad {total}, {x}, {weights}" if starts else f"smlad {total}, {x}, {weights}, {total}"


def _depthwise(group: Group, node: Node[prims.WindowProduct], results: Results) -> CKernel:
    x = node.input
    strip = Strip(node, overrun=-x.shape[3] % BLOCK * x.dtype.numpy.itemsize)
    blocks, odd = math.ceil(x.shape[3] / BLOCK), len(strip.taps) % 2
    slide = _sliding(strip, blocks, results)

    def write(f: CFunction) -> None:
        filters = padded(results.filters, BLOCK).reshape(blocks, BLOCK, -1)
        alone = filters[:, :, :odd].reshape(blocks, -1)
        pairs = filters[:, :, odd:].reshape(blocks, BLOCK, -1, 2).swapaxes(1, 2).reshape(blocks, -1)
        weights = f.constants.add("weights", results.stream(np.hstack([alone, pairs])))
        results.declare(f, strip.nbytes)
        with strip.stripes(f) as at:
            slide.call(f, "strip", weights, results.pointer(f, at, AffineIndex(), AffineIndex()))
            results.finish(f, at, AffineIndex(), AffineIndex((), strip.width - 1))

    cycles = len(strip.pixel_counts) * (slide.cycles + _CYCLES_PER_CALL)
    cycles += strip.cycles(_CYCLES_PER_BYTE_COPIED) + results.cycles
    return CKernel(write, cycles, strip.needs(strip.width * results.pitch))


def _sliding(strip: Strip, blocks: int, results: Results) -> Routine:
    """A row of a depthwise convolution. Taps go in pairs, and their weights have 16 bits."""
    a = Routine("slide", "const int8_t *strip, const uint32_t *weights, void *out", _cycles)
    sums, weights = _SUMS[:BLOCK], _SUMS[BLOCK:]
    taps, odd = strip.taps, len(strip.taps) % 2

    def one_tap(x: AddressRegister) -> None:
        a.emit("ldrd r8, r9, [r1], #8", f"ldr r3, {x.at(0)}")
        if strip.itemsize == 1:
            a.emit("sxtb16 r12, r3", "smulbb r4, r12, r8", "smultb r6, r12, r9")
            a.emit("sxtb16 r12, r3, ror #8", "smulbt r5, r12, r8", "smultt r7, r12, r9")
        else:
            a.emit(f"ldr r12, {x.at(4)}", "smulbb r4, r3, r8", "smultt r5, r3, r8")
            a.emit("smulbb r6, r12, r9", "smultt r7, r12, r9")

    def two_taps(x: AddressRegister, tap: int) -> None:
        a.emit("ldm r1!, {r8-r11}")
        for word in range(strip.itemsize):
            a.emit(f"ldr r3, {x.at(taps[tap] + 4 * word)}")
            a.emit(f"ldr r12, {x.at(taps[tap + 1] + 4 * word)}")
            a.emit("pkhbt lr, r3, r12, lsl #16", "pkhtb r3, r12, r3, asr #16")
            halves = (
                ("lr", "lr, ror #8", "r3", "r3, ror #8") if strip.itemsize == 1 else ("lr", "r3")
            )
            for channel, both in enumerate(halves, 2 * word):
                if strip.itemsize == 1:
                    a.emit(f"sxtb16 r12, {both}")
                codes = "r12" if strip.itemsize == 1 else both
                a.emit(_dual_product(sums[channel], codes, weights[channel], starts=not tap))

    a.emit("push {r1, r4-r11, lr}", "sub sp, #8")
    with a.loop(strip.width, Spilled(0, "r3")):
        a.emit("ldr r1, [sp, #8]")
        with a.loop(blocks, Spilled(4, "r3")):
            x = AddressRegister(a, "r0", range(-255, 4096))
            if odd:
                one_tap(x)
            for tap in range(odd, len(taps), 2):
                two_taps(x, tap)
            a.comment("the sums are whole")
            for total in sums:
                results.scale(a, [total], 0, (*weights, "r3"))
            results.store(a, sums, "r2")
            x.move(BLOCK * strip.itemsize)
        a.advance("r0", strip.step - blocks * BLOCK * strip.itemsize)
    a.emit("add sp, #12", "pop {r4-r11, pc}")
    return a


CORTEX_M4 = Core("cortex-m4", M4_TIMING, _kernel, header="dsp.h", channel_multiple=BLOCK)
