"""What the planners of cores have in common."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from requant.backends.llvm.isa import InstructionSet
from requant.ir import Array, Node, Registry, Shape
from requant.numerics.windows import Pair, Window
from requant.plan.draft import KernelBuilder
from requant.plan.kernels import Axis, Element, MainLoop, Opcode
from requant.plan.terms import Expr, lanes_for, materialize
from requant.plan.views import Layout, View
from requant.plan.workspace import Scheduler
from requant.prims.bounds import Interval

Piece = tuple[KernelBuilder, Expr]
"""A kernel that computes all or part of a node's result, and that result within it."""

MAIN_LOOPS: Registry[Callable[[Node, Scheduler], Iterator[Piece]]] = Registry()

LAYOUTS: Registry[Callable[[Node, InstructionSet], Layout | None]] = Registry()
"""How a node needs to find its first operand, if that matters to it."""


def set_main_loop(kernel: KernelBuilder, main_loop: MainLoop, element: Element) -> int:
    kernel.main_loop = main_loop
    return kernel.step(Opcode.MAIN_LOOP, element)


def slide(data: View, window: Window, shape: Shape) -> tuple[View, tuple[Axis, Axis]]:
    """The corner of the window for each pixel of a result of `shape`, and the window's axes."""
    (top, _), (left, _) = window.padding
    return corners(data, (-top, -left), window.stride, shape), taps(data, window)


def corners(data: View, first: Pair, stride: Pair, shape: Shape) -> View:
    (_, picture), rows, columns, channels = data.axes
    pixels = Axis(shape[1], rows.stride * stride[0]), Axis(shape[2], columns.stride * stride[1])
    moved = first[0] * rows.stride + first[1] * columns.stride
    return data.with_axes((Axis(shape[0], picture), *pixels, channels), moved)


def taps(data: View, window: Window) -> tuple[Axis, Axis]:
    (height, width), (down, across) = window.kernel, window.dilation
    return Axis(height, data.axes[1].stride * down), Axis(width, data.axes[2].stride * across)


def biased(kernel: KernelBuilder, sums: int, bias: int | Array, bounds: Interval) -> Expr:
    """The term for sums plus a bias, which is put off unless the addition may wrap."""
    expr = Expr(sums, bounds, offset=bias)
    if lanes_for(expr.without_offset().bounds).itemsize <= kernel.element(sums).itemsize:
        return expr
    return replace(expr, step=materialize(kernel, expr), offset=0)
