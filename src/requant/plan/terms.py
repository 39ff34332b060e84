"""Values inside a kernel, whose cheap last operations are put off in case they cancel.

A bias, a zero point or a layout's zero is then added once, or vanishes into a rescale's constants,
and a clamp waits until the lanes are half as wide.
"""

from dataclasses import dataclass, replace

import numpy as np

from requant.ir import Array, DType
from requant.plan.draft import KernelBuilder
from requant.plan.kernels import F32, I16, I32, I64, U16, Element, Opcode
from requant.plan.views import View
from requant.prims.bounds import Interval


@dataclass(frozen=True)
class Expr:
    """clamp(step) * scale + offset, with no wrapping anywhere. A float is just its step."""

    step: int
    bounds: Interval
    """Of the whole value."""
    clamp: Interval | None = None
    scale: int = 1
    offset: int | Array = 0

    def plus(self, amount: int) -> "Expr":
        return replace(self, bounds=self.bounds.moved(amount), offset=self.offset + amount)

    def times(self, factor: int) -> "Expr":
        bounds = self.bounds.times(factor)
        return replace(self, bounds=bounds, scale=self.scale * factor, offset=self.offset * factor)

    def without_offset(self) -> "Expr":
        if isinstance(self.offset, int):
            return self.plus(-self.offset)
        low, high = int(self.offset.min()), int(self.offset.max())
        bounds = Interval(self.bounds.low - high, self.bounds.high - low)
        return replace(self, bounds=bounds, offset=0)

    @property
    def has_offset(self) -> bool:
        return not isinstance(self.offset, int) or self.offset != 0


UNBOUNDED = Interval(0, 0)
"""What floats have for bounds, which nothing reads."""


def lanes_for(*bounds: Interval) -> Element:
    """The narrowest lanes that arithmetic is done in."""
    return I32 if all(each.fits(DType.INT32) for each in bounds) else I64


def lanes_of(element: Element) -> Element:
    """The lanes that hold any stored `element`."""
    return F32 if element.kind == "f" else I64 if element == I64 else I32


def convert(kernel: KernelBuilder, step: int, element: Element) -> int:
    return step if kernel.element(step) == element else kernel.step(Opcode.CONVERT, element, step)


def apply(kernel: KernelBuilder, opcode: Opcode, step: int, operand: int | float | Array) -> int:
    """A function of a step and a constant."""
    element = kernel.element(step)
    return kernel.step(opcode, element, step, kernel.constant(_wrapped(operand), element))


def materialize(kernel: KernelBuilder, expr: Expr, element: Element | None = None) -> int:
    """The step that gives the whole value; by default in the narrowest lanes that hold it."""
    step = _clamp(kernel, expr.step, expr.clamp)
    if kernel.element(step).kind == "f":
        return convert(kernel, step, element or F32)
    step = convert(kernel, step, element or lanes_for(expr.bounds))
    if expr.scale != 1:
        places = max(expr.scale.bit_length() - 1, 0)
        if expr.scale == 1 << places and places < 8 * kernel.element(step).itemsize:
            step = apply(kernel, Opcode.SHIFT_LEFT, step, places)
        else:
            step = apply(kernel, Opcode.MULTIPLY, step, expr.scale)
    if expr.has_offset:
        step = apply(kernel, Opcode.ADD, step, expr.offset)
    kernel.note(step, expr.bounds)
    return step


def materialized(kernel: KernelBuilder, expr: Expr) -> Expr:
    return Expr(materialize(kernel, expr), expr.bounds)


def clamped(kernel: KernelBuilder, expr: Expr, limits: Interval) -> Expr:
    if expr.bounds.within(limits):
        return expr
    if expr.scale != 1 or not isinstance(expr.offset, int):
        expr = materialized(kernel, expr)
    bounds = expr.bounds.clipped(*limits)
    clamp = bounds.moved(-int(expr.offset))
    if lanes_for(clamp) != kernel.element(expr.step) == I32:
        return clamped(kernel, Expr(materialize(kernel, expr, I64), expr.bounds), limits)
    if expr.clamp:
        clamp = expr.clamp.clipped(*clamp)
    return replace(expr, bounds=bounds, clamp=clamp)


def load(kernel: KernelBuilder, view: View, bounds: Interval) -> Expr:
    element = lanes_of(view.layout.element)
    step = kernel.step(Opcode.LOAD, element, argument=kernel.walk(view))
    return Expr(step, bounds, offset=view.layout.zero)


def store(kernel: KernelBuilder, expr: Expr, view: View) -> None:
    element = view.layout.element
    expr = expr.plus(-view.layout.zero)
    if element.itemsize <= 2 and _gains_by_packing(kernel, expr):
        lanes = U16 if expr.clamp and expr.clamp.low == 0 else I16
        step = _clamp(kernel, kernel.step(Opcode.PACK, lanes, expr.step), expr.clamp)
        step = apply(kernel, Opcode.ADD, step, expr.offset) if expr.has_offset else step
    else:
        step = materialize(kernel, expr, lanes_of(element))
    kernel.step(Opcode.STORE, element, step, argument=kernel.walk(view))


def _gains_by_packing(kernel: KernelBuilder, expr: Expr) -> bool:
    if kernel.element(expr.step) != I32 or expr.scale != 1 or not isinstance(expr.offset, int):
        return False
    is_interleaved = kernel.tiling is not None and kernel.tiling.interleaved
    return bool(expr.clamp or is_interleaved) and expr.without_offset().bounds.fits(DType.INT16)


def _clamp(kernel: KernelBuilder, step: int, limits: Interval | None) -> int:
    if limits and limits.low > np.iinfo(kernel.element(step)).min:
        step = apply(kernel, Opcode.MAXIMUM, step, limits.low)
    if limits and limits.high < np.iinfo(kernel.element(step)).max:
        step = apply(kernel, Opcode.MINIMUM, step, limits.high)
    return step


def _wrapped(value: int | float | Array) -> int | float | Array:
    """A put-off constant may outgrow int64, though the value that it is part of does not."""
    return (value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else value
