"""Groups: the anchors that couplings bind for good, and the range that each group must hold."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from requant.solver.candidates import Candidate
from requant.solver.constraints import (
    Allow,
    Anchor,
    Cap,
    ConflictError,
    Constraint,
    Couple,
    Fixed,
    Link,
    Range,
    Salience,
)
from requant.solver.interval import Interval
from requant.solver.propagation import propagate

Member = TypeVar("Member", bound=Hashable)
Kind = TypeVar("Kind", bound=Constraint)
Fact = TypeVar("Fact", bound="Range | Fixed | Group")


class Partition(Generic[Member]):
    """Disjoint sets, each known by one of its members."""

    def __init__(self) -> None:
        self._parents: dict[Member, Member] = {}

    def find(self, member: Member) -> Member:
        parents = self._parents
        while (parent := parents.setdefault(member, member)) != member:
            parents[member] = parents[parent]
            member = parents[member]
        return member

    def join(self, kept: Member, absorbed: Member) -> None:
        self._parents[self.find(absorbed)] = self.find(kept)


def of_kind(constraints: Iterable[Constraint], kind: type[Kind]) -> list[Kind]:
    return [each for each in constraints if isinstance(each, kind)]


def most_salient(facts: Sequence[Fact]) -> list[Fact]:
    top = max((fact.salience for fact in facts), default=None)
    return [fact for fact in facts if fact.salience == top]


@dataclass(eq=False)
class Group:
    preference: Sequence[Candidate]
    anchors: list[Anchor] = field(default_factory=list)
    constraints: list[Constraint] = field(default_factory=list)
    need: Interval = field(default_factory=lambda: Interval.hull(()))
    """The real values that it must hold."""

    @cached_property
    def candidates(self) -> tuple[Candidate, ...]:
        """Those that no member has disabled, the best first."""
        allowances = of_kind(self.constraints, Allow)
        if len({each.element for each in allowances}) > 1:
            raise self.conflict("hold different element types", allowances, "Cast them to one.")
        viable = tuple(c for c in self.preference if all(c in a.candidates for a in allowances))
        if not viable:
            raise self.conflict("have no type in common", allowances, "Give these layers one type.")
        return viable[:1] if self.fixed else viable  # a scale means a range only in one type

    @cached_property
    def deciders(self) -> Sequence[Range | Fixed]:
        """The facts that no other overrides. At equal salience, a scale overrides a range."""
        facts = most_salient([each for each in self.constraints if isinstance(each, Range | Fixed)])
        fixed = of_kind(facts, Fixed)
        if len({each.quantization for each in fixed}) > 1:
            advice = "Allow a requantize here, or retrain with a shared range."
            raise self.conflict("must share a scale, but cannot", fixed, advice)
        return fixed or facts

    @cached_property
    def salience(self) -> Salience:
        return self.deciders[0].salience if self.deciders else Salience.STATISTICS

    @cached_property
    def fixed(self) -> Fixed | None:
        return next(iter(of_kind(self.deciders, Fixed)), None)

    @property
    def is_pinned(self) -> bool:
        """Whether its range is somebody's decision, which sharing must not widen."""
        return self.fixed is not None or self.salience >= Salience.TRAINED

    @cached_property
    def links(self) -> list[Link]:
        return of_kind(self.constraints, Link)

    def cap(self, anchor: Anchor) -> Interval:
        return self._caps.get(anchor, Interval())

    def cap_on(self, fact: Range) -> Interval:
        """Caps narrow what was observed or proposed, but not what was decided."""
        return self.cap(fact.anchor) if fact.salience < Salience.TRAINED else Interval()

    def stated(self, fact: Range | Fixed) -> Interval:
        """The real values that a fact asks it to hold."""
        if isinstance(fact, Range):
            return fact.ends.clipped(self.cap_on(fact))
        storage = self.candidates[0]
        if storage.dtype.is_float:
            return Interval()
        return Interval.of_codes(fact.quantization, storage.lowest, storage.highest)

    def conflict(self, trouble: str, facts: Sequence[Constraint], advice: str) -> ConflictError:
        couples = of_kind(self.constraints, Couple)
        place = min((each.why for each in couples), default=str(min(self.anchors)))
        return ConflictError(f"{place}: these {trouble}.", facts, advice)

    @cached_property
    def _caps(self) -> dict[Anchor, Interval]:
        caps: dict[Anchor, Interval] = {}
        for cap in sorted(of_kind(self.constraints, Cap), key=lambda cap: (cap.low, cap.high)):
            caps[cap.anchor] = Interval(cap.low, cap.high).clipped(caps.get(cap.anchor, Interval()))
        return caps


def form_groups(
    constraints: Sequence[Constraint], preference: Sequence[Candidate]
) -> dict[Anchor, Group]:
    """Each anchor's group, with its need."""
    partition: Partition[Anchor] = Partition()
    for couple in of_kind(constraints, Couple):
        partition.join(couple.anchor, couple.other)
    by_root: dict[Anchor, Group] = {}
    groups: dict[Anchor, Group] = {}
    for anchor in dict.fromkeys(anchor for each in constraints for anchor in each.anchors):
        root = partition.find(anchor)
        if root not in by_root:
            by_root[root] = Group(preference)
        groups[anchor] = by_root[root]
        groups[anchor].anchors.append(anchor)
    for constraint in constraints:
        groups[constraint.anchor].constraints.append(constraint)
    _flow_ranges(groups)
    return groups


def _flow_ranges(groups: dict[Anchor, Group]) -> None:
    """A group needs room for its own ranges and, unless those override it, for what it reads."""

    def needs(group: Group) -> Iterator[Interval]:
        yield from map(group.stated, group.deciders)
        if group.salience is Salience.STATISTICS and not group.fixed:
            for link in group.links:
                source = groups[link.source]
                yield source.need.clipped(source.cap(link.source)).clipped(group.cap(link.anchor))

    def update(group: Group) -> bool:
        before, group.need = group.need, Interval.hull(needs(group))
        return group.need != before

    distinct = dict.fromkeys(groups.values())
    unsettled = propagate({g: [groups[link.source] for link in g.links] for g in distinct}, update)
    assert unsettled is None, "ranges only widen, and only to ends that were stated"
