"""Data movement: a new view of the same buffer where that will do, and copies where not."""

from collections.abc import Callable

import numpy as np

from requant import ops
from requant.ir import Node, Registry
from requant.plan.kernels import Axis
from requant.plan.views import constant
from requant.plan.workspace import Scheduler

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
