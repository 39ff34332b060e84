"""Choosing the cascades, and the results that overwrite an operand, for a small arena.

The bytes that are live in a stage do not depend on the other stages. So dynamic programming finds
the lowest peak, and the series with the fewest cascaded groups under any higher one. Placing the
buffers can leave gaps, so several series are placed, and judged by their arenas.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from requant.ir import Graph, Value
from requant.plan.arena import Arena, Lifetime, Tie, allocate, liveness, round_up
from requant.plan.cascades import Cascade, Needs, Views, cascade, height, nbytes
from requant.plan.fusion import Group

_MOST_GROUPS = 8  # in a cascade; beyond that its line buffers outweigh a picture
_PEAK_STEP = 1.03  # between the peaks that are tried


class Stage(NamedTuple):
    cascade: Cascade
    overwrites: Value | None
    """The buffer, dead afterwards, that the result overlaps."""
    live_bytes: int

    @property
    def cost(self) -> int:
        """Taking turns slows kernels a little. Overwriting only ties the allocator's hands."""
        return 4 * (len(self.cascade.groups) - 1) + (self.overwrites is not None)


@dataclass(frozen=True, eq=False)
class Memory:
    stages: Sequence[Stage]
    arena: Arena[Value | Cascade]
    """A cascade stands for its scratch. It holds the ports too, and a run may overwrite inputs."""

    @property
    def peak(self) -> Stage | None:
        return max(self.stages, key=lambda stage: stage.live_bytes, default=None)


@dataclass(frozen=True)
class MemoryPlanner:
    graph: Graph
    groups: Sequence[Group]
    views: Views
    needs: Mapping[Group, Needs]
    alignment: int

    def plan(self, budget: int | None) -> Memory:
        """The fastest arrangement within `budget` bytes; without one, or failing it, the least."""
        options = list(self._options())
        tried = []
        for limit in _limits(options):
            tried.append(self._place(_cheapest(options, limit)))
            if budget is not None and tried[-1].arena.nbytes <= budget:
                return tried[-1]
        return min(tried, key=lambda memory: memory.arena.nbytes)

    @property
    def _kept(self) -> list[Value]:
        """What outlasts a run: the outputs, and the states, which are then written anew."""
        graph = self.graph
        return [*graph.outputs.values(), *(graph.inputs[state.input] for state in graph.states)]

    def _options(self) -> Iterator[list[Stage]]:
        """For each group, the stages that could end with it."""
        lifetimes = self._lifetimes([[group] for group in self.groups])
        ports = {self.views[value].buffer for value in self._kept}
        changes = [0] * (len(self.groups) + 2)
        for buffer, (first, last, size) in lifetimes.items():
            changes[first + (buffer.producer is not None)] += size
            changes[last + 1] -= size
        live_before = list(accumulate(changes))

        for end, last_group in enumerate(self.groups):
            spent = {x for x in self._window(end) if lifetimes[x].last <= end} - ports
            stages: list[Stage] = []
            for start in range(end, max(end - _MOST_GROUPS, -1), -1):
                if start < end and not (
                    self.groups[start].result in spent and height(last_group) > 1
                ):
                    break
                if found := cascade(self.groups[start : end + 1], self.views, self.needs):
                    stages += self._stages(found, live_before[start], spent)
            yield stages

    def _window(self, end: int) -> list[Value]:
        """The buffers that a cascade ending with a group could read."""
        groups = self.groups[max(end + 1 - _MOST_GROUPS, 0) : end + 1]
        return self._buffers([x for group in groups for x in group.operands])

    def _stages(self, found: Cascade, live_before: int, spent: set[Value]) -> Iterator[Stage]:
        size = nbytes(found.result)
        live = live_before + size + found.scratch + sum(_line_bytes(found).values())
        yield Stage(found, None, live)
        for buffer, lead in found.leads.items():
            saved = min(size - round_up(lead, self.alignment), nbytes(buffer))
            if buffer in spent and saved > 0:
                yield Stage(found, buffer, live - saved)

    def _place(self, stages: Sequence[Stage]) -> Memory:
        lifetimes: dict[Value | Cascade, Lifetime] = {}
        lifetimes.update(self._lifetimes([stage.cascade.groups for stage in stages]).items())
        ties: dict[Value | Cascade, Tie[Value | Cascade]] = {}
        for time, (found, overwritten, _) in enumerate(stages):
            for value, size in _line_bytes(found).items():
                lifetimes[value] = Lifetime(time, time, size)
            lifetimes[found] = Lifetime(time, time, found.scratch)
            if overwritten:
                lead = round_up(found.leads[overwritten], self.alignment)
                ties[found.result] = Tie(overwritten, -lead)
        return Memory(stages, allocate(lifetimes, self.alignment, ties))

    def _lifetimes(self, series: Sequence[Sequence[Group]]) -> dict[Value, Lifetime]:
        steps = [[x for g in groups for x in (*g.operands, g.result)] for groups in series] or [[]]
        steps[0][:0] = self.graph.inputs.values()
        steps[-1] += self._kept
        return liveness(map(self._buffers, steps), nbytes)

    def _buffers(self, values: Sequence[Value]) -> list[Value]:
        buffers = (self.views[value].buffer for value in values)
        return [buffer for buffer in buffers if not buffer.is_constant]


def _line_bytes(found: Cascade) -> dict[Value, int]:
    return {x: nbytes(x) // x.shape[1] * rows for x, rows in found.line_buffers.items()}


def _limits(options: Sequence[Sequence[Stage]]) -> Iterator[float]:
    """Peaks to try, from that of storing every tensor whole and apart down to the lowest."""
    lowest = [0]
    for stages in options:
        lowest.append(min(max(x.live_bytes, lowest[-len(x.cascade.groups)]) for x in stages))
    plain = max((stages[0].live_bytes for stages in options), default=0)
    peaks = {
        x.live_bytes for stages in options for x in stages if lowest[-1] < x.live_bytes <= plain
    }
    previous = math.inf
    for peak in sorted(peaks, reverse=True):
        if peak * _PEAK_STEP <= previous:
            yield (previous := peak)
    yield lowest[-1]


def _cheapest(options: Sequence[Sequence[Stage]], limit: float) -> list[Stage]:
    costs, choices = [0.0], list[Stage]()

    def total(stage: Stage) -> float:
        fits = stage.live_bytes <= limit
        return costs[-len(stage.cascade.groups)] + stage.cost if fits else math.inf

    for stages in options:
        choices.append(min(stages, key=total))
        costs.append(total(choices[-1]))
    series, end = [], len(choices)
    while end:
        series.append(choices[end - 1])
        end -= len(series[-1].cascade.groups)
    return series[::-1]
