"""The stages of planning, in order."""

from collections.abc import Iterable

from requant.backends.llvm.isa import InstructionSet
from requant.ir import Graph, Node, Value
from requant.plan import folds, products  # noqa: F401 (they register)
from requant.plan.allocation import allocate
from requant.plan.canonical import canonicalize
from requant.plan.cores import LAYOUTS, MAIN_LOOPS
from requant.plan.elementwise import Epilogue
from requant.plan.fusion import Group, fuse
from requant.plan.movement import MOVEMENTS
from requant.plan.program import Schedule
from requant.plan.pruning import prune_channels
from requant.plan.tabulation import tabulate
from requant.plan.terms import store
from requant.plan.verifier import verify
from requant.plan.views import Layout, Space
from requant.plan.weighted_sums import weigh_sums
from requant.plan.workspace import Scheduler, port_view


def make_schedule(graph: Graph, isa: InstructionSet) -> Schedule:
    """The verified plan for a graph of primitives."""
    graph = prune_channels(weigh_sums(tabulate(canonicalize(graph))))
    groups = fuse(graph)
    scheduler = Scheduler(graph, isa, dict(_layouts(graph, isa)))
    for node in graph.nodes:
        scheduler.layer = node.layer
        if node.output in groups:
            _schedule_group(groups[node.output], scheduler)
        elif move := MOVEMENTS.find(node.op):
            move(node, scheduler)
        if node.output in scheduler.results:
            _deliver(scheduler, node.output)
    for value in scheduler.results:
        if value.producer is None:
            _deliver(scheduler, value)
    return verify(Schedule(isa, tuple(scheduler.calls), *allocate(scheduler.calls)))


def _layouts(graph: Graph, isa: InstructionSet) -> Iterable[tuple[Node, Layout]]:
    for node in graph.nodes:
        choose = LAYOUTS.find(node.op)
        if choose and (layout := choose(node, isa)):
            yield node, layout


def _schedule_group(group: Group, scheduler: Scheduler) -> None:
    destination = scheduler.place(group.result)
    for epilogue in _start_epilogues(group, scheduler):
        for node in group.epilogue:
            epilogue.add(node)
        store(epilogue.kernel, epilogue.exprs[group.result], epilogue.kernel.cover(destination))
        scheduler.finish(epilogue.kernel)


def _start_epilogues(group: Group, scheduler: Scheduler) -> Iterable[Epilogue]:
    """A chain for each kernel that the group needs, holding the result of its core."""
    if group.anchor is None:
        yield Epilogue(scheduler.kernel(group.result.shape), scheduler)
        return
    start = MAIN_LOOPS.find(group.anchor.op)
    assert start is not None, group.anchor.op
    scheduler.layer = group.anchor.layer
    for kernel, expr in start(group.anchor, scheduler):
        epilogue = Epilogue(kernel, scheduler)
        epilogue.exprs[group.anchor.output] = expr
        yield epilogue


def _deliver(scheduler: Scheduler, value: Value) -> None:
    """Copy a result to each port that it was not computed straight into."""
    view = scheduler.view(value)
    for port in scheduler.results[value]:
        if (view.buffer.space, view.buffer.name) != (Space.OUTPUT, port):
            scheduler.copy(view, port_view(port, value, Space.OUTPUT), scheduler.bounds_of(value))
