"""A plain kernel for any group: loops over the result, the anchor's value there, the epilogue."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from requant import ops, prims
from requant.backends.c.cores import CKernel, Timing
from requant.backends.c.elementwise import finish
from requant.backends.c.function import CFunction, Position
from requant.backends.c.source import AffineIndex, Register, Scalar, c_type, literal, plus
from requant.ir import Node, Registry, is_a
from requant.numerics.windows import NO_PADDING, Window
from requant.plan.fusion import Group
from requant.prims.bounds import CodeRange, channel_bounds, unwrapped_bounds

MEAN = "count ? (sum + (sum < 0 ? -count : count) / 2) / count : 0"


def portable_kernel(group: Group, timing: Timing) -> CKernel:
    return CKernel(_write, _cycles(group, timing))


def _write(f: CFunction) -> None:
    anchor = f.group.anchor
    if is_a(anchor, ops.Concat):
        _concatenate(anchor, f)
        return
    with f.over(f.group.result.shape) as position:
        rule = anchor and _ANCHORS.find(anchor.op)
        assert rule or not anchor, anchor
        finish(f, position, {anchor.output: rule(anchor, f, position)} if anchor and rule else {})


_ANCHORS: Registry[Callable[..., Scalar]] = Registry()


class _Sum:
    """An accumulator. Unless `reach`, which bounds every partial sum, fits its type, it wraps."""

    def __init__(self, node: Node, f: CFunction, reach: CodeRange | None, start: str = "0") -> None:
        self._f, self._result = f, node.output
        dtype = node.output.dtype
        self._wraps = reach is None or not reach.fits(dtype)
        exact = Register.holding(reach) if reach and not self._wraps else None
        self._type = str(exact or f"uint{max(dtype.bits, 32)}_t")
        f.line(f"{self._type} sum = {self._cast}{start};")

    @property
    def _cast(self) -> str:
        return "" if self._type == str(Register.INT32) else f"({self._type})"

    def add(self, *factors: str) -> None:
        self._f.line(f"sum += {self._cast}{' * '.join(factors)};")

    def total(self) -> Scalar:
        cast = f"({c_type(self._result.dtype.numpy)})" if self._wraps else ""
        return self._f.let(self._f.register_of(self._result), f"{cast}sum")


@contextmanager
def taps(
    node: Node, window: Window, f: CFunction, position: Position
) -> Iterator[tuple[list[AffineIndex], list[AffineIndex]]]:
    """Loops over the taps that fall inside the input: where in the kernel, and where in it."""
    in_kernel, in_input = [], []
    with ExitStack() as loops:
        for axis, name in enumerate("yx"):
            tap = loops.enter_context(f.loop(f"k{name}", window.kernel[axis]))
            length, stride = node.input.shape[axis + 1], window.stride[axis]
            offset = tap * window.dilation[axis] - window.padding[axis][0]
            if isinstance(node.op, prims.TransposeConv):
                spread = f.index(f"s{name}", position[axis + 1] - offset)
                inside = f"{spread} >= 0 && {spread} < {length * stride}"
                loops.enter_context(f.nested(f"if ({inside} && {spread} % {stride} == 0)"))
                at = spread // stride
            else:
                at = position[axis + 1] * stride + offset
                if any(window.padding[axis]):
                    at = f.index(f"i{name}", at)
                    loops.enter_context(f.nested(f"if ({at} >= 0 && {at} < {length})"))
            in_kernel.append(tap)
            in_input.append(at)
        yield in_kernel, in_input


@_ANCHORS.register(prims.WindowProduct)
def _convolve(node: Node[prims.WindowProduct], f: CFunction, position: Position) -> Scalar:
    op, (x, weights, bias) = node.op, node.inputs
    n, _, _, c = position
    is_depthwise = isinstance(op, prims.DepthwiseConv)
    depth = 1 if is_depthwise else weights.shape[3]
    groups = x.shape[3] // depth
    first = c // (node.output.shape[3] // groups) * depth if groups > 1 else AffineIndex()

    start, x_zero = bias.array, op.x_zero
    if op.window.padding == NO_PADDING and not isinstance(op, prims.TransposeConv):
        # Every tap counts, so the zero point's share of the sum is a constant.
        centred = weights.array.astype(np.int64) - op.weight_zero
        share = x_zero * centred.sum((0, 1, 2) if is_depthwise else (1, 2, 3))
        start, x_zero = (start - share).astype(start.dtype), 0
    lows, highs = channel_bounds(node, CodeRange.of_type(x.dtype))
    reach = CodeRange.around(lows.min(), highs.max())
    if (highs - lows).max() >= 2**31:  # one product alone might not fit
        reach = CodeRange.around(*reach, 2**31)

    total = _Sum(node, f, reach, f.per_channel("bias", start, c))
    with taps(node, op.window, f, position) as (tap, pixel), f.loop("k", depth) as k:
        at = [AffineIndex(), *tap, c] if is_depthwise else [c, *tap, k]
        total.add(
            plus(f.element(x, [n, *pixel, first + k]), -x_zero),
            plus(f.element(weights, at, "weights"), -op.weight_zero),
        )
    return total.total()


@_ANCHORS.register(prims.MatMul)
def _multiply(node: Node[prims.MatMul], f: CFunction, position: Position) -> Scalar:
    (a, b), (n, row, column) = node.inputs, position
    reach = unwrapped_bounds(node, f.bounds)
    total = _Sum(node, f, reach)
    with f.loop("k", a.shape[2]) as k:
        total.add(
            plus(f.element(a, [n, row, k]), -node.op.x_zero),
            plus(f.element(b, [n, k, column], "weights"), -node.op.weight_zero),
        )
    return total.total()


@_ANCHORS.register(prims.WindowMax)
def _maximum(node: Node[prims.WindowMax], f: CFunction, position: Position) -> Scalar:
    register = Register.holding(CodeRange.of_type(node.input.dtype))
    f.line(f"{register} best = {literal(node.input.dtype.lowest)};")
    with taps(node, node.op.window, f, position) as (_, pixel):
        x = f.let(register, f.element(node.input, [position[0], *pixel, position[3]]))
        f.line(f"best = {x} > best ? {x} : best;")
    return Scalar("best", register)


@_ANCHORS.register(prims.WindowAverage)
def _average(node: Node[prims.WindowAverage], f: CFunction, position: Position) -> Scalar:
    window = node.op.window
    register = Register.holding(f.bounds[node.input].times(2 * math.prod(window.kernel)))
    f.line(f"{register} sum = 0, count = 0;")
    with taps(node, window, f, position) as (_, pixel):
        f.line(f"sum += {f.element(node.input, [position[0], *pixel, position[3]])};")
        f.line("count++;")
    return f.let(f.register_of(node.output), MEAN)


@_ANCHORS.register(prims.Reduce)
def _reduce(node: Node[prims.Reduce], f: CFunction, position: Position) -> Scalar:
    x, axis, fold = node.input, node.op.axis, node.op.fold

    def element(k: AffineIndex) -> str:
        return f.element(x, [*position[:axis], k, *position[axis + 1 :]])

    if x.dtype.is_float:
        f.line(f"float sum = {element(AffineIndex())};")
        with f.loop("k", x.shape[axis], start=1) as k:
            f.line(f"sum += {element(k)};")
        return Scalar("sum", Register.FLOAT)
    if fold is prims.Fold.SUM:
        total = _Sum(node, f, unwrapped_bounds(node, f.bounds))
        with f.loop("k", x.shape[axis]) as k:
            total.add(element(k))
        return total.total()
    register, finds_place = f.register_of(x), fold is prims.Fold.ARGMAX
    f.line(f"{register} best = {element(AffineIndex())};")
    if finds_place:
        f.line("int32_t place = 0;")
    with f.loop("k", x.shape[axis], start=1) as k:
        candidate = f.let(register, element(k))
        with f.nested(f"if ({candidate} {'<' if fold is prims.Fold.MIN else '>'} best)"):
            f.line(f"best = {candidate};")
            if finds_place:
                f.line(f"place = {k};")
    return Scalar("place", Register.INT32) if finds_place else Scalar("best", register)


@_ANCHORS.register(ops.Gather)
def _gather(node: Node[ops.Gather], f: CFunction, position: Position) -> Scalar:
    """An index that is out of range takes the nearest end, and so stays inside the arena."""
    (x, indices), axis, shared = node.inputs, node.op.axis, node.op.batch_dims
    after = axis + indices.rank - shared
    chosen = AffineIndex()
    if x.shape[axis] > 1:
        index = f.element(indices, [*position[:shared], *position[axis:after]], "indices")
        chosen = f.index("chosen", f"(int)clamp64({index}, 0, {x.shape[axis] - 1})")
    element = f.element(x, [*position[:axis], chosen, *position[after:]], "table")
    return f.let(f.register_of(x), element)


@_ANCHORS.register(ops.Transpose)
def _transpose(node: Node[ops.Transpose], f: CFunction, position: Position) -> Scalar:
    return f.load(node.input, [position[axis] for axis in np.argsort(node.op.order)])


@_ANCHORS.register(ops.Slice)
def _slice(node: Node[ops.Slice], f: CFunction, position: Position) -> Scalar:
    taken = map(ops.Span.indices, node.op.spans, node.input.shape)
    return f.load(node.input, [i * x.step + x.start for i, x in zip(position, taken, strict=True)])


@_ANCHORS.register(ops.Tile)
def _tile(node: Node[ops.Tile], f: CFunction, position: Position) -> Scalar:
    axes = zip(position, node.input.shape, node.op.repeats, strict=True)
    return f.load(node.input, [i % length if times > 1 else i for i, length, times in axes])


@_ANCHORS.register(ops.Pad)
def _pad(node: Node[ops.Pad], f: CFunction, position: Position) -> Scalar:
    x, fill = node.inputs
    padding = f.load(fill, [AffineIndex()] * fill.rank)
    if not x.type.size:
        return padding
    axes = list(zip(position, node.op.amounts, x.shape, strict=True))
    tests = [f"{i} >= {before}" for i, (before, _), _ in axes if before]
    tests += [f"{i} < {before + length}" for i, (before, after), length in axes if after]
    element = f.element(x, [i - before for i, (before, _), _ in axes])
    return f.let(f.register_of(node.output), f"{' && '.join(tests) or 1} ? {element} : {padding}")


def _concatenate(node: Node[ops.Concat], f: CFunction) -> None:
    axis, start = node.op.axis, 0
    for part in node.inputs:
        if part.type.size:
            with f.over(part.shape) as position:
                moved = [*position[:axis], position[axis] + start, *position[axis + 1 :]]
                f.store(moved, f.element(part, position))
        start += part.shape[axis]


_OPERATIONS = {
    prims.Rescale: 18,
    prims.Interpolate: 10,
    prims.Clip: 4,
    prims.Lookup: 4,
    prims.Convert: 0,
}
"""Roughly how many one-cycle instructions each takes; any other takes one."""


def _cycles(group: Group, timing: Timing) -> int:
    """From the loads, taken branches and other instructions of each loop."""
    window, depth = _trips(group.anchor)
    loads = 2 if is_a(group.anchor, prims.Product) else 1
    innermost = loads * timing.load + timing.branch + 3
    tap = depth * innermost + (timing.branch + 6 if window > 1 else 0)
    return group.result.type.size * (window * tap + epilogue_cycles(group, timing))


def epilogue_cycles(group: Group, timing: Timing, done: Node | None = None) -> int:
    """For one result, with its store and its turn of the loop. One node may be `done` already."""
    nodes = [node for node in group.epilogue if node is not done]
    loads = [x for x in group.epilogue_operands if any(x in node.inputs for node in nodes)]
    cycles = sum(_OPERATIONS.get(type(node.op), 1) for node in nodes) + timing.branch + 2
    return cycles + sum(timing.load for x in loads if x.type.size > 1)


def _trips(anchor: Node | None) -> tuple[int, int]:
    """For each result, the taps of a window and the turns of the innermost loop."""
    if is_a(anchor, prims.Conv, prims.TransposeConv):
        return math.prod(anchor.op.window.kernel), anchor.inputs[1].shape[3]
    if is_a(anchor, prims.DepthwiseConv, prims.WindowReduce):
        return math.prod(anchor.op.window.kernel), 1
    if is_a(anchor, prims.MatMul):
        return 1, anchor.input.shape[2]
    if is_a(anchor, prims.Reduce):
        return 1, anchor.input.shape[anchor.op.axis]
    return 1, int(anchor is not None)
