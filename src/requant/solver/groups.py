"""Which anchors share a type: groups, which couplings bind, and shares, which links join."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from requant.solver.candidates import FLOAT, Candidate, Interval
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

Item = TypeVar("Item", bound=Hashable)

_SPARE_VISITS = 16


def propagate(
    sources: Mapping[Item, Iterable[Item]], update: Callable[[Item], bool]
) -> Item | None:
    """Update each node, and again whenever one of its `sources` has changed, until none does.

    `update` says whether it changed its node. The result is a node that will not settle, if a
    cycle feeds one. With sources listed before their dependants, each node is visited once.
    """
    dependants: dict[Item, list[Item]] = {}
    for node, its_sources in sources.items():
        for source in its_sources:
            dependants.setdefault(source, []).append(node)
    queue, dirty = deque(sources), set(sources)
    visits: Counter[Item] = Counter()
    while queue:
        node = queue.popleft()
        dirty.remove(node)
        visits[node] += 1
        if visits[node] > len(sources) + _SPARE_VISITS:
            return node
        if update(node):
            stale = [each for each in dict.fromkeys(dependants.get(node, ())) if each not in dirty]
            queue += stale
            dirty.update(stale)
    return None


Member = TypeVar("Member", bound=Hashable)
Kind = TypeVar("Kind", bound=Constraint)
Fact = TypeVar("Fact", bound="Range | Fixed | CoupledGroup")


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
class CoupledGroup:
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
) -> dict[Anchor, CoupledGroup]:
    """Each anchor's group, with its need."""
    partition: Partition[Anchor] = Partition()
    for couple in of_kind(constraints, Couple):
        partition.join(couple.anchor, couple.other)
    by_root: dict[Anchor, CoupledGroup] = {}
    groups: dict[Anchor, CoupledGroup] = {}
    for anchor in dict.fromkeys(anchor for each in constraints for anchor in each.anchors):
        root = partition.find(anchor)
        if root not in by_root:
            by_root[root] = CoupledGroup(preference)
        groups[anchor] = by_root[root]
        groups[anchor].anchors.append(anchor)
    for constraint in constraints:
        groups[constraint.anchor].constraints.append(constraint)
    _flow_ranges(groups)
    return groups


def _flow_ranges(groups: dict[Anchor, CoupledGroup]) -> None:
    """A group needs room for its own ranges and, unless those override it, for what it reads."""

    def needs(group: CoupledGroup) -> Iterator[Interval]:
        yield from map(group.stated, group.deciders)
        if group.salience is Salience.STATISTICS and not group.fixed:
            for link in group.links:
                source = groups[link.source]
                yield source.need.clipped(source.cap(link.source)).clipped(group.cap(link.anchor))

    def update(group: CoupledGroup) -> bool:
        before, group.need = group.need, Interval.hull(needs(group))
        return group.need != before

    distinct = dict.fromkeys(groups.values())
    unsettled = propagate({g: [groups[link.source] for link in g.links] for g in distinct}, update)
    assert unsettled is None, "ranges only widen, and only to ends that were stated"


_SHORTFALL = 1 / 250
"""By this share of its width, a pinned range may fall short: 255/256 stands for 1."""


@dataclass(eq=False)
class Share:
    """Groups that have agreed on one type."""

    groups: list[CoupledGroup]
    candidates: tuple[Candidate, ...]
    need: Interval
    pin: CoupledGroup | None
    """The member whose decided range or scale the others take."""

    @classmethod
    def of(cls, group: CoupledGroup) -> "Share":
        return cls([group], group.candidates, group.need, group if group.is_pinned else None)

    @property
    def is_float(self) -> bool:
        return self.candidates[0] == FLOAT

    def common(self, other: "Share") -> tuple[Candidate, ...]:
        return tuple(each for each in self.candidates if each in other.candidates)

    def objection(self, other: "Share") -> str | None:
        """Why the two cannot be one, if they cannot."""
        if not (common := self.common(other)):
            return f"one is {self.candidates[0]} and the other {other.candidates[0]}"
        if common == (FLOAT,):
            return None
        if self.pin and other.pin:
            return None if _agree(self.pin, other.pin) else "each has a scale of its own to keep"
        for pin, need in ((self.pin, other.need), (other.pin, self.need)):
            if pin and not _has_room(pin.need, need):
                return f"the range {pin.need} is set, and has no room for {need}"
        return None

    def absorb(self, other: "Share") -> None:
        self.groups += other.groups
        self.candidates = self.common(other)
        self.need = Interval.hull((self.need, other.need))
        pins = filter(None, (self.pin, other.pin))
        self.pin = max(pins, key=lambda group: group.salience, default=None)


def share_types(groups: Mapping[Anchor, CoupledGroup]) -> tuple[list[Share], dict[Link, str]]:
    """The shares, and why each link that needs a conversion does."""
    shares = {group: Share.of(group) for group in dict.fromkeys(groups.values())}
    partition: Partition[CoupledGroup] = Partition()
    conversions = {}

    def ends(link: Link) -> tuple[CoupledGroup, CoupledGroup]:
        return partition.find(groups[link.source]), partition.find(groups[link.anchor])

    def urgency(link: Link) -> tuple[bool, bool, int, int, Anchor, Anchor]:
        # Float spreads last, a pinned reader is served first, and a wide type beats a narrow one.
        reader = shares[groups[link.anchor]]
        common = reader.common(shares[groups[link.source]])
        bits = max((each.dtype.bits for each in common if each != FLOAT), default=0)
        return bits == 0, reader.pin is None, link.position, -bits, link.anchor, link.source

    links = sorted((link for group in shares for link in group.links), key=urgency)
    for link in links:
        source, reader = ends(link)
        if source is reader:
            continue
        objection = link.why if link.apart else shares[source].objection(shares[reader])
        if objection:
            conversions[link] = objection
            continue
        absorbed, kept = sorted((source, reader), key=lambda group: len(shares[group].groups))
        partition.join(kept, absorbed)
        shares[kept].absorb(shares.pop(absorbed))
    # Later links may have joined the ends of one that was refused.
    still_apart = {link: why for link, why in conversions.items() if len(set(ends(link))) > 1}
    return list(shares.values()), still_apart


def _agree(a: CoupledGroup, b: CoupledGroup) -> bool:
    if not (a.fixed and b.fixed):
        return not a.fixed and not b.fixed and a.need == b.need
    # Training puts probabilities in 255ths, and kernels in 256ths. That is not worth a conversion.
    is_near = _has_room(a.need, b.need) and _has_room(b.need, a.need)
    gives_way = is_near and {a.salience, b.salience} == {Salience.TRAINED, Salience.REQUIRED}
    return gives_way or a.fixed.quantization == b.fixed.quantization


def _has_room(pinned: Interval, need: Interval) -> bool:
    with_zero = Interval.hull((pinned, Interval(0, 0)))
    return with_zero.holds(need, slack=_SHORTFALL * pinned.width)
