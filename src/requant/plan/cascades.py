"""Running kernels a few rows at a time, so that pictures need not be held whole.

A cascade is a series of groups that take turns, each computing a stripe of rows as soon as the
next needs it. What they pass on lives in line buffers: rings, with row y at y % rows. Nothing is
computed twice. The last result is stored whole, and may overwrite an operand as its rows are spent.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from requant import prims
from requant.ir import Value, is_a
from requant.plan.arena import round_up
from requant.plan.fusion import Group
from requant.plan.views import View

Views = Mapping[Value, View[Value]]


class Needs(NamedTuple):
    """What a kernel asks of the plan."""

    scratch: int = 0
    """Bytes that are its own during each call."""
    stripe: int = 1
    """How many rows of its result it computes together."""
    copies_input: bool = False
    """Whether it copies the rows that its windows cover before it writes any of their stripe."""


class CascadeStep(NamedTuple):
    group: Group
    rows: range


@dataclass(frozen=True, eq=False)
class Cascade:
    """One group alone is a cascade too. Its steps can then be a single call."""

    groups: Sequence[Group]
    steps: Sequence[CascadeStep]
    line_buffers: Mapping[Value, int]
    """How many rows are held of each result but the last: a multiple of its stripe, or all."""
    leads: Mapping[Value, int]
    """For each other buffer that is read, how many bytes before it the result can start."""
    scratch: int

    @property
    def result(self) -> Value:
        return self.groups[-1].result


def nbytes(value: Value) -> int:
    return value.type.size * value.dtype.numpy.itemsize


def height(group: Group) -> int:
    """The rows in which a group's result can be computed: 1, unless it is one NHWC picture."""
    slides = is_a(group.anchor, prims.Conv, prims.DepthwiseConv, prims.WindowReduce)
    is_picture = group.result.rank == 4 and group.result.shape[0] == 1
    return group.result.shape[1] if is_picture and (slides or not group.anchor) else 1


def cascade(groups: Sequence[Group], views: Views, needs: Mapping[Group, Needs]) -> Cascade | None:
    """None if they cannot take turns. Only these groups may read any result but the last."""
    makers = {group.result: group for group in groups[:-1]}
    is_reshaped = (
        views[x].buffer in makers and x not in makers for g in groups for x in g.operands
    )
    if makers and (min(map(height, groups)) == 1 or any(is_reshaped)):
        return None
    steps = list(_demanded(groups[-1], height(groups[-1]), makers, needs, dict.fromkeys(groups, 0)))
    return Cascade(
        groups,
        steps,
        _line_buffers(steps, makers, needs),
        {
            buffer: lead
            for buffer, lead in _leads(steps, views, needs).items()
            if buffer not in makers
        },
        max(needs[group].scratch for group in groups),
    )


class _Read(NamedTuple):
    value: Value
    rows: range | None
    """None for all of it."""
    is_pointwise: bool = False
    """Whether each element is read just before the result's element in that place is written."""
    is_anchors: bool = False


def _reads(step: CascadeStep) -> Iterator[_Read]:
    group, rows = step
    anchor, by_rows = group.anchor, height(group) > 1
    if by_rows and is_a(anchor, prims.WindowProduct, prims.WindowReduce):
        window = anchor.op.window
        top, bottom = (y * window.stride[0] - window.padding[0][0] for y in (rows[0], rows[-1]))
        inside = range(max(top, 0), min(bottom + window.reach[0], anchor.input.shape[1]))
        if inside:
            yield _Read(anchor.input, inside, is_anchors=True)
    elif anchor:
        yield from (_Read(operand, None, is_anchors=True) for operand in anchor.inputs)
    for operand in group.epilogue_operands:
        is_aligned = operand.shape == group.result.shape
        is_pointwise = is_aligned and nbytes(operand) == nbytes(group.result)
        yield _Read(operand, rows if is_aligned and by_rows else None, is_pointwise)


def _demanded(
    group: Group,
    until: int,
    makers: Mapping[Value, Group],
    needs: Mapping[Group, Needs],
    done: dict[Group, int],
) -> Iterator[CascadeStep]:
    """The steps that take a group as far as the row `until`, each after those that it needs."""
    while done[group] < until:
        step = CascadeStep(
            group, range(done[group], min(done[group] + needs[group].stripe, height(group)))
        )
        for read in _reads(step):
            if maker := makers.get(read.value):
                wanted = read.rows.stop if read.rows else height(maker)
                yield from _demanded(maker, wanted, makers, needs, done)
        done[group] = step.rows.stop
        yield step


def _line_buffers(
    steps: Sequence[CascadeStep], makers: Mapping[Value, Group], needs: Mapping[Group, Needs]
) -> dict[Value, int]:
    held, written = dict.fromkeys(makers, 1), dict[Value, int]()
    for step in steps:
        for value, rows, *_ in _reads(step):
            if value in makers:
                held[value] = max(held[value], written[value] - (rows.start if rows else 0))
        written[step.group.result] = step.rows.stop
    return {
        value: min(round_up(held[value], needs[group].stripe), height(group))
        for value, group in makers.items()
    }


def _leads(
    steps: Sequence[CascadeStep], views: Views, needs: Mapping[Group, Needs]
) -> dict[Value, int]:
    """A result must stay behind all that is still to be read, or be computed exactly in place."""
    last = steps[-1].group
    leads: dict[Value, int] = {}
    in_the_way = set()
    after = 0
    for step in steps:
        before = after
        if step.group is last:
            after = step.rows.stop * nbytes(last.result) // height(last)
        for value, rows, is_pointwise, is_anchors in _reads(step):
            written = before if is_anchors and needs[step.group].copies_input else after
            view = views[value]
            start = view.offset * value.dtype.numpy.itemsize
            start += rows.start * nbytes(value) // value.shape[1] if rows else 0
            leads[view.buffer] = max(leads.get(view.buffer, 0), written - start)
            if written > start and not (is_pointwise and step.group is last and not view.offset):
                in_the_way.add(view.buffer)
    return {x: lead if x in in_the_way else 0 for x, lead in leads.items() if not x.is_constant}
