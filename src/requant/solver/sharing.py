"""Which links hold, so that their groups share a type, and which a conversion must bridge."""

from collections.abc import Mapping
from dataclasses import dataclass

from requant.solver.candidates import FLOAT, Candidate
from requant.solver.constraints import Anchor, Link, Salience
from requant.solver.groups import Group, Partition
from requant.solver.interval import Interval

_SHORTFALL = 1 / 250
"""By this share of its width, a pinned range may fall short: 255/256 stands for 1."""


@dataclass(eq=False)
class Share:
    """Groups that have agreed on one type."""

    groups: list[Group]
    candidates: tuple[Candidate, ...]
    need: Interval
    pin: Group | None
    """The member whose decided range or scale the others take."""

    @classmethod
    def of(cls, group: Group) -> "Share":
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


def share_types(groups: Mapping[Anchor, Group]) -> tuple[list[Share], dict[Link, str]]:
    """The shares, and why each link that needs a conversion does."""
    shares = {group: Share.of(group) for group in dict.fromkeys(groups.values())}
    partition: Partition[Group] = Partition()
    conversions = {}

    def ends(link: Link) -> tuple[Group, Group]:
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


def _agree(a: Group, b: Group) -> bool:
    if not (a.fixed and b.fixed):
        return not a.fixed and not b.fixed and a.need == b.need
    # Training puts probabilities in 255ths, and kernels in 256ths. That is not worth a conversion.
    is_near = _has_room(a.need, b.need) and _has_room(b.need, a.need)
    gives_way = is_near and {a.salience, b.salience} == {Salience.TRAINED, Salience.REQUIRED}
    return gives_way or a.fixed.quantization == b.fixed.quantization


def _has_room(pinned: Interval, need: Interval) -> bool:
    with_zero = Interval.hull((pinned, Interval(0, 0)))
    return with_zero.holds(need, slack=_SHORTFALL * pinned.width)
