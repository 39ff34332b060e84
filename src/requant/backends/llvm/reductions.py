"""Main loops that treat each channel on its own: pools, reductions and gathers."""

from collections.abc import Iterator
from dataclasses import replace

from requant import ops, prims
from requant.backends.llvm.buffers import BufferView, Layout, constant
from requant.backends.llvm.epilogue import wrap
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernel_builder import (
    Expr,
    KernelBuilder,
    apply,
    convert,
    lanes_for,
    lanes_of,
    load,
    materialize,
)
from requant.backends.llvm.kernels import I32, Element, GatherLoop, Opcode, ReduceLoop, Tap, Tiling
from requant.backends.llvm.scheduler import (
    LAYOUTS,
    MAIN_LOOPS,
    Piece,
    Scheduler,
    set_main_loop,
    slide,
)
from requant.backends.llvm.tiling import width_for
from requant.ir import Node
from requant.numerics.windows import NO_PADDING
from requant.plan.views import Axis, merge
from requant.prims import Fold
from requant.prims.bounds import CodeRange, unwrapped_bounds


@LAYOUTS.register(prims.WindowMax, prims.WindowAverage)
def _pool_layout(node: Node[prims.WindowReduce], isa: InstructionSet) -> Layout | None:
    if node.op.window.padding == NO_PADDING:
        return None
    fill = node.input.dtype.lowest if isinstance(node.op, prims.WindowMax) else 0
    return replace(Layout.plain(node.input.dtype), halo=node.op.window.padding, fill=fill)


def _windows(
    node: Node[prims.WindowReduce], scheduler: Scheduler
) -> tuple[BufferView, tuple[Axis, ...]]:
    return slide(scheduler.data_of(node), node.op.window, node.output.shape)


def _reduce_loop(
    kernel: KernelBuilder, fold: Fold, data: BufferView, axes: tuple[Axis, ...], lanes: Element
) -> int:
    taps = tuple(Tap(*axis) for axis in merge(axes) or (Axis(1, 0),))
    main_loop = ReduceLoop(kernel.walk(data, axes), fold, taps, lanes)
    return set_main_loop(kernel, main_loop, I32 if fold is Fold.ARGMAX else lanes)


@MAIN_LOOPS.register(prims.WindowMax)
def _window_max(node: Node[prims.WindowMax], scheduler: Scheduler) -> Iterator[Piece]:
    kernel, (data, axes) = scheduler.kernel(node.output.shape), _windows(node, scheduler)
    element = data.layout.element
    step = convert(kernel, _reduce_loop(kernel, Fold.MAX, data, axes, element), lanes_of(element))
    yield kernel, Expr(step, scheduler.bounds_of(node.output), offset=data.layout.zero)


@MAIN_LOOPS.register(prims.WindowAverage)
def _window_average(node: Node[prims.WindowAverage], scheduler: Scheduler) -> Iterator[Piece]:
    kernel, (data, axes) = scheduler.kernel(node.output.shape), _windows(node, scheduler)
    area = axes[0].length * axes[1].length
    most = 2 * area * (CodeRange.of_type(node.input.dtype).magnitude + abs(data.layout.zero))
    bounds = CodeRange(-most, most)
    lanes = lanes_for(bounds)
    sums = Expr(
        _reduce_loop(kernel, Fold.SUM, data, axes, lanes), bounds, offset=data.layout.zero * area
    )
    total = materialize(kernel, sums, lanes)
    if node.op.window.padding == NO_PADDING:
        count = kernel.constant(area, lanes)
    else:
        counts = node.op.window.counts((node.input.shape[1], node.input.shape[2])).astype(lanes)
        count = load(kernel, kernel.cover(constant("counts", counts)), CodeRange(1, area)).step
    # Half the count, with the sign of the total, makes a truncating division round away.
    sign = apply(kernel, Opcode.SHIFT_RIGHT, total, 8 * lanes.itemsize - 1)
    half = kernel.step(Opcode.XOR, lanes, apply(kernel, Opcode.SHIFT_RIGHT, count, 1), sign)
    nudged = kernel.step(Opcode.ADD, lanes, total, kernel.step(Opcode.SUBTRACT, lanes, half, sign))
    mean = kernel.step(Opcode.DIVIDE, lanes, nudged, count)
    yield kernel, Expr(mean, scheduler.bounds_of(node.output))


@MAIN_LOOPS.register(prims.Reduce)
def _reduce(node: Node[prims.Reduce], scheduler: Scheduler) -> Iterator[Piece]:
    op = node.op
    kernel, x = scheduler.kernel(node.output.shape), scheduler.view(node.input)
    axis, bounds = x.axes[op.axis], scheduler.bounds_of(node.output)
    first = x.with_axes((*x.axes[: op.axis], Axis(1, 0), *x.axes[op.axis + 1 :]))
    step = _reduce_loop(kernel, op.fold, first, (axis,), lanes_of(x.layout.element))
    zeros = {Fold.SUM: axis.length, Fold.ARGMAX: 0}.get(op.fold, 1)
    expr = Expr(step, bounds, offset=x.layout.zero * zeros)
    if op.fold is Fold.SUM and node.output.dtype.is_integer:
        lanes = kernel.element(step)
        step, unwrapped = materialize(kernel, expr, lanes), unwrapped_bounds(node, scheduler.bounds)
        expr = Expr(step, bounds) if unwrapped == bounds else wrap(kernel, step, node.output.dtype)
    yield kernel, expr


@MAIN_LOOPS.register(ops.Gather)
def _gather(node: Node[ops.Gather], scheduler: Scheduler) -> Iterator[Piece]:
    op = node.op
    shape, x = node.output.shape, scheduler.view(node.input)
    indices = scheduler.view(node.inputs[1])
    if indices.layout.zero:
        indices = scheduler.view_as(node.inputs[1], Layout.plain(node.inputs[1].dtype))
    before, axis, after = x.axes[: op.axis], x.axes[op.axis], x.axes[op.axis + 1 :]
    shared, own = indices.axes[: op.batch_dims], indices.axes[op.batch_dims :]
    data = x.with_axes((*before, *_still(own), *after))
    choice = indices.with_axes((*shared, *_still(before[op.batch_dims :]), *own, *_still(after)))
    kernel, lanes = scheduler.kernel(shape), lanes_of(x.layout.element)
    kernel.tiling = Tiling(width_for(shape[-1], scheduler.isa))
    step = set_main_loop(
        kernel, GatherLoop(kernel.walk(data, (axis,)), kernel.walk(choice), axis, lanes), lanes
    )
    yield kernel, Expr(step, scheduler.bounds_of(node.output), offset=x.layout.zero)


def _still(axes: tuple[Axis, ...]) -> list[Axis]:
    return [Axis(axis.length, 0) for axis in axes]
