"""The steps of each elementwise primitive, in the narrowest lanes that its bounds allow."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Node, Registry, Value
from requant.plan.draft import KernelBuilder
from requant.plan.kernels import F32, F64, I8, I32, I64, U8, Opcode
from requant.plan.rescaling import rescale, round_to
from requant.plan.terms import (
    UNBOUNDED,
    Expr,
    apply,
    clamped,
    convert,
    lanes_for,
    lanes_of,
    load,
    materialize,
    materialized,
)
from requant.plan.workspace import Scheduler
from requant.prims import Function
from requant.prims.bounds import Interval, unwrapped_bounds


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


_RULES: Registry[Callable[[Node, Epilogue], Expr]] = Registry()


@_RULES.register(prims.Rescale)
def _rescale(node: Node, epilogue: Epilogue) -> Expr:
    floor, graph = node.output.dtype.lowest, epilogue.scheduler.graph
    match graph.users[node.output]:
        case (Node(op=prims.Clip(low=low)),) if node.output not in epilogue.scheduler.results:
            floor = low
    return rescale(epilogue.kernel, node, epilogue.expr(node.input), floor)


@_RULES.register(prims.Clip)
def _clip(node: Node, epilogue: Epilogue) -> Expr:
    return clamped(epilogue.kernel, epilogue.expr(node.input), Interval(node.op.low, node.op.high))


@_RULES.register(prims.Lookup)
def _lookup(node: Node, epilogue: Epilogue) -> Expr:
    x, table = node.inputs
    index = materialize(epilogue.kernel, epilogue.expr(x).plus(-x.dtype.lowest), I32)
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
    return round_to(kernel, convert(kernel, number, F64), Interval.of_type(to))


def wrap(kernel: KernelBuilder, step: int, to: DType) -> Expr:
    if to is DType.BOOL:
        is_zero = kernel.step(Opcode.EQUAL, I32, step, kernel.constant(0, kernel.element(step)))
        step = apply(kernel, Opcode.XOR, is_zero, 1)
    else:
        step = convert(kernel, convert(kernel, step, to.numpy), lanes_of(to.numpy))
    return Expr(step, Interval.of_type(DType(to.numpy.name)))


_SHIFTS = (Function.SHIFT_LEFT, Function.SHIFT_RIGHT, Function.ROUNDING_SHIFT_RIGHT)


@_RULES.register(prims.Combine)
def _combine(node: Node, epilogue: Epilogue) -> Expr:
    kernel, dtype = epilogue.kernel, node.input.dtype
    function: Function = node.op.function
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
        return wrap(kernel, _compute(node, epilogue, Interval.of_type(dtype)), dtype)
    return _defer(node, epilogue) or Expr(_compute(node, epilogue, bounds), bounds)


def _defer(node: Node, epilogue: Epilogue) -> Expr | None:
    """The result as a change to an operand's term, where the other operand is one number."""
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


def _compute(node: Node, epilogue: Epilogue, bounds: Interval) -> int:
    kernel, function, dtype = epilogue.kernel, node.op.function, node.input.dtype
    left, right = map(epilogue.expr, node.inputs)
    proved = [bounds, *map(epilogue.scheduler.bounds_of, node.inputs)]
    lanes = lanes_for(Interval.of_type(dtype)) if function in _SHIFTS else lanes_for(*proved)
    a, b = materialize(kernel, left, lanes), materialize(kernel, right, lanes)
    if function in _SHIFTS and not right.bounds.within(Interval(0, dtype.bits - 1)):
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
