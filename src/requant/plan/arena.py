"""Giving each buffer a place in the arena, which others take over once it is dead."""

from bisect import insort
from collections.abc import Sequence
from typing import TYPE_CHECKING

from requant.backends.llvm.buffers import Buffer, Space, round_to_lines
from requant.prims.bounds import Interval

if TYPE_CHECKING:
    from requant.backends.llvm.schedule import Call


def lifetimes(calls: Sequence["Call"]) -> dict[Buffer, Interval]:
    """The first and last call that uses each buffer of the arena, in the order of first use."""
    spans: dict[Buffer, Interval] = {}
    for time, call in enumerate(calls):
        for buffer in (view.buffer for view in call.arguments):
            if buffer.space is Space.ARENA:
                spans[buffer] = Interval(spans[buffer].low if buffer in spans else time, time)
    return spans


def allocate(calls: Sequence["Call"]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, in the lowest gap that holds it, and the size of the arena."""
    spans = lifetimes(calls)
    room = {buffer: round_to_lines(buffer.nbytes) for buffer in spans}
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for buffer, span in spans.items():
        live = [each for each in live if spans[each].high >= span.low]
        offset = 0
        for neighbour in live:
            if offset + room[buffer] <= offsets[neighbour]:
                break
            offset = offsets[neighbour] + room[neighbour]
        offsets[buffer] = offset
        insort(live, buffer, key=offsets.__getitem__)
    return offsets, max((offsets[each] + room[each] for each in offsets), default=0)
