"""Cores that treat each channel on its own: pools, reductions and gathers."""

from collections.abc import Iterator
from dataclasses import replace

from requant import ops, prims
from requant.backends.llvm.isa import InstructionSet
from requant.ir import Node
from requant.numerics.windows import NO_PADDING
from requant.plan import terms
from requant.plan.cores import CORES, LAYOUTS, Piece, set_core, slide
from requant.plan.draft import Draft
from requant.plan.elementwise import wrap
from requant.plan.kernels import I32, Axis, Element, Opcode, Pick, Sweep, Tap, Tiling
from requant.plan.terms import Term, apply, lanes_for, lanes_of, settle
from requant.plan.tiles import width_for
from requant.plan.views import Layout, View, constant, merge
from requant.plan.workspace import Workspace
from requant.prims import Fold
from requant.prims.bounds import Interval, unwrapped_bounds


@LAYOUTS.register(prims.WindowMax, prims.WindowAverage)
def _pool_layout(node: Node, isa: InstructionSet) -> Layout | None:
    if node.op.window.padding == NO_PADDING:
        return None
    fill = node.input.dtype.lowest if isinstance(node.op, prims.WindowMax) else 0
    return replace(Layout.plain(node.input.dtype), margins=node.op.window.padding, fill=fill)


def _windows(node: Node, workspace: Workspace) -> tuple[View, tuple[Axis, ...]]:
    return slide(workspace.data_of(node), node.op.window, node.output.shape)


def _sweep(draft: Draft, fold: Fold, data: View, axes: tuple[Axis, ...], lanes: Element) -> int:
    taps = tuple(Tap(*axis) for axis in merge(axes) or (Axis(1, 0),))
    core = Sweep(draft.walk(data, axes), fold, taps, lanes)
    return set_core(draft, core, I32 if fold is Fold.ARGMAX else lanes)


@CORES.register(prims.WindowMax)
def _window_max(node: Node, workspace: Workspace) -> Iterator[Piece]:
    draft, (data, axes) = workspace.draft(node.output.shape), _windows(node, workspace)
    step = _sweep(draft, Fold.MAX, data, axes, lanes_of(data.layout.element))
    yield draft, Term(step, workspace.bounds_of(node.output), offset=data.layout.zero)


@CORES.register(prims.WindowAverage)
def _window_average(node: Node, workspace: Workspace) -> Iterator[Piece]:
    draft, (data, axes) = workspace.draft(node.output.shape), _windows(node, workspace)
    area = axes[0].length * axes[1].length
    most = 2 * area * (Interval.of_type(node.input.dtype).magnitude + abs(data.layout.zero))
    bounds = Interval(-most, most)
    lanes = lanes_for(bounds)
    sums = Term(_sweep(draft, Fold.SUM, data, axes, lanes), bounds, offset=data.layout.zero * area)
    total = settle(draft, sums, lanes)
    if node.op.window.padding == NO_PADDING:
        count = draft.constant(area, lanes)
    else:
        counts = node.op.window.counts(node.input.shape[1:3]).astype(lanes)
        count = terms.load(draft, draft.cover(constant("counts", counts)), Interval(1, area)).step
    # Half the count, with the sign of the total, makes a truncating division round away.
    sign = apply(draft, Opcode.SHIFT_RIGHT, total, 8 * lanes.itemsize - 1)
    half = draft.step(Opcode.XOR, lanes, apply(draft, Opcode.SHIFT_RIGHT, count, 1), sign)
    nudged = draft.step(Opcode.ADD, lanes, total, draft.step(Opcode.SUBTRACT, lanes, half, sign))
    mean = draft.step(Opcode.DIVIDE, lanes, nudged, count)
    yield draft, Term(mean, workspace.bounds_of(node.output))


@CORES.register(prims.Reduce)
def _reduce(node: Node, workspace: Workspace) -> Iterator[Piece]:
    op: prims.Reduce = node.op
    draft, x = workspace.draft(node.output.shape), workspace.view(node.input)
    axis, bounds = x.axes[op.axis], workspace.bounds_of(node.output)
    first = x.with_axes((*x.axes[: op.axis], Axis(1, 0), *x.axes[op.axis + 1 :]))
    step = _sweep(draft, op.fold, first, (axis,), lanes_of(x.layout.element))
    zeros = {Fold.SUM: axis.length, Fold.ARGMAX: 0}.get(op.fold, 1)
    term = Term(step, bounds, offset=x.layout.zero * zeros)
    if op.fold is Fold.SUM:
        lanes = draft.element(step)
        step, unwrapped = settle(draft, term, lanes), unwrapped_bounds(node, workspace.bounds)
        term = Term(step, bounds) if unwrapped == bounds else wrap(draft, step, node.output.dtype)
    yield draft, term


@CORES.register(ops.Gather)
def _gather(node: Node, workspace: Workspace) -> Iterator[Piece]:
    op: ops.Gather = node.op
    shape, x = node.output.shape, workspace.view(node.input)
    indices = workspace.view(node.inputs[1])
    if indices.layout.zero:
        indices = workspace.view_as(node.inputs[1], Layout.plain(node.inputs[1].dtype))
    before, axis, after = x.axes[: op.axis], x.axes[op.axis], x.axes[op.axis + 1 :]
    shared, own = indices.axes[: op.batch_dims], indices.axes[op.batch_dims :]
    data = x.with_axes((*before, *_still(own), *after))
    choice = indices.with_axes((*shared, *_still(before[op.batch_dims :]), *own, *_still(after)))
    draft, lanes = workspace.draft(shape), lanes_of(x.layout.element)
    draft.tiling = Tiling(width_for(shape[-1], workspace.isa))
    step = set_core(draft, Pick(draft.walk(data, (axis,)), draft.walk(choice), axis, lanes), lanes)
    yield draft, Term(step, workspace.bounds_of(node.output), offset=x.layout.zero)


def _still(axes: tuple[Axis, ...]) -> list[Axis]:
    return [Axis(axis.length, 0) for axis in axes]
