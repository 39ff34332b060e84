"""The algebra of axis orders. A tensor `x` that is held in `order` lies as `x.transpose(order)`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from requant.ir import Shape

Order = tuple[int, ...]
Item = TypeVar("Item")

TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)


def plain(rank: int) -> Order:
    return tuple(range(rank))


def permute(items: Sequence[Item], order: Order) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


def relative(held: Order, wanted: Order) -> Order:
    """The transpose that takes a tensor from one order to another."""
    return tuple(held.index(axis) for axis in wanted)


def inverse(order: Order) -> Order:
    return relative(order, plain(len(order)))


def moved(rank: int, axis: int, to: int) -> Order:
    """The order that puts `axis` at position `to` and leaves the others as they are."""
    others = [each for each in range(rank) if each != axis]
    return (*others[:to], axis, *others[to:])


def without(order: Order, dropped: Iterable[int]) -> Order:
    """The order of what is left when some axes are taken away."""
    kept = sorted(set(order) - set(dropped))
    return tuple(kept.index(axis) for axis in order if axis in kept)


def lie_alike(shape: Shape, first: Order, second: Order) -> bool:
    """Whether the two orders differ only in axes of length 1, so that a reshape connects them."""
    return [a for a in first if shape[a] != 1] == [a for a in second if shape[a] != 1]


class Crossing(NamedTuple):
    """A reshape works on a tensor held in `operand`, and leaves its result in `result`."""

    operand: Order
    result: Order


def cross_reshape(before: Shape, after: Shape, order: Order) -> Crossing:
    """The way through a reshape that stays nearest to the order that its operand is held in.

    A reshape merges and splits runs of neighbouring axes. Whole runs may lie in any order, but
    the axes within a run must lie together and ascend.
    """
    runs = _runs(before, after) if 0 not in before else []
    arranged = sorted(runs, key=lambda run: max(order.index(axis) for axis in run.operand))
    if arranged == runs:
        return Crossing(plain(len(before)), plain(len(after)))
    return Crossing(
        _with_unit_axes([axis for run in arranged for axis in run.operand], len(before)),
        _with_unit_axes([axis for run in arranged for axis in run.result], len(after)),
    )


def _runs(before: Shape, after: Shape) -> list[Crossing]:
    """The shortest runs of axes, none of length 1, that hold the same elements on both sides."""
    old = [axis for axis, length in enumerate(before) if length != 1]
    new = [axis for axis, length in enumerate(after) if length != 1]
    runs = []
    while old:
        operand, result = [old.pop(0)], [new.pop(0)]
        old_size, new_size = before[operand[0]], after[result[0]]
        while old_size != new_size:
            if old_size < new_size:
                operand.append(old.pop(0))
                old_size *= before[operand[-1]]
            else:
                result.append(new.pop(0))
                new_size *= after[result[-1]]
        runs.append(Crossing(tuple(operand), tuple(result)))
    return runs


def _with_unit_axes(axes: list[int], rank: int) -> Order:
    """Add the missing axes. The batch stays first; the others keep beside a neighbour."""
    order = list(axes)
    last = max(axes)
    for axis in range(last + 1, rank):
        order.insert(order.index(axis - 1) + 1, axis)
    for axis in reversed(range(last)):
        if axis not in order:
            order.insert(order.index(axis + 1) if axis else 0, axis)
    return tuple(order)
