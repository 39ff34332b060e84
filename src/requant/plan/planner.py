"""The stages of planning, in order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from requant.ir import Graph, Rule, Value
from requant.plan.canonical import canonicalize
from requant.plan.cascades import Needs, Views
from requant.plan.fusion import Group, fuse
from requant.plan.memory import Memory, MemoryPlanner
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
    views: Views
    """Of each port, and each operand and result of a group. A buffer is the value that fills it."""
    bounds: Bounds

    def memory(
        self, needs: Mapping[Group, Needs], budget: int | None = None, alignment: int = 8
    ) -> Memory:
        """When each kernel runs, and where each buffer lies, at a multiple of `alignment` bytes."""
        return MemoryPlanner(self.graph, self.groups, self.views, needs, alignment).plan(budget)


def make_plan(graph: Graph) -> Plan:
    """`graph` has been simplified."""
    views = {each: View.dense(each, each.shape) for each in graph.values() if not each.producer}
    groups = []
    for group in fuse(graph):
        if view := _alias(group, views):
            views[group.result] = view
        else:
            views[group.result] = View.dense(group.result, group.result.shape)
            groups.append(group)
    return Plan(graph, tuple(groups), views, value_bounds(graph))


def _alias(group: Group, views: Views) -> View[Value] | None:
    """The group's result, if it lies side by side in its operand's buffer already."""
    view = group.anchor and views[group.anchor.input].through(group.anchor)
    return view if view and view.is_dense else None
