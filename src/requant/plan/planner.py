"""The stages of planning, in order."""

from collections.abc import Iterable

from requant.backends.llvm.isa import InstructionSet
from requant.ir import Graph, Node, Value
from requant.plan import depthwise, folds, products, terms  # noqa: F401 (they register)
from requant.plan.allocation import allocate
from requant.plan.canonical import canonicalize
from requant.plan.cores import CORES, LAYOUTS
from requant.plan.elementwise import Chain
from requant.plan.fusion import Group, fuse
from requant.plan.movement import MOVEMENTS
from requant.plan.program import Plan
from requant.plan.pruning import prune_channels
from requant.plan.tabulation import tabulate
from requant.plan.verifier import verify
from requant.plan.views import Layout, Space
from requant.plan.weighted_sums import weigh_sums
from requant.plan.workspace import Workspace, port_view


def make_plan(graph: Graph, isa: InstructionSet) -> Plan:
    """The verified plan for a graph of primitives."""
    graph = prune_channels(weigh_sums(tabulate(canonicalize(graph))))
    groups = fuse(graph)
    workspace = Workspace(graph, isa, dict(_layouts(graph, isa)))
    for node in graph.nodes:
        workspace.layer = node.layer
        if node.output in groups:
            _plan_group(groups[node.output], workspace)
        elif move := MOVEMENTS.find(node.op):
            move(node, workspace)
        if node.output in workspace.results:
            _deliver(workspace, node.output)
    for value in workspace.results:
        if value.producer is None:
            _deliver(workspace, value)
    return verify(Plan(isa, tuple(workspace.calls), *allocate(workspace.calls)))


def _layouts(graph: Graph, isa: InstructionSet) -> Iterable[tuple[Node, Layout]]:
    for node in graph.nodes:
        choose = LAYOUTS.find(node.op)
        if choose and (layout := choose(node, isa)):
            yield node, layout


def _plan_group(group: Group, workspace: Workspace) -> None:
    home = workspace.place(group.result)
    for chain in _start_chains(group, workspace):
        for node in group.elementwise:
            chain.add(node)
        terms.store(chain.draft, chain.terms[group.result], chain.draft.cover(home))
        workspace.finish(chain.draft)


def _start_chains(group: Group, workspace: Workspace) -> Iterable[Chain]:
    """A chain for each kernel that the group needs, holding the result of its core."""
    if group.core is None:
        yield Chain(workspace.draft(group.result.shape), workspace)
        return
    plan_core = CORES.find(group.core.op)
    assert plan_core is not None, group.core.op
    workspace.layer = group.core.layer
    for draft, term in plan_core(group.core, workspace):
        chain = Chain(draft, workspace)
        chain.terms[group.core.output] = term
        yield chain


def _deliver(workspace: Workspace, value: Value) -> None:
    """Copy a result to each port that it was not computed straight into."""
    view = workspace.view(value)
    for port in workspace.results[value]:
        if (view.buffer.space, view.buffer.name) != (Space.OUTPUT, port):
            workspace.copy(view, port_view(port, value, Space.OUTPUT), workspace.bounds_of(value))
