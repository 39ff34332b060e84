"""Epilogues in Helium's intrinsics, for four channels at a time in lanes of 32 bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from requant import prims
from requant.backends.c.cores import M55_TIMING, CKernel
from requant.backends.c.cortex.strips import Stripe, filters_and_bias, finish_sum, padded
from requant.backends.c.function import CFunction, Position, is_uniform
from requant.backends.c.portable import epilogue_cycles
from requant.backends.c.source import AffineIndex, literal
from requant.ir import Array, DType, Node, Registry, Value, is_a
from requant.numerics.rounding import Rounding
from requant.plan.fusion import Group
from requant.prims.bounds import Bounds, CodeRange, unwrapped_bounds

LANES = 4

_F = prims.Function
_INTRINSICS = {
    _F.ADD: "vaddq",
    _F.SUBTRACT: "vsubq",
    _F.MULTIPLY: "vmulq",
    _F.MINIMUM: "vminq",
    _F.MAXIMUM: "vmaxq",
}
_OPERATIONS = {prims.Rescale: 6, prims.Clip: 2, prims.Lookup: 4, prims.Convert: 0}
"""Roughly how many vector instructions each takes; any other takes one."""
_CYCLES_PER_OPERATION = 2
_CYCLES_TO_SET_UP = 14


def elementwise_kernel(group: Group, bounds: Bounds) -> CKernel | None:
    shape = group.result.shape
    if not shape or shape[-1] < LANES or not _suits_lanes(group, bounds):
        return None
    vectors = (*shape[:-1], math.ceil(shape[-1] / LANES))

    def write(f: CFunction) -> None:
        with f.over(vectors) as position:
            for line in _Lanes(f, [*position[:-1], position[-1] * LANES]).finish():
                f.line(line)

    return CKernel(write, _cycles(group))


@dataclass(frozen=True)
class Finisher:
    """It takes a routine's `sums`, a block of channels for each pixel, through the epilogue."""

    group: Group
    anchor: Node[prims.WindowProduct]
    bounds: Bounds
    block: int

    def cycles(self, loops: int) -> int:
        if _suits_lanes(self.group, self.bounds):
            return _cycles(self.group) + loops * _CYCLES_TO_SET_UP
        return self.group.result.type.size * (epilogue_cycles(self.group, M55_TIMING) + 3)

    def write(
        self, f: CFunction, at: Stripe, first: AffineIndex, start: AffineIndex, count: AffineIndex
    ) -> None:
        """For `count` pixels from the `first`, and the block of channels from `start`."""
        total, block = self.anchor.output, self.block
        bias = filters_and_bias(self.anchor)[1].astype(np.int32)
        step = LANES if _suits_lanes(self.group, self.bounds) else 1
        size = (
            f"least({block}, {AffineIndex((), len(bias)) - start})" if len(bias) % block else block
        )
        with f.loop("k", block if step == block else size, step=step) as k:
            i = AffineIndex.of("i")
            position, address = at.position(first + i, start + k), f"&sums[{i * block + k}]"
            with_pixels = f.nested(f"for (int i = 0; i < {count}; i++)")
            if step == 1:
                with with_pixels:
                    finish_sum(f, self.anchor, position, address)
                return
            lanes = _Lanes(f, position)
            lanes.known[total] = lanes.apply("vaddq", f"vldrwq_s32({address})", bias, "bias")
            body = lanes.finish()
            with with_pixels:
                for line in body:
                    f.line(line)


def _cycles(group: Group) -> int:
    operations = sum(_OPERATIONS.get(type(node.op), 1) for node in group.epilogue)
    operations += 2 + sum(not x.is_constant for x in group.epilogue_operands)
    *others, channels = group.result.shape
    return math.prod(others) * math.ceil(channels / LANES) * operations * _CYCLES_PER_OPERATION


def _suits_lanes(group: Group, bounds: Bounds) -> bool:
    """Whether codes of int8 come in and go out, and all in between fits the lanes."""
    channels = group.result.shape[-1]

    def can_load(x: Value) -> bool:
        if x not in group.operands:
            return True
        if x.is_constant:
            return x.type.size == 1 or x.shape[-1] == x.type.size
        return x.dtype is DType.INT8 and x.shape[-1:] == (channels,)

    def can_compute(node: Node) -> bool:
        data = node.inputs[:1] if is_a(node, prims.Lookup, prims.Rescale) else node.inputs
        fit = all(x in bounds and bounds[x].fits(DType.INT32) for x in (*data, node.output))
        return fit and all(map(can_load, data)) and _is_exact(node, bounds)

    return group.result.dtype is DType.INT8 and all(map(can_compute, group.epilogue))


def _is_exact(node: Node, bounds: Bounds) -> bool:
    if is_a(node, prims.Rescale):
        multipliers, shifts = (each.array for each in node.inputs[1:])
        shifted = (
            bounds[node.input].moved(-node.op.x_zero).times(2 ** max(31 - int(shifts.min()), 0))
        )
        is_double = node.op.rounding is Rounding.DOUBLE and multipliers.min() >= 0
        return is_double and shifted.fits(DType.INT32) and node.op.to.bits <= 32
    if is_a(node, prims.Lookup):
        return node.input.dtype is node.output.dtype is DType.INT8
    if is_a(node, prims.Combine) and node.op.function not in (*_INTRINSICS, _F.SHIFT_RIGHT):
        return False
    if is_a(node, prims.Combine, prims.Convert, prims.Clip):
        exact = unwrapped_bounds(node, bounds)
        return exact is not None and exact.fits(node.output.dtype) and node.output.dtype.bits <= 32
    return False


class _Lanes:
    """What depends only on the channels is written at once. The rest is kept, for a loop."""

    def __init__(self, f: CFunction, position: Position) -> None:
        self.f, self._position = f, position
        self.known: dict[Value, str] = {}
        self._body: list[str] = []
        channels = f.group.result.shape[-1]
        self._mask = (
            f"vctp32q({AffineIndex((), channels) - position[-1]})" if channels % LANES else None
        )

    def finish(self) -> Sequence[str]:
        group = self.f.group
        for node in group.epilogue:
            rule = _RULES.find(node.op)
            assert rule, node.op
            self.known[node.output] = rule(node, self)
        arguments = f"{self.f.address(group.result, self._position)}, {self[group.result]}"
        if self._mask:
            return [*self._body, f"PREDICATED(vstrbq_p_s32({arguments}, {self._mask}));"]
        return [*self._body, f"vstrbq_s32({arguments});"]

    def __getitem__(self, value: Value) -> str:
        if value.is_constant:
            return self.constant(value.array)
        if value not in self.known:
            address = self.f.address(value, self._position)
            load = f"z_s32({address}, {self._mask})" if self._mask else f"s32({address})"
            self.known[value] = self.let(f"vldrbq_{load}")
        return self.known[value]

    def let(self, expression: str) -> str:
        name = self.f.variable()
        self._body.append(f"const int32x4_t {name} = {expression};")
        return name

    def constant(self, values: Array | int, hint: str = "constant") -> str:
        """One for all channels, or one for each."""
        values, name = np.ravel(values), self.f.variable()
        load = f"vdupq_n_s32({literal(values[0])})"
        if not is_uniform(values):
            is_narrow = CodeRange.around(values.min(), values.max()).fits(DType.INT8)
            table = padded(values.astype(np.int8 if is_narrow else np.int32), LANES)
            address = f"&{self.f.constants.add(hint, table)}[{self._position[-1]}]"
            load = f"vldr{'b' if is_narrow else 'w'}q_s32({address})"
        self.f.line(f"const int32x4_t {name} = {load};")
        return name

    def apply(self, intrinsic: str, x: str, values: Array | int, hint: str = "constant") -> str:
        """A number that all channels share stays in a scalar register, where Helium allows."""
        values = np.ravel(values)
        if not is_uniform(values) or intrinsic in ("vminq", "vmaxq"):
            return self.let(f"{intrinsic}_s32({x}, {self.constant(values, hint)})")
        form = "r" if intrinsic == "vshlq" else "n"
        return self.let(f"{intrinsic}_{form}_s32({x}, {literal(values[0])})")

    def clamp(self, x: str, low: int, high: int) -> str:
        """To a signed type's range it takes no constants, and so none of the eight registers."""
        if low == ~high and high.bit_count() == high.bit_length() > 0:
            spare = 31 - high.bit_length()
            return self.let(f"vshrq_n_s32(vqshlq_n_s32({x}, {spare}), {spare})") if spare else x
        return self.apply("vminq", self.apply("vmaxq", x, low), high)


_RULES: Registry[Callable[..., str]] = Registry()


@_RULES.register(prims.Rescale)
def _rescale(node: Node[prims.Rescale], v: _Lanes) -> str:
    op, x = node.op, v[node.input]
    multipliers, shifts = (each.array.astype(np.int64) for each in node.inputs[1:])
    if op.x_zero:
        x = v.apply("vsubq", x, op.x_zero)
    if shifts.min() < 31:
        x = v.apply("vshlq", x, np.maximum(31 - shifts, 0), "shifts")
    x = v.apply("vqrdmulhq", x, multipliers, "multipliers")
    if shifts.max() > 31:
        amounts = v.constant(np.minimum(31 - shifts, 0), "shifts")
        if op.zero > op.to.lowest:  # VRSHL takes ties up, so what is negative first loses 1
            marked = x if shifts.min() > 31 else f"vandq_s32({x}, {amounts})"
            x = v.let(f"vqaddq_s32({x}, vshrq_n_s32({marked}, 31))")
        x = v.let(f"vrshlq_s32({x}, {amounts})")
    return v.clamp(v.apply("vqaddq", x, op.zero) if op.zero else x, op.to.lowest, op.to.highest)


@_RULES.register(prims.Clip)
def _clip(node: Node[prims.Clip], v: _Lanes) -> str:
    return v.clamp(v[node.input], node.op.low, node.op.high)


@_RULES.register(prims.Convert)
def _convert(node: Node, v: _Lanes) -> str:
    return v[node.input]


@_RULES.register(prims.Lookup)
def _lookup(node: Node, v: _Lanes) -> str:
    """Lanes past the last channel hold anything, so the index is kept to a byte."""
    table = v.f.constants.add("table", np.roll(node.inputs[1].array, 128))
    index = f"vreinterpretq_u32_s32(vandq_s32({v[node.input]}, {v.constant(255)}))"
    return v.let(f"vldrbq_gather_offset_s32({table}, {index})")


@_RULES.register(prims.Combine)
def _combine(node: Node[prims.Combine], v: _Lanes) -> str:
    function, (a, b) = node.op.function, node.inputs
    if function is _F.SHIFT_RIGHT:
        if b.is_constant:
            return v.apply("vshlq", v[a], -b.array.astype(np.int32))
        return v.let(f"vshlq_s32({v[a]}, vnegq_s32({v[b]}))")
    if b.is_constant:
        return v.apply(_INTRINSICS[function], v[a], b.array)
    return v.let(f"{_INTRINSICS[function]}_s32({v[a]}, {v[b]})")
