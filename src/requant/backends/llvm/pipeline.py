"""From primitives to a schedule: the stages, in order."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from requant import ops, prims
from requant.backends.llvm import convolution, reductions  # noqa: F401 (they register)
from requant.backends.llvm.buffers import ALIGNMENT, WORD, Layout, Space, constant
from requant.backends.llvm.epilogue import Epilogue
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.schedule import Schedule, lifetimes_in, verify
from requant.backends.llvm.scheduler import LAYOUTS, MAIN_LOOPS, Scheduler, port_view
from requant.ir import Graph, Node, Registry, Rewriter, Value, rewrite
from requant.plan.arena import allocate
from requant.plan.fusion import Group, fuse
from requant.plan.planner import simplify

_LOOKUP_COST = 16  # in vector additions, for a register of results
_CHANNEL_MULTIPLE = 8  # fewer channels than this fill no register, and so save nothing


def make_schedule(graph: Graph, isa: InstructionSet) -> Schedule:
    """The verified schedule for a graph of primitives. It ends by updating any states."""
    rules = _pad_depth, _gather_rows
    graph = simplify(
        graph, rules=rules, lookup_cost=_LOOKUP_COST, channel_multiple=_CHANNEL_MULTIPLE
    )
    scheduler = Scheduler(graph, isa, dict(_layouts(graph, isa)))
    for group in fuse(graph):
        scheduler.layer = (group.anchor or group.epilogue[-1]).layer
        _schedule_group(group, scheduler)
        if group.result in scheduler.results:
            _deliver(scheduler, group.result)
    for value in scheduler.results:
        if value.producer is None:
            _deliver(scheduler, value)
    _update_states(scheduler)
    arena = allocate(lifetimes_in(scheduler.calls), ALIGNMENT)
    return verify(Schedule(isa, tuple(scheduler.calls), arena))


@rewrite(prims.MatMul)
def _pad_depth(node: Node[prims.MatMul], b: Rewriter) -> Value | None:
    """Products are summed a word at a time, and a word holds up to four."""
    x, matrix = node.inputs
    lacking = -x.shape[2] % WORD
    if not lacking:
        return None
    # It is enough that one of the two factors is zero.
    zero = b.constant(node.op.weight_zero, matrix.dtype)
    longer = b.add(ops.Pad(((0, 0), (0, 0), (0, lacking))), x)
    return b.add(node.op, longer, b.add(ops.Pad(((0, 0), (0, lacking), (0, 0))), matrix, zero))


@rewrite(ops.Gather)
def _gather_rows(node: Node[ops.Gather], b: Rewriter) -> Value | None:
    """A kernel picks whole runs of channels, so picking along the last axis needs a new one."""
    (x, indices), shared = node.inputs, node.op.batch_dims
    if node.op.axis < x.rank - 1:
        return None
    batch, others = math.prod(x.shape[:shared]), math.prod(x.shape[shared:-1])
    rows = b.add(ops.Reshape((batch, others, x.shape[-1], 1)), x)
    picked = b.add(ops.Gather(axis=2, batch_dims=1), rows, b.add(ops.Reshape((batch, -1)), indices))
    return b.add(ops.Reshape(node.output.shape), picked)


def _layouts(graph: Graph, isa: InstructionSet) -> Iterable[tuple[Node, Layout]]:
    for node in graph.nodes:
        choose = LAYOUTS.find(node.op)
        if choose and (layout := choose(node, isa)):
            yield node, layout


def _schedule_group(group: Group, scheduler: Scheduler) -> None:
    if anchor := group.anchor:
        if view := scheduler.view(anchor.input).through(anchor):
            return scheduler.alias(group.result, view)
        if copy := _COPIES.find(anchor.op):
            return copy(anchor, scheduler)
    destination = scheduler.place(group.result)
    for epilogue in _start_epilogues(group, scheduler):
        for node in group.epilogue:
            epilogue.add(node)
        scheduler.store(epilogue.kernel, epilogue.exprs[group.result], destination)
    return None


def _start_epilogues(group: Group, scheduler: Scheduler) -> Iterable[Epilogue]:
    """One for each kernel that the group needs, holding the result of its main loop."""
    if group.anchor is None:
        yield Epilogue(scheduler.kernel(group.result.shape), scheduler)
        return
    start = MAIN_LOOPS.find(group.anchor.op)
    assert start is not None, group.anchor.op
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


def _update_states(scheduler: Scheduler) -> None:
    """A new value that lies in a state, as in a delay line, is saved before any is overwritten."""
    graph, updates = scheduler.graph, []
    for state in graph.states:
        value = graph.outputs[state.output]
        view = scheduler.view(value)
        if view.buffer.space is Space.STATE:
            view = scheduler.dense_copy(value, view)
        updates.append((view, scheduler.view(graph.inputs[state.input]), value))
    for source, destination, value in updates:
        scheduler.copy(source, destination, scheduler.bounds_of(value))


_COPIES: Registry[Callable[[Node[Any], Scheduler], None]] = Registry()
"""Data movement, where no view will do."""


@_COPIES.register(ops.Reshape)
def _reshape(node: Node, scheduler: Scheduler) -> None:
    dense = scheduler.dense_copy(node.output, scheduler.view(node.input))
    scheduler.alias(node.output, dense.split(node.output.shape))


@_COPIES.register(ops.Concat)
def _concat(node: Node[ops.Concat], scheduler: Scheduler) -> None:
    result, start = scheduler.place(node.output), 0
    for part in node.inputs:
        stop = start + part.shape[node.op.axis]
        spans = [ops.Span()] * part.rank
        spans[node.op.axis], start = ops.Span(start, stop), stop
        scheduler.copy(scheduler.view(part), result.sliced(spans), scheduler.bounds_of(part))


@_COPIES.register(ops.Pad)
def _pad(node: Node[ops.Pad], scheduler: Scheduler) -> None:
    x, *given = node.inputs
    fill = scheduler.view(given[0]) if given else constant("zero", np.zeros((), x.dtype.numpy))
    result, bounds = scheduler.place(node.output), scheduler.bounds_of(node.output)
    scheduler.copy(fill.with_axes(()), result, bounds)
    edges = zip(node.op.amounts, x.shape, strict=True)
    inside = [ops.Span(before, before + length) for (before, _), length in edges]
    scheduler.copy(scheduler.view(x), result.sliced(inside), bounds)


@_COPIES.register(ops.Tile)
def _tile(node: Node[ops.Tile], scheduler: Scheduler) -> None:
    repeated = scheduler.view(node.input).repeated(node.op.repeats)
    destination = scheduler.place(node.output).split(repeated.shape)
    scheduler.copy(repeated, destination, scheduler.bounds_of(node.output))
