"""The invariants of a plan, checked before any code runs. A breach is a fault of ours.

Memory safety has two halves. Here, each argument's reach is shown to lie inside its buffer. While
code is generated, each load and store is shown to lie inside its argument's reach.
"""

from bisect import bisect, insort
from collections.abc import Iterator

from requant.plan.allocation import lifetimes
from requant.plan.program import Call, Schedule
from requant.plan.views import Buffer, Space


def verify(schedule: Schedule) -> Schedule:
    """Return `schedule`, having checked it."""
    written: set[Buffer] = set()
    breaches = [
        f"{call.layer}: {flaw}" for call in schedule.calls for flaw in _flaws(call, written)
    ]
    breaches += _collisions(schedule)
    if breaches:
        raise AssertionError("\n".join(["unsound plan:", *breaches]))
    return schedule


def _flaws(call: Call, written: set[Buffer]) -> Iterator[str]:
    stored = {call.arguments[argument].buffer for argument in call.kernel.written}
    for argument, view in enumerate(call.arguments):
        access, buffer = call.kernel.arguments[argument], view.buffer
        low, high = access.reach.moved(view.offset)
        if low < 0 or (high + 1) * access.element.itemsize > buffer.nbytes:
            yield f"it reaches elements {low}..{high}, outside {buffer.name}"
        if access.element != buffer.layout.element:
            yield f"it takes {buffer.name} for {access.element}"
        is_given = buffer.space in (Space.INPUT, Space.CONSTANT)
        if argument in call.kernel.written:
            if is_given:
                yield f"it writes to the {buffer.space.value} {buffer.name}"
        elif buffer in stored:
            yield f"it computes {buffer.name} in place"
        elif not is_given and buffer not in written:
            yield f"it reads {buffer.name} before anything writes it"
    written |= stored


def _collisions(schedule: Schedule) -> Iterator[str]:
    spans = lifetimes(schedule.calls)
    live: list[Buffer] = []
    for buffer, span in spans.items():
        offset = schedule.offsets[buffer]
        if not 0 <= offset <= schedule.arena_bytes - buffer.nbytes:
            yield f"{buffer.name} lies outside the arena"
        live = [each for each in live if spans[each].high >= span.low]
        for other in _overlapping(buffer, live, schedule):
            yield f"{buffer.name} overlaps {other.name}"
        insort(live, buffer, key=schedule.offsets.__getitem__)


def _overlapping(buffer: Buffer, ordered: list[Buffer], schedule: Schedule) -> list[Buffer]:
    start = schedule.offsets[buffer]
    place = bisect(ordered, start, key=schedule.offsets.__getitem__)
    neighbours = ordered[max(place - 1, 0) : place + 1]
    return [
        each for each in neighbours if -each.nbytes < schedule.offsets[each] - start < buffer.nbytes
    ]
