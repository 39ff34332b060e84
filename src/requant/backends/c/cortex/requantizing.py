"""What the DSP extension's routines make of their sums: int8 codes if they can, or else nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from requant import prims
from requant.backends.c.cores import M4_TIMING
from requant.backends.c.cortex.assembly import Routine
from requant.backends.c.cortex.strips import Stripe, filters_and_bias, finish_sum, padded
from requant.backends.c.elementwise import finish
from requant.backends.c.function import CFunction
from requant.backends.c.portable import epilogue_cycles
from requant.backends.c.source import AffineIndex, Register
from requant.ir import Array, DType, Node, is_a
from requant.numerics.rounding import Rounding
from requant.plan.arena import round_up
from requant.plan.fusion import Group
from requant.prims.bounds import CodeRange, channel_bounds

BLOCK = 4
"""The channels that are computed together."""


@dataclass(frozen=True, eq=False)
class Requantizer:
    """Sums to codes: SMMLAR of a doubled sum rounds once, and what it adds rounds the shift."""

    node: Node[prims.Rescale]
    filters: Array
    table: Array
    """For each channel: twice the bias, the multiplier, what SMMLAR adds, and the shifts."""
    is_usual: bool
    """Whether all shifts are to the right, and so short that the zero point can precede them."""

    @classmethod
    def of(cls, group: Group, anchor: Node[prims.WindowProduct]) -> "Requantizer | None":
        readers = [node for node in group.epilogue if anchor.output in node.inputs]
        node = readers[0] if len(readers) == 1 else None
        if not is_a(node, prims.Rescale):
            return None
        op, (filters, bias) = node.op, filters_and_bias(anchor)
        multipliers, shifts = (
            np.broadcast_to(each.array, bias.shape).astype(np.int64) for each in node.inputs[1:]
        )
        ends = np.array(channel_bounds(anchor, CodeRange.of_type(anchor.input.dtype)))
        is_plain = (op.rounding, op.to, op.x_zero) == (Rounding.DOUBLE, DType.INT8, 0)
        if not is_plain or multipliers.min() < 0 or np.abs(ends).max() >= 2**31:
            return None

        # A dead channel often has a vast bias and shift. It needs neither, as its code is known.
        ends = ends.astype(np.int64)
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

    def emit(self, a: Routine, sums: Sequence[str], excess: int, free: Sequence[str]) -> None:
        """One channel's `sums`, which are 2**excess times too large. r1 points to its row."""
        doubling = f"asr #{excess - 1}" if excess else "lsl #1"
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


class Results:
    """A routine's codes or sums. Unless they are final, they wait in scratch for portable code."""

    def __init__(self, group: Group, anchor: Node[prims.WindowProduct]) -> None:
        self._group, self._anchor = group, anchor
        self._requantizer = codes = Requantizer.of(group, anchor)
        self.filters = codes.filters if codes else filters_and_bias(anchor)[0]
        self._channels = len(self.filters)
        is_final = codes and codes.node.output is group.result and not self._channels % BLOCK
        self.pitch = 0 if is_final else round_up(self._channels, BLOCK) * (1 if codes else 4)
        """The scratch that a pixel needs."""

    @property
    def cycles(self) -> int:
        """Of the portable code."""
        done = self._requantizer.node if self._requantizer else None
        each = epilogue_cycles(self._group, M4_TIMING, done) + M4_TIMING.load * (1 if done else 2)
        return self._group.result.type.size * each if self.pitch else 0

    def stream(self, weights: Array) -> Array:
        """`weights` has a row of 16-bit numbers for each block of channels."""
        words = np.ascontiguousarray(weights.astype("<i2")).view("<u4")
        if not self._requantizer:
            return words
        table = padded(self._requantizer.table, BLOCK).astype("<u4")
        return np.hstack([words, table.reshape(len(words), -1)])

    def scale(self, a: Routine, sums: Sequence[str], excess: int, free: Sequence[str]) -> None:
        """As `Requantizer.emit`."""
        if self._requantizer:
            self._requantizer.emit(a, sums, excess, free)
        elif excess:
            a.emit(*(f"asr {x}, {x}, #{excess}" for x in sums))

    def store(self, a: Routine, block: Sequence[str], pointer: str) -> None:
        if self._requantizer:
            a.emit(*(f"strb {x}, [{pointer}], #1" for x in block))
        else:
            a.emit(f"stm {pointer}!, {{{', '.join(block)}}}")

    def pointer(self, f: CFunction, at: Stripe, first: AffineIndex, pixel: AffineIndex) -> str:
        """The C variable `pending` points to the scratch, where the pixel `first` comes first."""
        if self.pitch:
            return f"&pending[{(pixel - first) * self.pitch}]"
        return f.address(self._group.result, at.position(pixel, AffineIndex()))

    def declare(self, f: CFunction, offset: int) -> None:
        if self.pitch:
            f.line(f"int8_t *const pending = (int8_t *){f.scratch} + {offset};")

    def finish(self, f: CFunction, at: Stripe, first: AffineIndex, last: AffineIndex) -> None:
        if not self.pitch:
            return
        with f.loop("x", str(last + 1), str(first)) as x:
            kind = "const int8_t *" if self._requantizer else "const int32_t *"
            f.line(f"{kind}const pixel = ({kind}){self.pointer(f, at, first, x)};")
            with f.loop("c", self._channels) as c:
                if self._requantizer:
                    code = f.let(Register.INT32, f"pixel[{c}]")
                    finish(f, at.position(x, c), {self._requantizer.node.output: code})
                else:
                    finish_sum(f, self._anchor, at.position(x, c), f"&pixel[{c}]")
