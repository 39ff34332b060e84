"""What a kernel does, with every choice made. Equal kernels share one piece of machine code.

Each kernel is the same loop nest. It covers `lines` of `length` positions, `rows` positions at a
time, and at each position its channels, a block at a time. For such a tile a *main loop* may
gather sums or extremes. The straight-line *steps* of its epilogue turn them into what is stored.

Nothing is computed in place, so where tiles or blocks do not divide evenly the last one simply
overlaps the one before. No kernel needs a second version of its body for the remainder.

A kernel holds shapes and strides, but no weight, scale or address: those are its arguments.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from requant.plan.views import Axis
from requant.prims import Fold
from requant.prims.bounds import CodeRange

Element = np.dtype[Any]
"""The type of a vector's lanes, or of what a buffer holds."""

I8, I16, I32, I64 = map(np.dtype, (np.int8, np.int16, np.int32, np.int64))
U8, U16 = np.dtype(np.uint8), np.dtype(np.uint16)
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True)
class Access:
    """How a kernel walks over one of its arguments."""

    element: Element
    reach: CodeRange
    """The first and last element that it may touch. The code generator holds it to that."""
    line_axes: tuple[Axis, ...] = ()
    axes: tuple[Axis, ...] = ()
    """A position's number is spread over these, the last running fastest; so too a line's."""
    channel_stride: int = 0
    block_stride: int = 0
    """For constants that were packed a block at a time."""


class Opcode(Enum):
    MAIN_LOOP = auto()
    """Its sums start from zero; or with an `argument`, from what a `CONSTANT` would give."""
    LOAD = auto()
    CONSTANT = auto()
    LITERAL = auto()
    """A number that belongs to the method and not to the model: the step's `offset`."""
    LOOKUP = auto()
    """The index counts modulo the table's length, which is a power of two. It may be packed."""
    STORE = auto()
    """Several operands are interleaved: the channels must then lie just so many elements apart."""
    CONVERT = auto()
    """As in C. A float must be in range."""
    PACK = auto()
    """From int32 to 16 bits, saturating. The result's lanes are always in channel order."""
    ROUND = auto()
    """From a float64 that is in range to an integer, ties away."""
    ROUND_TO_EVEN = auto()
    """From a float32 that is in range to an int32, ties to even.

    Beyond 2**22 in size, the result is only sure to be that large too, and of the same sign.
    """
    MULTIPLY_HIGH = auto()
    """(x * multiplier + nudge) >> 32, less `lean & 2**31` inside the bracket where x is negative.

    The operands are x, multiplier, nudge and an optional lean. All but x are int64 constants that
    list the even lanes first, since vector units multiply alternate lanes to double width.
    """
    ADD = auto()
    SATURATING_ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    SELECT = auto()
    LEADING_ZEROS = auto()


@dataclass(frozen=True)
class Step:
    """One vector operation on the results of earlier steps. Truth values are 0 and 1."""

    opcode: Opcode
    element: Element
    operands: tuple[int, ...] = ()
    argument: int | None = None
    offset: int = 0
    """From the argument's place for this row and block."""
    proved: CodeRange | None = field(default=None, repr=False, compare=False)
    """The bounds of the result, for readers of the schedule."""


class Tap(NamedTuple):
    """One level of a main loop, and how far each turn moves through the data and the weights."""

    turns: int
    stride: int
    weight_stride: int = 0


@dataclass(frozen=True)
class DotLoop:
    """Sums of products. A 32-bit word of data meets a word of weights for every channel.

    A word holds one, two or four factors, depending on the element type of the data. The
    weights are signed, and may be held in a narrower type.
    """

    data: int
    weights: int
    taps: tuple[Tap, ...]
    unroll: int
    """How many turns of the last loop are written out."""
    chains: int
    """How many sets of sums those turns share out, so as not to wait for one another."""
    partial: Element
    total: Element
    flush: int = 0
    """Where the types differ: how many outer loops add their partial sums to the totals."""


class Word(NamedTuple):
    """Places in the data whose codes are interleaved, into a word for each channel."""

    offsets: tuple[int, ...]
    """If they are too few to fill a word, zeros follow."""
    uses: tuple[tuple[int, int], ...]
    """Each is a vector of the tile, and the number of the word of weights that it takes."""


@dataclass(frozen=True)
class DepthwiseLoop:
    """Each channel's own sum over a small window, a word of two or four taps at a time."""

    data: int
    weights: int
    words: tuple[Word, ...]


@dataclass(frozen=True)
class ReduceLoop:
    """Each channel's own fold over any number of taps, which may be weighted."""

    data: int
    fold: Fold
    taps: tuple[Tap, ...]
    element: Element
    weights: int | None = None


@dataclass(frozen=True)
class GatherLoop:
    """The data at a position's own index along `axis`. The kernel fails on one out of range."""

    data: int
    indices: int
    axis: Axis
    element: Element


MainLoop = DotLoop | DepthwiseLoop | ReduceLoop | GatherLoop


@dataclass(frozen=True)
class Tiling:
    """How a kernel's work is cut into register tiles, and in what order it takes them."""

    width: int
    """The 32-bit lanes of a register. Steps work on vectors that fill two."""
    rows: int = 1
    paired: bool = False
    """Whether a vector holds a narrow block for two rows, rather than a wide one for one."""
    interleaved: bool = False
    """Whether lanes are in the order of `interleaving`, rather than in that of the channels."""
    block_depth: int = 2
    """How many of the loops over lines and tiles lie outside the one over blocks."""
    prefetch: bool = False
    """Whether each tile of a `DotLoop` asks for its share of the next block's weights."""
    rolled: bool = False
    """Whether the steps stand once, in a loop over the tile's vectors. That compiles sooner."""

    @property
    def lanes(self) -> int:
        return 2 * self.width

    @property
    def share(self) -> int:
        """How many rows share a vector."""
        return 2 if self.paired else 1

    @property
    def block(self) -> int:
        return self.lanes // self.share

    @property
    def order(self) -> list[int]:
        """What each lane holds, counting through the block, and then the other row's."""
        return interleaving(self.width) if self.interleaved else list(range(self.lanes))

    def block_starts(self, channels: int) -> list[int]:
        last = max(channels - self.block, 0)
        return [min(start, last) for start in range(0, channels, self.block)]


def interleaving(width: int) -> list[int]:
    """Channels 0-3, 8-11... in one register, and 4-7, 12-15... in the other.

    x86 widens and narrows within each 128 bits, so this order costs it no shuffle.
    """
    return [8 * (lane // 4) + 4 * half + lane % 4 for half in (0, 1) for lane in range(width)]


class Strip(NamedTuple):
    """Runs of adjacent elements, along the last axis."""

    offset: int
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Halo:
    """Before its loops, the kernel sets these strips of `buffer` to the one code in `fill`."""

    buffer: int
    fill: int
    strips: tuple[Strip, ...]


@dataclass(frozen=True)
class Kernel:
    lines: int
    length: int
    channels: int
    tiling: Tiling
    arguments: tuple[Access, ...]
    main_loop: MainLoop | None
    steps: tuple[Step, ...]
    halo: Halo | None = None

    @property
    def written(self) -> set[int]:
        """The arguments that it stores to."""
        stores = (step for step in self.steps if step.opcode is Opcode.STORE)
        stored = {step.argument for step in stores if step.argument is not None}
        return stored | {self.halo.buffer} if self.halo else stored
