"""Convolutions for the DSP extension, whose SMLAD adds two products of 16-bit numbers.

Four channels are computed at a time, from one stream of words: their weights, then what
requantizes them. A convolution first widens the windows of two pixels to 16 bits (im2col).

Its weights stay 8 bits. Each half of a word holds 256 a + b, for the weights of two channels.
SXTB16 takes out b. The word itself serves for a, whose sum is then (that sum - b's) / 256. That
saves an instruction and a register, wherever a's sums fit in 24 bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from requant import prims
from requant.backends.c.cores import M4_TIMING, Core, Kernel
from requant.backends.c.cortex.assembly import Cursor, Routine, Spilled, listed_registers
from requant.backends.c.cortex.pooling import pooling_kernel
from requant.backends.c.cortex.strips import (
    Run,
    Strip,
    Stripe,
    filters_and_bias,
    int8_convolution,
    padded,
    stripe_within,
)
from requant.backends.c.elementwise import finish
from requant.backends.c.function import Function
from requant.backends.c.portable import epilogue_cycles
from requant.backends.c.source import Index, Register
from requant.ir import Array, DType, Node, is_a
from requant.numerics.rounding import Rounding
from requant.plan.arena import round_up
from requant.plan.fusion import Group
from requant.prims.bounds import Bounds, Interval, channel_bounds

_BLOCK = 4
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


@dataclass(frozen=True, eq=False)
class _Requantizer:
    """Sums to codes: SMMLAR of a doubled sum rounds once, and what it adds rounds the shift."""

    node: Node[prims.Rescale]
    filters: Array
    table: Array
    """For each channel: twice the bias, the multiplier, what SMMLAR adds, and the shifts."""
    is_usual: bool
    """Whether all shifts are to the right, and so short that the zero point can precede them."""

    @classmethod
    def of(cls, group: Group, anchor: Node[prims.WindowProduct]) -> "_Requantizer | None":
        readers = [node for node in group.epilogue if anchor.output in node.inputs]
        node = readers[0] if len(readers) == 1 else None
        if not is_a(node, prims.Rescale):
            return None
        op, (filters, bias) = node.op, filters_and_bias(anchor)
        multipliers, shifts = (
            np.broadcast_to(each.array, bias.shape).astype(np.int64) for each in node.inputs[1:]
        )
        ends = np.array(channel_bounds(anchor, Interval.of_type(DType.INT8)), np.int64)
        is_plain = (op.rounding, op.to, op.x_zero) == (Rounding.DOUBLE, DType.INT8, 0)
        if not is_plain or multipliers.min() < 0 or np.abs(ends).max() >= 2**31:
            return None

        # A dead channel often has a vast bias and shift. It needs neither, as its code is known.
        lowest, highest = op.evaluate(ends, multipliers, shifts).astype(np.int64)
        lives = lowest != highest
        left, right = np.maximum(31 - shifts, 0) * lives, np.maximum(shifts - 31, 0) * lives
        if (np.abs(ends) * lives << left).max() >= 2**30:
            return None
        is_usual = bool(np.all((right[lives] > 0) & (right[lives] < 23)))
        zeros = np.where(lives, op.zero, lowest) - (0 if is_usual else op.zero)
        addends = (zeros << right) + (1 << right >> 1)
        amounts = right | left << 8 | (right > 0) * 2**31
        table = np.stack([2 * bias * lives, multipliers * lives, addends, amounts], axis=1)
        return cls(node, filters * lives[:, None], table, is_usual)

    def stream(self, weights: Array) -> Array:
        """`weights` has a row of 16-bit numbers for each block of channels."""
        words = np.ascontiguousarray(weights.astype("<i2")).view("<u4")
        return np.hstack([words, padded(self.table, _BLOCK).astype("<u4").reshape(len(words), -1)])

    def emit(self, a: Routine, sums: Sequence[str], doubling: str, free: Sequence[str]) -> None:
        """One channel's `sums`, which the shift `doubling` doubles. r1 points to its row."""
        bias, multiplier, addend, amounts, spare = free
        a.emit(f"ldm r1!, {{{', '.join(free[:4])}}}")
        for x in sums:
            a.emit(f"add {x}, {bias}, {x}, {doubling}")
            sign = x
            if not self.is_usual:
                a.emit(f"lsr {spare}, {amounts}, #8", f"lsl {x}, {x}, {spare}")
                a.emit(f"and {spare}, {x}, {amounts}")  # its top bit marks a shift to the right
                sign = spare
            # Negative ties go down, which cannot show if all that is negative saturates.
            has_negatives = self.node.op.zero > DType.INT8.lowest
            if has_negatives:
                a.emit(f"add {spare}, {addend}, {sign}, asr #31")
            a.emit(f"smmlar {x}, {x}, {multiplier}, {spare if has_negatives else addend}")
            a.emit(f"asr {x}, {x}, {amounts}")
            if not self.is_usual:
                a.advance(x, self.node.op.zero)
            a.emit(f"ssat {x}, #8, {x}")


@dataclass(frozen=True)
class _Codes:
    """Where a routine leaves the codes of some pixels: in the result, or else in scratch."""

    group: Group
    requantizer: _Requantizer
    pixels: int
    offset: int

    @property
    def channels(self) -> int:
        return self.group.result.shape[3]

    @property
    def nbytes(self) -> int:
        is_final = self.requantizer.node.output is self.group.result and not self.channels % _BLOCK
        return 0 if is_final else self.pixels * round_up(self.channels, _BLOCK)

    @property
    def cycles(self) -> int:
        rest = epilogue_cycles(self.group, M4_TIMING, self.requantizer.node) + M4_TIMING.load
        return self.group.result.type.size * rest if self.nbytes else 0

    def pointer(self, f: Function, at: Stripe, first: Index, pixel: Index) -> str:
        if not self.nbytes:
            return f.address(self.group.result, at.position(pixel, Index()))
        place = (pixel - first) * round_up(self.channels, _BLOCK) + self.offset
        return f"((int8_t *){f.scratch} + {place})"

    def finish(self, f: Function, at: Stripe, first: Index, last: Index) -> None:
        if self.nbytes:
            with f.nested(), f.loop("x", str(last + 1), str(first)) as x:
                f.line(f"const int8_t *const codes = {self.pointer(f, at, first, x)};")
                with f.loop("c", self.channels) as c:
                    code = f.let(Register.INT32, f"codes[{c}]")
                    finish(f, at.position(x, c), {self.requantizer.node.output: code})


def _kernel(group: Group, bounds: Bounds) -> Kernel | None:
    node = int8_convolution(group)
    if not node:
        return pooling_kernel(group, M4_TIMING, sum_lanes=4, max_lanes=4)
    requantizer = _Requantizer.of(group, node)
    make = _convolution if isinstance(node.op, prims.Conv) else _depthwise
    return make(group, node, requantizer) if requantizer else None


def _convolution(group: Group, node: Node[prims.WindowProduct], codes_of: _Requantizer) -> Kernel:
    batch, rows, width, _ = node.output.shape
    stripe = stripe_within(group, 1 + width % 2)
    pixels = min(stripe * width, 2)
    strip = Strip(node, stripe, overrun=-Strip(node).runs[0].length % 4)
    order = _column_order(strip.runs, pixels)
    filters = padded(np.pad(codes_of.filters, ((0, 0), (0, 1)))[:, order], _BLOCK)
    high, low = filters[0::2], filters[1::2]
    is_merged = np.abs(high).sum(1).max() < 2**16 and (256 * high + low).min() >= -(2**15)
    halves = 256 * high + (low if is_merged else low & 255)
    blocks, steps = len(filters) // _BLOCK, len(order) // 2

    widen = _widening(strip.runs, pixels)
    multiply = _multiplying(blocks, steps, pixels, codes_of, is_merged=bool(is_merged))
    codes = _Codes(group, codes_of, pixels, offset=strip.nbytes + 4 * steps * pixels)

    def write(f: Function) -> None:
        stream = codes_of.stream(
            halves.reshape(blocks, 2, -1, 2).swapaxes(1, 2).reshape(blocks, -1)
        )
        weights = f.constants.add("weights", stream)
        f.line(f"void *const columns = {f.scratch} + {strip.nbytes};")
        with strip.stripes(f) as at, f.loop("p", str(at.rows * width), step=pixels) as p:
            q = p + (pixels - 1)
            if pixels == 2 and width % 2 and (stripe == 1 or rows % 2):  # the last is done twice
                q = f.index("q", f"least({q}, {at.rows * width - 1})")
            widen.call(f, "columns", strip.corner(p), strip.corner(q))
            multiply.call(f, "columns", weights, *(codes.pointer(f, at, p, x) for x in (p, q)))
            codes.finish(f, at, p, q)

    calls = batch * sum(
        math.ceil(min(stripe, rows - y) * width / pixels) for y in range(0, rows, stripe)
    )
    cycles = calls * (widen.cycles + multiply.cycles + 2 * _CYCLES_PER_CALL)
    cycles += strip.cycles(_CYCLES_PER_BYTE_COPIED) + codes.cycles
    return Kernel(write, cycles, strip.needs(4 * steps * pixels + codes.nbytes))


def _column_order(runs: Sequence[Run], pixels: int) -> list[int]:
    """The place in the window of each number of a column, or -1 where it belongs to none."""
    order = []
    for number, (_, length) in enumerate(runs):
        places = [word + byte for word in range(0, length, 4) for byte in (0, 2, 1, 3)]
        places = places[:-2] if _ends_with_half(length, pixels) else places
        order += [number * length + place if place < length else -1 for place in places]
    return order


def _ends_with_half(length: int, pixels: int) -> bool:
    """Whether only the even bytes of a run's last word are widened."""
    return length % 4 == 1 and pixels == 2


def _widening(runs: Sequence[Run], pixels: int) -> Routine:
    a = Routine("widen", "void *columns, const int8_t *first, const int8_t *second", _cycles)
    sources, evens, odds = ("r1", "r2")[:pixels], ("r3", "r4")[:pixels], ("r5", "r6")[:pixels]

    def word(a: Routine, *, is_half: bool = False) -> None:
        a.emit(*(f"ldr {x}, [{source}], #4" for x, source in zip(odds, sources, strict=True)))
        a.emit(*(f"sxtb16 {even}, {x}" for even, x in zip(evens, odds, strict=True)))
        if not is_half:
            a.emit(*(f"sxtb16 {x}, {x}, ror #8" for x in odds))
        a.emit(f"stm r0!, {{{', '.join(evens if is_half else evens + odds)}}}")

    a.emit("push {r4-r6, lr}")
    place = 0
    for offset, length in runs:
        for source in sources:
            a.advance(source, offset - place)
        a.repeat(length // 4, word, "r12")
        if length % 4:
            word(a, is_half=_ends_with_half(length, pixels))
        place = offset + round_up(length, 4)
    a.emit("pop {r4-r6, pc}")
    return a


def _multiplying(
    blocks: int, steps: int, pixels: int, requantizer: _Requantizer, *, is_merged: bool
) -> Routine:
    """A step takes a word of each column, and two of weights."""
    parameters = "const void *columns, const uint32_t *weights, int8_t *first, int8_t *second"
    a = Routine("multiply", parameters, _cycles)
    sums = [_SUMS[channel::_BLOCK][:pixels] for channel in range(_BLOCK)]

    def products(a: Routine, word: str, xs: Sequence[str], channel: int, *, starts: bool) -> None:
        if not is_merged:
            a.emit(f"sxtb16 lr, {word}, ror #8")
        for total, x in zip(sums[channel], xs, strict=True):
            a.emit(_dual_product(total, x, word if is_merged else "lr", starts=starts))
        a.emit(f"sxtb16 {word}, {word}")
        for total, x in zip(sums[channel + 1], xs, strict=True):
            a.emit(_dual_product(total, x, word, starts=starts))

    def step_of_two_pixels(a: Routine, *, starts: bool = False) -> None:
        a.emit("ldrd r2, r3, [r0], #8")
        if is_merged:
            a.emit("ldrd r12, lr, [r1], #8")
        for channel, word in ((0, "r12"), (2, "lr" if is_merged else "r12")):
            if not is_merged:
                a.emit("ldr r12, [r1], #4")
            products(a, word, ("r2", "r3"), channel, starts=starts)

    def two_steps_of_one_pixel(a: Routine, *, starts: bool = False) -> None:
        a.emit("ldrd r2, r3, [r0], #8", "ldm r1!, {r8-r11}")
        for word, x, channel in (
            ("r8", "r2", 0),
            ("r9", "r2", 2),
            ("r10", "r3", 0),
            ("r11", "r3", 2),
        ):
            products(a, word, (x,), channel, starts=starts and x == "r2")

    step = step_of_two_pixels if pixels == 2 else two_steps_of_one_pixel
    a.emit("push {r0, r2-r11, lr}", "sub sp, #8")
    with a.loop(blocks, Spilled(0, "r2")):
        a.emit("ldr r0, [sp, #8]")
        step(a, starts=True)
        a.repeat(steps * pixels // 2 - 1, step, Spilled(4, "r2"))
        a.comment("requantize")
        requantize = partial(requantizer.emit, a, free=("r2", "r3", "r12", "lr", "r0"))
        for high, low in (sums[:2], sums[2:]):
            if is_merged:
                a.emit(*(f"sub {x}, {x}, {y}" for x, y in zip(high, low, strict=True)))
            requantize(high, "asr #7" if is_merged else "lsl #1")
            requantize(low, "lsl #1")
        a.emit("ldrd r2, r3, [sp, #12]")
        for pixel, pointer in enumerate(("r2", "r3")[:pixels]):
            a.emit(*(f"strb {channel[pixel]}, [{pointer}], #1" for channel in sums))
        a.emit("strd r2, r3, [sp, #12]")
    a.emit("add sp, #20", "pop {r4-r11, pc}")
    return a


def _dual_product(total: str, x: str, weights: str, *, starts: bool) -> str:
    return f"smuad {total}, {x}, {weights}" if starts else f"smlad {total}, {x}, {weights}, {total}"


def _depthwise(group: Group, node: Node[prims.WindowProduct], codes_of: _Requantizer) -> Kernel:
    strip = Strip(node, overrun=-node.input.shape[3] % _BLOCK)
    filters = padded(codes_of.filters, _BLOCK).reshape(-1, _BLOCK, len(strip.taps))
    blocks, odd = len(filters), len(strip.taps) % 2
    alone = filters[:, (0, 2, 1, 3), :odd].reshape(blocks, -1)
    pairs = filters[:, :, odd:].reshape(blocks, _BLOCK, -1, 2).swapaxes(1, 2).reshape(blocks, -1)
    slide = _sliding(strip, blocks, codes_of)
    codes = _Codes(group, codes_of, strip.width, offset=strip.nbytes)

    def write(f: Function) -> None:
        weights = f.constants.add("weights", codes_of.stream(np.hstack([alone, pairs])))
        with strip.stripes(f) as at:
            slide.call(f, "strip", weights, codes.pointer(f, at, Index(), Index()))
            codes.finish(f, at, Index(), Index((), strip.width - 1))

    cycles = strip.count * (slide.cycles + _CYCLES_PER_CALL)
    cycles += strip.cycles(_CYCLES_PER_BYTE_COPIED) + codes.cycles
    return Kernel(write, cycles, strip.needs(codes.nbytes))


def _sliding(strip: Strip, blocks: int, requantizer: _Requantizer) -> Routine:
    """A row of a depthwise convolution. Taps go in pairs, and their weights have 16 bits."""
    a = Routine("slide", "const int8_t *strip, const uint32_t *weights, int8_t *out", _cycles)
    sums, weights = _SUMS[:_BLOCK], _SUMS[_BLOCK:]
    taps, odd = strip.taps, len(strip.taps) % 2
    a.emit("push {r1, r4-r11, lr}", "sub sp, #8")
    with a.loop(strip.width, Spilled(0, "r3")):
        a.emit("ldr r1, [sp, #8]")
        with a.loop(blocks, Spilled(4, "r3")):
            x = Cursor(a, "r0", range(4096))
            if odd:
                a.emit(f"ldr r3, {x.at(0)}", "ldrd r8, r9, [r1], #8")
                a.emit("sxtb16 r12, r3", "smulbb r4, r12, r8", "smultt r6, r12, r8")
                a.emit("sxtb16 r12, r3, ror #8", "smulbb r5, r12, r9", "smultt r7, r12, r9")
            for tap in range(odd, len(taps), 2):
                a.emit(f"ldr r3, {x.at(taps[tap])}")
                a.emit(f"ldr r12, {x.at(taps[tap + 1])}", "ldm r1!, {r8-r11}")
                a.emit("pkhbt lr, r3, r12, lsl #16", "pkhtb r3, r12, r3, asr #16")
                for channel, both in enumerate(("lr", "lr, ror #8", "r3", "r3, ror #8")):
                    a.emit(f"sxtb16 r12, {both}")
                    a.emit(_dual_product(sums[channel], "r12", weights[channel], starts=not tap))
            a.comment("requantize")
            for total in sums:
                requantizer.emit(a, [total], "lsl #1", (*weights, "r3"))
                a.emit(f"strb {total}, [r2], #1")
            x.move(_BLOCK)
        a.advance("r0", strip.step - blocks * _BLOCK)
    a.emit("add sp, #12", "pop {r4-r11, pc}")
    return a


CORTEX_M4 = Core("cortex-m4", M4_TIMING, _kernel, header="dsp.h", channel_multiple=_BLOCK)
