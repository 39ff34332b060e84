"""The stages of planning, in order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from requant.ir import Graph, Rule, Value
from requant.plan.arena import Arena, Lifetime, allocate, liveness, overlaps
from requant.plan.canonical import canonicalize
from requant.plan.fusion import Group, fuse
from requant.plan.pruning import prune_channels
from requant.plan.tabulation import tabulate, weigh_sums
from requant.plan.views import View
from requant.prims.bounds import Bounds, value_bounds


def simplify(
    graph: Graph, *, rules: Iterable[Rule] = (), lookup_cost: int = 1, channel_multiple: int = 1
) -> Graph:
    """The same function in canonical form, with less to compute. The keywords are a back end's:

    its own rewrites, how many additions a table lookup is worth, and in what multiples it
    computes channels anyway. The defaults suit a scalar processor.
    """
    graph = weigh_sums(tabulate(canonicalize(graph, rules), lookup_cost))
    return prune_channels(graph, channel_multiple)


@dataclass(frozen=True, eq=False)
class Plan:
    """A graph as a series of kernels, with every tensor dense and in its own type."""

    graph: Graph
    groups: tuple[Group, ...]
    """One for each kernel, in order. Data movement that leaves its operand as it is has none."""
    views: Mapping[Value, View[Value]]
    """Of each port, and each operand and result of a group. A buffer is the value that fills it."""
    lifetimes: Mapping[Value, Lifetime]
    """Of the buffers that are not constant, in the numbers of the groups."""
    arena: Arena[Value]
    """It holds the ports too. A run may overwrite its inputs."""
    bounds: Bounds


def make_plan(graph: Graph, alignment: int = 8) -> Plan:
    """`graph` has been simplified. Each buffer starts at a multiple of `alignment` bytes."""
    views = {each: View.dense(each, each.shape) for each in graph.values() if not each.producer}
    groups = []
    for group in fuse(graph):
        if view := _alias(group, views):
            views[group.result] = view
        else:
            views[group.result] = View.dense(group.result, group.result.shape)
            groups.append(group)
    steps = [[*group.operands, group.result] for group in groups] or [[]]
    steps[0][:0] = graph.inputs.values()
    steps[-1] += graph.outputs.values()
    lifetimes = liveness((_in_arena(step, views) for step in steps), _nbytes)
    arena = allocate(lifetimes, alignment)
    assert not any(overlaps(arena, lifetimes))
    return Plan(graph, tuple(groups), views, lifetimes, arena, value_bounds(graph))


def _alias(group: Group, views: Mapping[Value, View[Value]]) -> View[Value] | None:
    """The group's result, if it lies side by side in its operand's buffer already."""
    view = group.anchor and views[group.anchor.input].through(group.anchor)
    return view if view and view.is_dense else None


def _in_arena(values: Iterable[Value], views: Mapping[Value, View[Value]]) -> list[Value]:
    return [views[each].buffer for each in values if not views[each].buffer.is_constant]


def _nbytes(value: Value) -> int:
    return value.type.size * value.dtype.numpy.itemsize
