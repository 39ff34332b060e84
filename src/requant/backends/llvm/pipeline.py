"""From primitives to a schedule: the stages, in order."""

from collections.abc import Callable, Iterable

import numpy as np

from requant import ops
from requant.backends.llvm import convolution, reductions  # noqa: F401 (they register)
from requant.backends.llvm.buffers import Layout, Space, constant
from requant.backends.llvm.epilogue import Epilogue
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernel_builder import store
from requant.backends.llvm.kernels import Axis
from requant.backends.llvm.schedule import Schedule, verify
from requant.backends.llvm.scheduler import LAYOUTS, MAIN_LOOPS, Scheduler, port_view
from requant.ir import Graph, Node, Registry, Value
from requant.plan.arena import allocate
from requant.plan.canonical import canonicalize
from requant.plan.fusion import Group, fuse
from requant.plan.pruning import prune_channels
from requant.plan.tabulation import tabulate, weigh_sums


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


MOVEMENTS: Registry[Callable[[Node, Scheduler], None]] = Registry()


@MOVEMENTS.register(ops.Transpose)
def _transpose(node: Node, scheduler: Scheduler) -> None:
    scheduler.alias(node.output, scheduler.view(node.input).transposed(node.op.order))


@MOVEMENTS.register(ops.Slice)
def _slice(node: Node, scheduler: Scheduler) -> None:
    scheduler.alias(node.output, scheduler.view(node.input).sliced(node.op.spans))


@MOVEMENTS.register(ops.Reshape)
def _reshape(node: Node, scheduler: Scheduler) -> None:
    source = scheduler.view(node.input)
    view = source.reshaped(node.output.shape)
    if view is None:
        view = scheduler.dense_copy(node.output, source).split(node.output.shape)
    scheduler.alias(node.output, view)


@MOVEMENTS.register(ops.Concat)
def _concat(node: Node, scheduler: Scheduler) -> None:
    result, start = scheduler.place(node.output), 0
    for part in node.inputs:
        stop = start + part.shape[node.op.axis]
        spans = [ops.Span()] * part.rank
        spans[node.op.axis], start = ops.Span(start, stop), stop
        scheduler.copy(scheduler.view(part), result.sliced(spans), scheduler.bounds_of(part))


@MOVEMENTS.register(ops.Pad)
def _pad(node: Node, scheduler: Scheduler) -> None:
    x, *given = node.inputs
    fill = scheduler.view(given[0]) if given else constant("zero", np.zeros((), x.dtype.numpy))
    result, bounds = scheduler.place(node.output), scheduler.bounds_of(node.output)
    scheduler.copy(fill.with_axes(()), result, bounds)
    edges = zip(node.op.amounts, x.shape, strict=True)
    inside = [ops.Span(before, before + length) for (before, _), length in edges]
    scheduler.copy(scheduler.view(x), result.sliced(inside), bounds)


@MOVEMENTS.register(ops.Tile)
def _tile(node: Node, scheduler: Scheduler) -> None:
    source = scheduler.view(node.input)
    pairs = zip(node.op.repeats, source.axes, strict=True)
    repeated = source.with_axes(each for times, axis in pairs for each in (Axis(times, 0), axis))
    view = repeated.reshaped(node.output.shape)
    if view is None:
        destination = scheduler.place(node.output).split(repeated.shape)
        scheduler.copy(repeated, destination, scheduler.bounds_of(node.output))
    else:
        scheduler.alias(node.output, view)
