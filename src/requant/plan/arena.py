"""Liveness, and a place for each buffer in one arena, which others take over once it is dead."""

from bisect import bisect, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from requant.plan.views import BufferT


class Lifetime(NamedTuple):
    """A buffer needs so many bytes from one step to another, both included."""

    first: int
    last: int
    nbytes: int


@dataclass(frozen=True)
class Tie(Generic[BufferT]):
    """A buffer must start so many bytes after another, even if they then overlap."""

    to: BufferT
    distance: int


@dataclass(frozen=True, eq=False)
class Arena(Generic[BufferT]):
    offsets: Mapping[BufferT, int]
    """In bytes."""
    nbytes: int


def liveness(
    steps: Iterable[Iterable[BufferT]], nbytes: Callable[[BufferT], int]
) -> dict[BufferT, Lifetime]:
    """In the order of first use. `steps` lists the buffers that each step reads or writes."""
    lifetimes: dict[BufferT, Lifetime] = {}
    for time, buffers in enumerate(steps):
        for buffer in buffers:
            first = lifetimes[buffer].first if buffer in lifetimes else time
            lifetimes[buffer] = Lifetime(first, time, nbytes(buffer))
    return lifetimes


def allocate(
    lifetimes: Mapping[BufferT, Lifetime],
    alignment: int,
    ties: Mapping[BufferT, Tie[BufferT]] | None = None,
) -> Arena[BufferT]:
    """The smaller of two greedy arenas, as neither order of placing is always the better.

    Buffers that are tied move as one block. In `lifetimes`, each follows the one it is tied to.
    """
    blocks: list[dict[BufferT, int]] = []
    block_of: dict[BufferT, dict[BufferT, int]] = {}
    for buffer in sorted(lifetimes, key=lambda each: lifetimes[each].first):
        if ties and (tie := ties.get(buffer)):
            block_of[buffer] = block_of[tie.to]
            block_of[buffer][buffer] = block_of[buffer][tie.to] + tie.distance
        else:
            block_of[buffer] = {buffer: 0}
            blocks.append(block_of[buffer])
    by_size = sorted(blocks, key=lambda block: -max(lifetimes[each].nbytes for each in block))
    arenas = (_first_fit(order, lifetimes, alignment) for order in (blocks, by_size))
    return min(arenas, key=lambda each: each.nbytes)


def _first_fit(
    blocks: Sequence[Mapping[BufferT, int]], lifetimes: Mapping[BufferT, Lifetime], alignment: int
) -> Arena[BufferT]:
    """Each in turn takes the lowest gap among those placed so far that are live when it is."""
    firsts, lasts, starts, ends = np.zeros((4, len(lifetimes)), np.int64)
    offsets: dict[BufferT, int] = {}
    for block in blocks:
        placed, taken = len(offsets), list[tuple[int, int]]()
        for buffer, within in block.items():
            first, last, nbytes = lifetimes[buffer]
            live = np.flatnonzero((firsts[:placed] <= last) & (lasts[:placed] >= first))
            lows, highs = starts[live] - within - nbytes, ends[live] - within
            taken += zip(lows.tolist(), highs.tolist(), strict=True)
        base = -min(block.values())
        for low, high in sorted(taken):
            if base <= low:
                break
            base = max(base, high)
        for i, (buffer, within) in enumerate(block.items(), placed):
            firsts[i], lasts[i], nbytes = lifetimes[buffer]
            starts[i] = offsets[buffer] = base + within
            ends[i] = starts[i] + round_up(nbytes, alignment)
    return Arena(offsets, int(ends.max(initial=0)))


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def overlaps(
    arena: Arena[BufferT], lifetimes: Mapping[BufferT, Lifetime]
) -> Iterator[tuple[BufferT, BufferT]]:
    """Buffers that are live at once and share bytes: at least one pair, if there are any."""
    offset = arena.offsets.__getitem__
    live: list[BufferT] = []
    for buffer, (first, _, nbytes) in sorted(lifetimes.items(), key=lambda each: each[1].first):
        if not nbytes:
            continue
        live = [each for each in live if lifetimes[each].last >= first]
        place = bisect(live, offset(buffer), key=offset)
        for other in live[max(place - 1, 0) : place + 1]:
            if -lifetimes[other].nbytes < offset(other) - offset(buffer) < nbytes:
                yield buffer, other
        insort(live, buffer, key=offset)
