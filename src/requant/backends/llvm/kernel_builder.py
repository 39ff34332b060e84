"""Building one kernel: its arguments, its constants and its steps.

A value inside it is an `Expr`, whose cheap last operations are deferred in case they cancel. A
zero point or a layout's zero is then added once, or vanishes into a rescale's constants,
and a clamp waits until the lanes are half as wide.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from requant.backends.llvm.buffers import Buffer, BufferView, constant
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernels import (
    F32,
    I16,
    I32,
    I64,
    U8,
    U16,
    Access,
    Element,
    Halo,
    Kernel,
    MainLoop,
    Opcode,
    Step,
    Tiling,
)
from requant.backends.llvm.schedule import KernelCall
from requant.backends.llvm.tiling import width_for
from requant.ir import Array, DType, Shape
from requant.ops import Span
from requant.plan.views import Axis, merge, reach
from requant.prims.bounds import CodeRange


@dataclass(frozen=True)
class _Walked:
    """An argument with an axis for each of the kernel's own, and more for its main loop."""

    view: BufferView
    taps: tuple[Axis, ...]


@dataclass(frozen=True)
class _Packed:
    """An argument whose first axis runs over the blocks, or has length 1 for all of them."""

    view: BufferView
    per_line: bool
    """Whether its second axis runs over the lines."""


@dataclass(frozen=True)
class _LaneConstant:
    step: int
    values: Array
    evens_first: bool


class KernelBuilder:
    """The kernel computes `region` of a tensor of `shape`, whose last axis is the channels.

    A main loop comes with a `tiling`, and a `line_rank` if tiles must not straddle some axes.
    """

    def __init__(self, isa: InstructionSet, shape: Shape, region: Sequence[Span] = ()) -> None:
        self.isa = isa
        self.main_loop: MainLoop | None = None
        self.tiling: Tiling | None = None
        self.line_rank = 0
        self._whole = shape or (1,)
        self._region = tuple(region) or (Span(),) * len(self._whole)
        pairs = zip(self._region, self._whole, strict=True)
        self.shape = tuple(len(span.indices(length)) for span, length in pairs)
        self._halo: Halo | None = None
        self._arguments: list[_Walked | _Packed] = []
        self._constants: list[_LaneConstant] = []
        self._steps: list[Step] = []
        self._known: dict[object, int] = {}

    def cover(self, view: BufferView) -> BufferView:
        """The part of an operand or a result that this kernel meets."""
        return view.broadcast(self._whole).sliced(self._region)

    def walk(self, view: BufferView, taps: Sequence[Axis] = ()) -> int:
        self._arguments.append(_Walked(view, tuple(taps)))
        return len(self._arguments) - 1

    def pack(self, name: str, blocks: Array, *, per_line: bool = False) -> int:
        self._arguments.append(_Packed(constant(name, blocks), per_line))
        return len(self._arguments) - 1

    def fill_halo(self, buffer: Buffer) -> None:
        whole = BufferView.dense(buffer, (1, math.prod(buffer.padded_shape)))
        fill = self.pack("fill", np.full((1, 1), buffer.layout.fill, buffer.layout.element))
        self._arguments.append(_Packed(whole, per_line=False))
        self._halo = Halo(len(self._arguments) - 1, fill, buffer.halo_strips)

    def step(
        self,
        opcode: Opcode,
        element: Element,
        *operands: int,
        argument: int | None = None,
        offset: int = 0,
    ) -> int:
        """The number of a step with this meaning, which is added unless there is one already."""
        step = Step(opcode, element, operands, argument, offset)
        if step not in self._known:
            self._known[step] = len(self._steps)
            self._steps.append(step)
        return self._known[step]

    def literal(self, number: int, element: Element) -> int:
        return self.step(Opcode.LITERAL, element, offset=number)

    def constant(self, values: npt.ArrayLike, element: Element, evens_first: bool = False) -> int:
        """A step that gives one value in every lane, or one for each channel."""
        self._steps.append(Step(Opcode.CONSTANT, element))
        return self._give(len(self._steps) - 1, values, evens_first)

    def added_to_sums(self, sums: int, bias: npt.ArrayLike) -> int:
        """The step `sums` plus a bias. A main loop starts from it, so nothing must have read it."""
        if self._steps[sums].opcode is Opcode.MAIN_LOOP:
            return self._give(sums, bias)
        element = self.element(sums)
        return self.step(Opcode.ADD, element, sums, self.constant(bias, element))

    def _give(self, step: int, values: npt.ArrayLike, evens_first: bool = False) -> int:
        array = np.asarray(values).astype(self.element(step))
        array = array[slice(*self._region[-1])] if array.size > 1 else array.reshape(())
        self._constants.append(_LaneConstant(step, array, evens_first))
        return step

    def element(self, step: int) -> Element:
        return self._steps[step].element

    def note(self, step: int, bounds: CodeRange) -> None:
        self._steps[step] = replace(self._steps[step], proved=bounds)

    def finish(self, layer: str) -> KernelCall:
        split = len(self.shape) - 1 if self.tiling else self._first_channel_axis()
        channels = math.prod(self.shape[split:])
        tiling = self.tiling or Tiling(width_for(channels, self.isa))
        if self._constants:
            self._pack_constants(tiling, channels)
        kernel = Kernel(
            lines=math.prod(self.shape[: self.line_rank]),
            length=math.prod(self.shape[self.line_rank : split]),
            channels=channels,
            tiling=tiling,
            arguments=tuple(self._access(each, split) for each in self._arguments),
            main_loop=self.main_loop,
            steps=tuple(self._steps),
            halo=self._halo,
        )
        return KernelCall(kernel, tuple(each.view for each in self._arguments), layer)

    def _first_channel_axis(self) -> int:
        """As many axes serve as channels as every argument can walk with one stride."""
        split = len(self.shape) - 1
        if any(each.values.size > 1 for each in self._constants):
            return split
        views = [each.view for each in self._arguments if isinstance(each, _Walked)]
        while split and all(len(merge(view.axes[split - 1 :])) <= 1 for view in views):
            split -= 1
        return split

    def _pack_constants(self, tiling: Tiling, channels: int) -> None:
        """Lay the constants side by side, a whole vector of each for each block."""
        vary = any(each.values.size > 1 for each in self._constants)
        lanes = block_channels(tiling, channels if vary else 1)
        columns, offset = [], 0
        for each in sorted(self._constants, key=lambda each: -each.values.itemsize):
            chosen = np.hstack([lanes[:, ::2], lanes[:, 1::2]]) if each.evens_first else lanes
            columns.append(each.values.take(chosen, mode="clip").view(U8))
            step = self._steps[each.step]
            self._steps[each.step] = replace(step, argument=len(self._arguments), offset=offset)
            offset += columns[-1].shape[1]
        self.pack("constants", np.hstack(columns))

    def _access(self, argument: _Walked | _Packed, split: int) -> Access:
        element, axes = argument.view.layout.element, argument.view.axes
        if isinstance(argument, _Packed):
            line_axes = axes[1:2] if argument.per_line else ()
            block_stride = axes[0].stride if axes[0].length > 1 else 0
            return Access(element, reach(axes), line_axes, block_stride=block_stride)
        (channels,) = merge(axes[split:]) or (Axis(1, 0),)
        return Access(
            element,
            reach(axes + argument.taps),
            line_axes=merge(axes[: self.line_rank]),
            axes=merge(axes[self.line_rank : split]),
            channel_stride=channels.stride,
        )


def block_channels(tiling: Tiling, channels: int) -> Array:
    """The channel in each lane of each block. Lanes beyond the last channel repeat it."""
    lanes = np.remainder(tiling.order, tiling.block)
    return np.minimum(np.add.outer(tiling.block_starts(channels), lanes), channels - 1)


@dataclass(frozen=True)
class Expr:
    """clamp(step) * scale + offset, with no wrapping anywhere. A float is just its step."""

    step: int
    bounds: CodeRange
    """Of the whole value."""
    clamp: CodeRange | None = None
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
        bounds = CodeRange(self.bounds.low - high, self.bounds.high - low)
        return replace(self, bounds=bounds, offset=0)

    @property
    def has_offset(self) -> bool:
        return not isinstance(self.offset, int) or self.offset != 0


UNBOUNDED = CodeRange(0, 0)
"""What floats have for bounds, which nothing reads."""


def lanes_for(*bounds: CodeRange) -> Element:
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
    step = _offset(kernel, step, expr)
    kernel.note(step, expr.bounds)
    return step


def materialized(kernel: KernelBuilder, expr: Expr) -> Expr:
    return Expr(materialize(kernel, expr), expr.bounds)


def clamped(kernel: KernelBuilder, expr: Expr, limits: CodeRange) -> Expr:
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


def load(kernel: KernelBuilder, view: BufferView, bounds: CodeRange) -> Expr:
    element = lanes_of(view.layout.element)
    step = kernel.step(Opcode.LOAD, element, argument=kernel.walk(view))
    return Expr(step, bounds, offset=view.layout.zero)


def store(kernel: KernelBuilder, expr: Expr, view: BufferView) -> None:
    element = view.layout.element
    step = narrowed(kernel, expr.plus(-view.layout.zero), element)
    kernel.step(Opcode.STORE, element, step, argument=kernel.walk(view))


def store_planes(kernel: KernelBuilder, planes: Sequence[Expr], view: BufferView) -> None:
    """`view` has one more axis than the kernel, along which the planes lie side by side."""
    element = view.layout.element
    steps = [narrowed(kernel, each.plus(-view.layout.zero), element) for each in planes]
    argument = kernel.walk(view.with_axes(view.axes[:-1]), view.axes[-1:])
    kernel.step(Opcode.STORE, element, *steps, argument=argument)


def narrowed(kernel: KernelBuilder, expr: Expr, element: Element) -> int:
    """The step that gives a value which fits `element`, finished in the narrowest lanes that do."""
    is_plain = kernel.element(expr.step) == I32 and expr.scale == 1 and isinstance(expr.offset, int)
    if is_plain and element.itemsize == 1 and not expr.clamp:
        return _offset(kernel, convert(kernel, expr.step, element), expr)
    if not (is_plain and element.itemsize <= 2 and _gains_by_packing(kernel, expr)):
        return materialize(kernel, expr, lanes_of(element))
    if element.itemsize == 1 and _only_saturates(expr, element):
        return _saturated(kernel, expr, element)
    lanes = U16 if expr.clamp and expr.clamp.low == 0 else I16
    step = _clamp(kernel, kernel.step(Opcode.PACK, lanes, expr.step), expr.clamp)
    return _offset(kernel, step, expr)


def _gains_by_packing(kernel: KernelBuilder, expr: Expr) -> bool:
    is_interleaved = kernel.tiling is not None and kernel.tiling.interleaved
    return bool(expr.clamp or is_interleaved) and expr.without_offset().bounds.fits(DType.INT16)


def _only_saturates(expr: Expr, element: Element) -> bool:
    limits, offset = CodeRange.of_type(DType(element.name)), int(expr.offset)
    return expr.clamp == limits.moved(-offset) and abs(offset) < 2**15


def _saturated(kernel: KernelBuilder, expr: Expr, element: Element) -> int:
    """With the type's own limits as literals, the clamp becomes part of the conversion."""
    limits = np.iinfo(element)
    lanes = U16 if element == U8 and not expr.has_offset else I16
    step = kernel.step(Opcode.PACK, lanes, expr.step)
    if expr.has_offset:
        step = apply(kernel, Opcode.SATURATING_ADD, step, expr.offset)
    step = kernel.step(Opcode.MAXIMUM, lanes, step, kernel.literal(limits.min, lanes))
    return kernel.step(Opcode.MINIMUM, lanes, step, kernel.literal(limits.max, lanes))


def _offset(kernel: KernelBuilder, step: int, expr: Expr) -> int:
    return apply(kernel, Opcode.ADD, step, expr.offset) if expr.has_offset else step


def _clamp(kernel: KernelBuilder, step: int, limits: CodeRange | None) -> int:
    if limits and limits.low > np.iinfo(kernel.element(step)).min:
        step = apply(kernel, Opcode.MAXIMUM, step, limits.low)
    if limits and limits.high < np.iinfo(kernel.element(step)).max:
        step = apply(kernel, Opcode.MINIMUM, step, limits.high)
    return step


def _wrapped(value: int | float | Array) -> int | float | Array:
    """A deferred constant may outgrow int64, though the value that it is part of does not."""
    return (value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else value
