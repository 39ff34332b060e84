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


def allocate(lifetimes: Mapping[BufferT, Lifetime], alignment: int) -> Arena[BufferT]:
    """The smaller of two greedy arenas, as neither order of placing is always the better."""
    by_time = sorted(lifetimes, key=lambda each: lifetimes[each].first)
    by_size = sorted(by_time, key=lambda each: -lifetimes[each].nbytes)
    arenas = (_first_fit(order, lifetimes, alignment) for order in (by_time, by_size))
    return min(arenas, key=lambda each: each.nbytes)


def _first_fit(
    order: Sequence[BufferT], lifetimes: Mapping[BufferT, Lifetime], alignment: int
) -> Arena[BufferT]:
    """Each in turn takes the lowest gap among those placed so far that are live when it is."""
    firsts, lasts, starts, ends = np.zeros((4, len(order)), np.int64)
    for i, buffer in enumerate(order):
        firsts[i], lasts[i], nbytes = lifetimes[buffer]
        live = np.flatnonzero((firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i]))
        offset = 0
        for start, end in sorted(zip(starts[live].tolist(), ends[live].tolist(), strict=True)):
            if offset + nbytes <= start:
                break
            offset = max(offset, end)
        starts[i], ends[i] = offset, offset + round_up(nbytes, alignment)
    return Arena(dict(zip(order, starts.tolist(), strict=True)), int(ends.max(initial=0)))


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
