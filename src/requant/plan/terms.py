"""Values inside a kernel, whose cheap last operations are put off in case they cancel.

A bias, a zero point or a layout's zero is then added once, or vanishes into a rescale's constants,
and a clamp waits until the lanes are half as wide.
"""

from dataclasses import dataclass, replace

import numpy as np

from requant.ir import Array, DType
from requant.plan.draft import Draft
from requant.plan.kernels import F32, I16, I32, I64, U16, Element, Opcode
from requant.plan.views import View
from requant.prims.bounds import Interval


@dataclass(frozen=True)
class Term:
    """clamp(step) * scale + offset, with no wrapping anywhere. A float is just its step."""

    step: int
    bounds: Interval
    """Of the whole value."""
    clamp: Interval | None = None
    scale: int = 1
    offset: int | Array = 0

    def plus(self, amount: int) -> "Term":
        return replace(self, bounds=self.bounds.moved(amount), offset=self.offset + amount)

    def times(self, factor: int) -> "Term":
        bounds = self.bounds.times(factor)
        return replace(self, bounds=bounds, scale=self.scale * factor, offset=self.offset * factor)

    def without_offset(self) -> "Term":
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


def convert(draft: Draft, step: int, element: Element) -> int:
    return step if draft.element(step) == element else draft.step(Opcode.CONVERT, element, step)


def apply(draft: Draft, opcode: Opcode, step: int, operand: int | float | Array) -> int:
    """A function of a step and a constant."""
    element = draft.element(step)
    return draft.step(opcode, element, step, draft.constant(_wrapped(operand), element))


def settle(draft: Draft, term: Term, element: Element | None = None) -> int:
    """The step that gives the whole value; by default in the narrowest lanes that hold it."""
    step = _clamp(draft, term.step, term.clamp)
    if draft.element(step).kind == "f":
        return convert(draft, step, element or F32)
    step = convert(draft, step, element or lanes_for(term.bounds))
    if term.scale != 1:
        places = max(term.scale.bit_length() - 1, 0)
        if term.scale == 1 << places and places < 8 * draft.element(step).itemsize:
            step = apply(draft, Opcode.SHIFT_LEFT, step, places)
        else:
            step = apply(draft, Opcode.MULTIPLY, step, term.scale)
    if term.has_offset:
        step = apply(draft, Opcode.ADD, step, term.offset)
    draft.note(step, term.bounds)
    return step


def settled(draft: Draft, term: Term) -> Term:
    return Term(settle(draft, term), term.bounds)


def clamped(draft: Draft, term: Term, limits: Interval) -> Term:
    if term.bounds.within(limits):
        return term
    if term.scale != 1 or not isinstance(term.offset, int):
        term = settled(draft, term)
    bounds = term.bounds.clipped(*limits)
    clamp = bounds.moved(-int(term.offset))
    if lanes_for(clamp) != draft.element(term.step) == I32:
        return clamped(draft, Term(settle(draft, term, I64), term.bounds), limits)
    if term.clamp:
        clamp = term.clamp.clipped(*clamp)
    return replace(term, bounds=bounds, clamp=clamp)


def load(draft: Draft, view: View, bounds: Interval) -> Term:
    element = lanes_of(view.layout.element)
    step = draft.step(Opcode.LOAD, element, argument=draft.walk(view))
    return Term(step, bounds, offset=view.layout.zero)


def store(draft: Draft, term: Term, view: View) -> None:
    element = view.layout.element
    term = term.plus(-view.layout.zero)
    if element.itemsize <= 2 and _gains_by_packing(draft, term):
        lanes = U16 if term.clamp and term.clamp.low == 0 else I16
        step = _clamp(draft, draft.step(Opcode.PACK, lanes, term.step), term.clamp)
        step = apply(draft, Opcode.ADD, step, term.offset) if term.has_offset else step
    else:
        step = settle(draft, term, lanes_of(element))
    draft.step(Opcode.STORE, element, step, argument=draft.walk(view))


def _gains_by_packing(draft: Draft, term: Term) -> bool:
    if draft.element(term.step) != I32 or term.scale != 1 or not isinstance(term.offset, int):
        return False
    is_interleaved = draft.tiling is not None and draft.tiling.interleaved
    return bool(term.clamp or is_interleaved) and term.without_offset().bounds.fits(DType.INT16)


def _clamp(draft: Draft, step: int, limits: Interval | None) -> int:
    if limits and limits.low > np.iinfo(draft.element(step)).min:
        step = apply(draft, Opcode.MAXIMUM, step, limits.low)
    if limits and limits.high < np.iinfo(draft.element(step)).max:
        step = apply(draft, Opcode.MINIMUM, step, limits.high)
    return step


def _wrapped(value: int | float | Array) -> int | float | Array:
    """A put-off constant may outgrow int64, though the value that it is part of does not."""
    return (value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else value
