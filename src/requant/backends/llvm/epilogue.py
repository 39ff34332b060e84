"""The steps of each elementwise primitive, in the narrowest lanes that its bounds allow."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from requant import ops, prims
from requant.backends.llvm.kernel_builder import (
    UNBOUNDED,
    Expr,
    KernelBuilder,
    apply,
    clamped,
    convert,
    lanes_for,
    lanes_of,
    load,
    materialize,
    materialized,
    narrowed,
)
from requant.backends.llvm.kernels import F32, F64, I8, I32, I64, U8, Opcode
from requant.backends.llvm.scheduler import Scheduler
from requant.ir import Array, DType, Node, Registry, Value
from requant.numerics.rounding import Rounding
from requant.prims import Function
from requant.prims.bounds import CodeRange, unwrapped_bounds


class Epilogue:
    """Adds the primitives of a group to its kernel, one after another."""

    def __init__(self, kernel: KernelBuilder, scheduler: Scheduler) -> None:
        self.kernel, self.scheduler = kernel, scheduler
        self.exprs: dict[Value, Expr] = {}

    def add(self, node: Node) -> None:
        rule = _RULES.find(node.op)
        assert rule is not None, node.op
        self.exprs[node.output] = rule(node, self)

    def expr(self, value: Value) -> Expr:
        if value not in self.exprs:
            bounds = self.scheduler.bounds_of(value)
            if value.is_constant and value.array.size == 1:
                lanes = F32 if value.dtype.is_float else lanes_for(bounds)
                self.exprs[value] = Expr(self.kernel.constant(value.array, lanes), bounds)
            else:
                view = self.kernel.cover(self.scheduler.view(value))
                self.exprs[value] = load(self.kernel, view, bounds)
        elif self.exprs[value].clamp and len(self.scheduler.graph.users[value]) > 1:
            self.exprs[value] = materialized(self.kernel, self.exprs[value])  # once for all
        return self.exprs[value]

    def result(self, node: Node, step: int) -> Expr:
        return Expr(step, self.scheduler.bounds_of(node.output))


_RULES: Registry[Callable[[Node[Any], Epilogue], Expr]] = Registry()


@_RULES.register(prims.Rescale)
def _rescale(node: Node[prims.Rescale], epilogue: Epilogue) -> Expr:
    floor, graph = node.output.dtype.lowest, epilogue.scheduler.graph
    match graph.users[node.output]:
        case (Node(op=prims.Clip(low=low)),) if node.output not in epilogue.scheduler.results:
            floor = low
    return _requantize(epilogue.kernel, node, epilogue.expr(node.input), floor)


@_RULES.register(prims.Clip)
def _clip(node: Node[prims.Clip], epilogue: Epilogue) -> Expr:
    return clamped(epilogue.kernel, epilogue.expr(node.input), CodeRange(node.op.low, node.op.high))


@_RULES.register(prims.Lookup)
def _lookup(node: Node, epilogue: Epilogue) -> Expr:
    x, table = node.inputs
    unsigned = np.dtype(f"uint{x.dtype.bits}")
    index = narrowed(epilogue.kernel, epilogue.expr(x).plus(-x.dtype.lowest), unsigned)
    return epilogue.result(node, _look_up(epilogue.kernel, table.array, index))


@_RULES.register(prims.Interpolate)
def _interpolate(node: Node, epilogue: Epilogue) -> Expr:
    kernel, entries = epilogue.kernel, node.inputs[1].array.astype(np.int32)
    x = materialize(kernel, epilogue.expr(node.input).plus(2**15), I32)
    index, fraction = apply(kernel, Opcode.SHIFT_RIGHT, x, 7), apply(kernel, Opcode.AND, x, 127)
    base = _look_up(kernel, entries[:-1] * 128, index)
    rise = kernel.step(Opcode.MULTIPLY, I32, _look_up(kernel, np.diff(entries), index), fraction)
    return epilogue.result(node, kernel.step(Opcode.ADD, I32, base, rise))


def _look_up(kernel: KernelBuilder, table: Array, index: int) -> int:
    element = lanes_of(table.dtype)
    held = table if table.dtype in (I8, U8) else table.astype(element)
    argument = kernel.pack("table", held[None])
    return kernel.step(Opcode.LOOKUP, element, index, argument=argument)


@_RULES.register(prims.LeadingZeros)
def _leading_zeros(node: Node, epilogue: Epilogue) -> Expr:
    x = materialize(epilogue.kernel, epilogue.expr(node.input), I32)
    return epilogue.result(node, epilogue.kernel.step(Opcode.LEADING_ZEROS, I32, x))


@_RULES.register(prims.MultiplyAdd)
def _multiply_add(node: Node, epilogue: Epilogue) -> Expr:
    kernel = epilogue.kernel
    a, b, c = (convert(kernel, epilogue.expr(value).step, F64) for value in node.inputs)
    total = kernel.step(Opcode.ADD, F64, kernel.step(Opcode.MULTIPLY, F64, a, b), c)
    return epilogue.result(node, convert(kernel, total, F32))


@_RULES.register(ops.Select)
def _select(node: Node, epilogue: Epilogue) -> Expr:
    kernel, (*choices, condition) = epilogue.kernel, map(epilogue.expr, node.inputs)
    lanes = F32 if node.output.dtype.is_float else lanes_for(*(each.bounds for each in choices))
    operands = [materialize(kernel, each, lanes) for each in choices]
    return epilogue.result(
        node, kernel.step(Opcode.SELECT, lanes, *operands, materialize(kernel, condition))
    )


@_RULES.register(prims.Convert)
def _convert(node: Node, epilogue: Epilogue) -> Expr:
    kernel, x, to = epilogue.kernel, epilogue.expr(node.input), node.output.dtype
    if to.is_float:
        return Expr(
            convert(kernel, convert(kernel, materialize(kernel, x), to.numpy), F32), UNBOUNDED
        )
    if not node.input.dtype.is_float:
        return x if x.bounds.fits(to) else wrap(kernel, materialize(kernel, x), to)
    if to is DType.BOOL:
        return wrap(kernel, x.step, to)
    is_number = kernel.step(Opcode.EQUAL, I32, x.step, x.step)
    number = kernel.step(Opcode.SELECT, F32, x.step, kernel.constant(0, F32), is_number)
    return _round_to(kernel, convert(kernel, number, F64), CodeRange.of_type(to))


def wrap(kernel: KernelBuilder, step: int, to: DType) -> Expr:
    if to is DType.BOOL:
        is_zero = kernel.step(Opcode.EQUAL, I32, step, kernel.constant(0, kernel.element(step)))
        step = apply(kernel, Opcode.XOR, is_zero, 1)
    else:
        step = convert(kernel, convert(kernel, step, to.numpy), lanes_of(to.numpy))
    return Expr(step, CodeRange.of_type(DType(to.numpy.name)))


_SHIFTS = (Function.SHIFT_LEFT, Function.SHIFT_RIGHT, Function.ROUNDING_SHIFT_RIGHT)


@_RULES.register(prims.Combine)
def _combine(node: Node[prims.Combine], epilogue: Epilogue) -> Expr:
    kernel, dtype = epilogue.kernel, node.input.dtype
    function = node.op.function
    if dtype.is_float:
        a, b = (epilogue.expr(value).step for value in node.inputs)
        lanes = I32 if function.is_comparison else F32
        return epilogue.result(node, kernel.step(Opcode[function.name], lanes, a, b))
    if function.is_comparison:
        left, right = map(epilogue.expr, node.inputs)
        lanes = lanes_for(left.bounds, right.bounds)
        a, b = materialize(kernel, left, lanes), materialize(kernel, right, lanes)
        return epilogue.result(node, kernel.step(Opcode[function.name], I32, a, b))
    bounds = unwrapped_bounds(node, epilogue.scheduler.bounds)
    if bounds is None or not bounds.fits(dtype):
        return wrap(kernel, _compute(node, epilogue, CodeRange.of_type(dtype)), dtype)
    deferred = _defer(node, epilogue) or _sum(node, epilogue, bounds)
    return deferred or Expr(_compute(node, epilogue, bounds), bounds)


def _defer(node: Node[prims.Combine], epilogue: Epilogue) -> Expr | None:
    """The result as a change to an operand's `Expr`, where the other operand is one number."""
    a, b = node.inputs
    if not (b.is_constant and b.array.size == 1):
        return None
    expr, number = epilogue.expr(a), int(b.array.item())
    if not isinstance(expr.offset, int):
        expr = materialized(epilogue.kernel, expr)
    expr = replace(expr, bounds=expr.bounds.clipped(*epilogue.scheduler.bounds_of(a)))
    match node.op.function:
        case Function.ADD:
            return expr.plus(number)
        case Function.SUBTRACT:
            return expr.plus(-number)
        case Function.MULTIPLY:
            return expr.times(number)
        case Function.SHIFT_LEFT:
            return expr.times(1 << number)
    return None


def _sum(node: Node[prims.Combine], epilogue: Epilogue, bounds: CodeRange) -> Expr | None:
    """An addition whose operands' offsets stay deferred, to be added as one."""
    if node.op.function is not Function.ADD:
        return None
    left, right = map(epilogue.expr, node.inputs)
    if not (isinstance(left.offset, int) and isinstance(right.offset, int)):
        return None
    offset, terms = left.offset + right.offset, (left.without_offset(), right.without_offset())
    if lanes_for(bounds, bounds.moved(-offset), *(each.bounds for each in terms)) != I32:
        return None
    steps = [materialize(epilogue.kernel, each, I32) for each in terms]
    return Expr(epilogue.kernel.step(Opcode.ADD, I32, *steps), bounds, offset=offset)


def _compute(node: Node[prims.Combine], epilogue: Epilogue, bounds: CodeRange) -> int:
    kernel, function, dtype = epilogue.kernel, node.op.function, node.input.dtype
    left, right = map(epilogue.expr, node.inputs)
    proved = [bounds, *map(epilogue.scheduler.bounds_of, node.inputs)]
    lanes = lanes_for(CodeRange.of_type(dtype)) if function in _SHIFTS else lanes_for(*proved)
    a, b = materialize(kernel, left, lanes), materialize(kernel, right, lanes)
    if function in _SHIFTS and not right.bounds.within(CodeRange(0, dtype.bits - 1)):
        b = apply(kernel, Opcode.AND, b, dtype.bits - 1)
    if function is Function.HIGH_MULTIPLY:
        product = kernel.step(
            Opcode.MULTIPLY, I64, convert(kernel, a, I64), convert(kernel, b, I64)
        )
        high = apply(kernel, Opcode.SHIFT_RIGHT, apply(kernel, Opcode.ADD, product, 2**30), 31)
        return convert(kernel, high, lanes)
    if function is Function.ROUNDING_SHIFT_RIGHT:
        # The last bit to be shifted out is the one that doubling `a` would have kept.
        doubled = kernel.step(Opcode.ADD, lanes, a, a)
        half = apply(kernel, Opcode.AND, kernel.step(Opcode.SHIFT_RIGHT, lanes, doubled, b), 1)
        return kernel.step(Opcode.ADD, lanes, kernel.step(Opcode.SHIFT_RIGHT, lanes, a, b), half)
    return kernel.step(Opcode[function.name], lanes, a, b)


_FLOAT_LIMIT = 2**62
_ROUNDABLE = 2**22
_CONVERTIBLE = 2**30  # with room to spare in an int32, for the errors of float32


def _requantize(kernel: KernelBuilder, node: Node[prims.Rescale], x: Expr, floor: int) -> Expr:
    """The cheapest form that the constants and bounds allow.

    `floor` is the least code that matters: a clamp raises all those below it.
    """
    op = node.op
    multipliers, shifts = (operand.array.astype(np.int64) for operand in node.inputs[1:])
    x = x.plus(-op.x_zero)
    limits = CodeRange.of_type(op.to)
    if op.rounding.is_float:
        ratios = np.ldexp(multipliers.astype(np.float64), -shifts.astype(np.int32))
        in_float = _in_float32 if op.rounding is Rounding.FLOAT32 else _in_float64
        return in_float(kernel, x, ratios, limits.moved(-op.zero)).plus(op.zero)
    twice = (shifts > 31) & (op.rounding is not Rounding.SINGLE)
    # Ties away differ from ties up only below zero, where a ReLU hides it.
    leans = twice & (op.rounding is Rounding.DOUBLE and floor < op.zero and x.bounds.low < 0)
    result = (
        _exactly(x, multipliers, shifts)
        or _in_high_halves(kernel, x, multipliers, shifts, twice, leans)
        or _in_full(kernel, x, multipliers, shifts, twice, leans)
    )
    return clamped(kernel, result.plus(op.zero), limits)


def _in_float32(kernel: KernelBuilder, x: Expr, ratios: Array, limits: CodeRange) -> Expr:
    assert limits.magnitude < _ROUNDABLE
    scaled = apply(kernel, Opcode.MULTIPLY, convert(kernel, materialize(kernel, x), F32), ratios)
    most = int(x.bounds.magnitude * np.abs(ratios).max()) + 2
    if most >= _CONVERTIBLE:
        most = limits.magnitude
        scaled = apply(kernel, Opcode.MAXIMUM, scaled, float(-most))
        scaled = apply(kernel, Opcode.MINIMUM, scaled, float(most))
    most = most if most < _ROUNDABLE else _CONVERTIBLE
    rounded = Expr(kernel.step(Opcode.ROUND_TO_EVEN, I32, scaled), CodeRange(-most, most))
    return clamped(kernel, rounded, limits)


def _in_float64(kernel: KernelBuilder, x: Expr, ratios: Array, limits: CodeRange) -> Expr:
    real = convert(kernel, materialize(kernel, x), F64)
    return _round_to(kernel, apply(kernel, Opcode.MULTIPLY, real, ratios), limits)


def _round_to(kernel: KernelBuilder, step: int, limits: CodeRange) -> Expr:
    """The nearest integer within `limits` to a float64."""
    limits = limits.clipped(-_FLOAT_LIMIT, _FLOAT_LIMIT)
    step = apply(kernel, Opcode.MAXIMUM, step, float(limits.low))
    step = apply(kernel, Opcode.MINIMUM, step, float(limits.high))
    return Expr(kernel.step(Opcode.ROUND, lanes_for(limits), step), limits)


def _exactly(x: Expr, multipliers: Array, shifts: Array) -> Expr | None:
    """Where the shift drops only zeros, nothing is left to round, nor yet to compute."""
    if multipliers.size > 1 or not isinstance(x.offset, int):
        return None
    product, shift = x.times(multipliers.item()), shifts.item()
    if (product.scale | int(product.offset)) % 2**shift or not product.bounds.fits(DType.INT64):
        return None
    bounds = CodeRange(*(end >> shift for end in product.bounds))
    return replace(x, bounds=bounds, scale=product.scale >> shift, offset=product.offset >> shift)


def _in_high_halves(
    kernel: KernelBuilder, x: Expr, multipliers: Array, shifts: Array, twice: Array, leans: Array
) -> Expr | None:
    """With a shift of 32 or more, only the high half of each product matters.

    A smaller shift is made up to 32 by raising the multiplier as far as it goes, and then x.
    """
    if multipliers.min() < 0 or multipliers.max() >= 2**31:
        return None
    lacking = np.maximum(32 - shifts, 0)
    raised = np.minimum(lacking, 31 - np.frexp(multipliers)[1])
    lifts = lacking - raised
    if not x.times(1 << int(lifts.max())).bounds.fits(DType.INT32):
        return None
    bounds = _rounded_bounds(x.bounds, multipliers, shifts)
    multipliers, shifts = multipliers << raised, shifts + lacking
    nudges = _nudges(shifts, twice)
    if not leans.any() and not lifts.any() and x.without_offset().bounds.fits(DType.INT32):
        nudges, x = nudges + x.offset * multipliers, x.without_offset()
    step = materialize(kernel, x, I32)
    if lifts.any():
        step = apply(kernel, Opcode.SHIFT_LEFT, step, lifts)
    operands = [multipliers, nudges, *([leans * 2**31] if leans.any() else [])]
    constants = (kernel.constant(each, I64, evens_first=True) for each in operands)
    high = kernel.step(Opcode.MULTIPLY_HIGH, I32, step, *constants)
    return Expr(apply(kernel, Opcode.SHIFT_RIGHT, high, shifts - 32), bounds)


def _in_full(
    kernel: KernelBuilder, x: Expr, multipliers: Array, shifts: Array, twice: Array, leans: Array
) -> Expr:
    """`numerics.rounding.rescale`, step for step."""
    wide = convert(kernel, materialize(kernel, x), I64)
    product = apply(kernel, Opcode.MULTIPLY, wide, multipliers)
    total = apply(kernel, Opcode.ADD, product, _nudges(shifts, twice))
    if leans.any():
        signs = apply(kernel, Opcode.SHIFT_RIGHT, product, 63)
        lean = apply(kernel, Opcode.AND, signs, leans * 2**31)
        total = kernel.step(Opcode.SUBTRACT, I64, total, lean)
    wraps = x.bounds.magnitude * int(np.abs(multipliers).max()) >= 2**62
    limit = 2 ** (63 - int(shifts.min()))
    bounds = CodeRange(-limit, limit) if wraps else _rounded_bounds(x.bounds, multipliers, shifts)
    step = apply(kernel, Opcode.SHIFT_RIGHT, total, shifts)
    return Expr(convert(kernel, step, lanes_for(bounds)), bounds)


def _nudges(shifts: Array, twice: Array) -> Array:
    """A half for the whole shift, and one for the first 31 bits where those are rounded too."""
    return np.asarray((1 << (shifts - 1)) + twice * 2**30)


def _rounded_bounds(x: CodeRange, multipliers: Array, shifts: Array) -> CodeRange:
    """Wide enough for any rounding, and for the error of the floats that work it out."""
    ratio = float(np.ldexp(np.abs(multipliers), -shifts.astype(np.int32)).max())
    magnitude = int(x.magnitude * ratio * (1 + 2**-40)) + 2
    return CodeRange(-magnitude, magnitude)
