"""One kernel in the making: its arguments, its constants and its steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from requant.backends.llvm.isa import InstructionSet
from requant.ir import Array, Shape
from requant.ops import Span
from requant.plan.kernels import (
    U8,
    Access,
    Axis,
    Element,
    Kernel,
    MainLoop,
    Opcode,
    Step,
    Tiling,
)
from requant.plan.program import Call
from requant.plan.tiles import width_for
from requant.plan.views import View, constant, merge, reach
from requant.prims.bounds import Interval


@dataclass(frozen=True)
class _Walked:
    """An argument with an axis for each of the kernel's own, and more that its core runs over."""

    view: View
    taps: tuple[Axis, ...]


@dataclass(frozen=True)
class _Packed:
    """An argument whose first axis runs over the blocks, or has length 1 for all of them."""

    view: View
    per_line: bool
    """Whether its second axis runs over the lines."""


@dataclass(frozen=True)
class _Constant:
    step: int
    values: Array
    evens_first: bool


class KernelBuilder:
    """The kernel computes `region` of a tensor of `shape`, whose last axis is the channels.

    Whoever adds a core also sets `tiling`, and `line_rank` if tiles must not straddle some axes.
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
        self._arguments: list[_Walked | _Packed] = []
        self._constants: list[_Constant] = []
        self._steps: list[Step] = []
        self._known: dict[object, int] = {}

    def cover(self, view: View) -> View:
        """The part of an operand or a result that this kernel meets."""
        return view.broadcast(self._whole).sliced(self._region)

    def walk(self, view: View, taps: Sequence[Axis] = ()) -> int:
        self._arguments.append(_Walked(view, tuple(taps)))
        return len(self._arguments) - 1

    def pack(self, name: str, blocks: Array, *, per_line: bool = False) -> int:
        self._arguments.append(_Packed(constant(name, blocks), per_line))
        return len(self._arguments) - 1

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
        array = np.asarray(values).astype(element)
        array = array[slice(*self._region[-1])] if array.size > 1 else array.reshape(())
        self._constants.append(_Constant(len(self._steps), array, evens_first))
        self._steps.append(Step(Opcode.CONSTANT, element))
        return len(self._steps) - 1

    def element(self, step: int) -> Element:
        return self._steps[step].element

    def note(self, step: int, bounds: Interval) -> None:
        self._steps[step] = replace(self._steps[step], proved=bounds)

    def finish(self, layer: str) -> Call:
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
        )
        return Call(kernel, tuple(each.view for each in self._arguments), layer)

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
