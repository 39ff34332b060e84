"""Giving each buffer a place in the arena, which others take over once it is dead."""

from bisect import insort
from collections import defaultdict
from collections.abc import Sequence

from requant.execute.plan.program import Call
from requant.execute.plan.views import ALIGNMENT, Buffer, Space
from requant.prims.bounds import Interval


def lifetimes(calls: Sequence[Call]) -> dict[Buffer, Interval]:
    """The first and last call that uses each buffer of the arena, in the order of first use."""
    spans: dict[Buffer, Interval] = {}
    for time, call in enumerate(calls):
        for buffer in (view.buffer for view in call.arguments):
            if buffer.space is Space.ARENA:
                spans[buffer] = Interval(spans[buffer].low if buffer in spans else time, time)
    return spans


def allocate(calls: Sequence[Call]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of the arena."""
    spans = lifetimes(calls)
    offsets = _lowest_gaps(
        {each: span for each, span in spans.items() if not each.layout.is_framed}
    )
    size = max((offset + _room(buffer) for buffer, offset in offsets.items()), default=0)
    # A frame is filled once, when the arena is made, so only its like may take its place.
    tenants: dict[object, list[Buffer]] = defaultdict(list)
    for buffer in (each for each in spans if each.layout.is_framed):
        alike = tenants[frame_of(buffer)]
        dead = next((each for each in alike if spans[each].high < spans[buffer].low), None)
        if dead is None:
            offsets[buffer], size = size, size + _room(buffer)
        else:
            offsets[buffer] = offsets[dead]
            alike.remove(dead)
        alike.append(buffer)
    return offsets, size


def frame_of(buffer: Buffer) -> object:
    """Equal for buffers whose frames hold the same bytes in the same places."""
    return buffer.shape, buffer.layout.element, buffer.layout.margins, buffer.layout.fill


def _lowest_gaps(spans: dict[Buffer, Interval]) -> dict[Buffer, int]:
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for buffer, span in spans.items():
        live = [each for each in live if spans[each].high >= span.low]
        offset = 0
        for neighbour in live:
            if offset + _room(buffer) <= offsets[neighbour]:
                break
            offset = offsets[neighbour] + _room(neighbour)
        offsets[buffer] = offset
        insort(live, buffer, key=offsets.__getitem__)
    return offsets


def _room(buffer: Buffer) -> int:
    return -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
