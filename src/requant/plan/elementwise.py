"""The steps of each elementwise primitive, in the narrowest lanes that its bounds allow."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Node, Registry, Value
from requant.plan import terms
from requant.plan.draft import Draft
from requant.plan.kernels import F32, F64, I8, I32, I64, U8, Opcode
from requant.plan.rescaling import rescale, round_to
from requant.plan.terms import UNBOUNDED, Term, apply, convert, lanes_for, settle
from requant.plan.workspace import Workspace
from requant.prims import Function
from requant.prims.bounds import Interval, unwrapped_bounds


class Chain:
    """Adds the primitives of a group to its kernel, one after another."""

    def __init__(self, draft: Draft, workspace: Workspace) -> None:
        self.draft, self.workspace = draft, workspace
        self.terms: dict[Value, Term] = {}

    def add(self, node: Node) -> None:
        rule = _RULES.find(node.op)
        assert rule is not None, node.op
        self.terms[node.output] = rule(node, self)

    def term(self, value: Value) -> Term:
        if value not in self.terms:
            bounds = self.workspace.bounds_of(value)
            if value.is_constant and value.array.size == 1:
                lanes = F32 if value.dtype.is_float else lanes_for(bounds)
                self.terms[value] = Term(self.draft.constant(value.array, lanes), bounds)
            else:
                view = self.draft.cover(self.workspace.view(value))
                self.terms[value] = terms.load(self.draft, view, bounds)
        elif self.terms[value].clamp and len(self.workspace.graph.users[value]) > 1:
            self.terms[value] = terms.settled(self.draft, self.terms[value])  # once for all
        return self.terms[value]

    def result(self, node: Node, step: int) -> Term:
        return Term(step, self.workspace.bounds_of(node.output))


_RULES: Registry[Callable[[Node, Chain], Term]] = Registry()


@_RULES.register(prims.Rescale)
def _rescale(node: Node, chain: Chain) -> Term:
    floor, graph = node.output.dtype.lowest, chain.workspace.graph
    match graph.users[node.output]:
        case (Node(op=prims.Clip(low=low)),) if node.output not in chain.workspace.results:
            floor = low
    return rescale(chain.draft, node, chain.term(node.input), floor)


@_RULES.register(prims.Clip)
def _clip(node: Node, chain: Chain) -> Term:
    return terms.clamped(chain.draft, chain.term(node.input), Interval(node.op.low, node.op.high))


@_RULES.register(prims.Lookup)
def _lookup(node: Node, chain: Chain) -> Term:
    x, table = node.inputs
    index = settle(chain.draft, chain.term(x).plus(-x.dtype.lowest), I32)
    return chain.result(node, _look_up(chain.draft, table.array, index))


@_RULES.register(prims.Interpolate)
def _interpolate(node: Node, chain: Chain) -> Term:
    draft, entries = chain.draft, node.inputs[1].array.astype(np.int32)
    x = settle(draft, chain.term(node.input).plus(2**15), I32)
    index, fraction = apply(draft, Opcode.SHIFT_RIGHT, x, 7), apply(draft, Opcode.AND, x, 127)
    base = _look_up(draft, entries[:-1] * 128, index)
    rise = draft.step(Opcode.MULTIPLY, I32, _look_up(draft, np.diff(entries), index), fraction)
    return chain.result(node, draft.step(Opcode.ADD, I32, base, rise))


def _look_up(draft: Draft, table: Array, index: int) -> int:
    element = terms.lanes_of(table.dtype)
    held = table if table.dtype in (I8, U8) else table.astype(element)
    argument = draft.pack("table", held[None])
    return draft.step(Opcode.LOOKUP, element, index, argument=argument)


@_RULES.register(prims.LeadingZeros)
def _leading_zeros(node: Node, chain: Chain) -> Term:
    x = settle(chain.draft, chain.term(node.input), I32)
    return chain.result(node, chain.draft.step(Opcode.LEADING_ZEROS, I32, x))


@_RULES.register(ops.Select)
def _select(node: Node, chain: Chain) -> Term:
    draft, (*choices, condition) = chain.draft, map(chain.term, node.inputs)
    lanes = F32 if node.output.dtype.is_float else lanes_for(*(each.bounds for each in choices))
    operands = [settle(draft, each, lanes) for each in choices]
    return chain.result(node, draft.step(Opcode.SELECT, lanes, *operands, settle(draft, condition)))


@_RULES.register(prims.Convert)
def _convert(node: Node, chain: Chain) -> Term:
    draft, x, to = chain.draft, chain.term(node.input), node.output.dtype
    if to.is_float:
        return Term(convert(draft, convert(draft, settle(draft, x), to.numpy), F32), UNBOUNDED)
    if not node.input.dtype.is_float:
        return x if x.bounds.fits(to) else wrap(draft, settle(draft, x), to)
    if to is DType.BOOL:
        return wrap(draft, x.step, to)
    is_number = draft.step(Opcode.EQUAL, I32, x.step, x.step)
    number = draft.step(Opcode.SELECT, F32, x.step, draft.constant(0, F32), is_number)
    return round_to(draft, convert(draft, number, F64), Interval.of_type(to))


def wrap(draft: Draft, step: int, to: DType) -> Term:
    if to is DType.BOOL:
        is_zero = draft.step(Opcode.EQUAL, I32, step, draft.constant(0, draft.element(step)))
        step = apply(draft, Opcode.XOR, is_zero, 1)
    else:
        step = convert(draft, convert(draft, step, to.numpy), terms.lanes_of(to.numpy))
    return Term(step, Interval.of_type(DType(to.numpy.name)))


_SHIFTS = (Function.SHIFT_LEFT, Function.SHIFT_RIGHT, Function.ROUNDING_SHIFT_RIGHT)


@_RULES.register(prims.Combine)
def _combine(node: Node, chain: Chain) -> Term:
    draft, dtype = chain.draft, node.input.dtype
    function: Function = node.op.function
    if dtype.is_float:
        a, b = (chain.term(value).step for value in node.inputs)
        lanes = I32 if function.is_comparison else F32
        return chain.result(node, draft.step(Opcode[function.name], lanes, a, b))
    if function.is_comparison:
        left, right = map(chain.term, node.inputs)
        lanes = lanes_for(left.bounds, right.bounds)
        a, b = settle(draft, left, lanes), settle(draft, right, lanes)
        return chain.result(node, draft.step(Opcode[function.name], I32, a, b))
    bounds = unwrapped_bounds(node, chain.workspace.bounds)
    if bounds is None or not bounds.fits(dtype):
        return wrap(draft, _compute(node, chain, Interval.of_type(dtype)), dtype)
    return _put_off(node, chain) or Term(_compute(node, chain, bounds), bounds)


def _put_off(node: Node, chain: Chain) -> Term | None:
    """The result as a change to an operand's term, where the other operand is one number."""
    a, b = node.inputs
    if not (b.is_constant and b.array.size == 1):
        return None
    term, number = chain.term(a), int(b.array.item())
    if not isinstance(term.offset, int):
        term = terms.settled(chain.draft, term)
    term = replace(term, bounds=term.bounds.clipped(*chain.workspace.bounds_of(a)))
    match node.op.function:
        case Function.ADD:
            return term.plus(number)
        case Function.SUBTRACT:
            return term.plus(-number)
        case Function.MULTIPLY:
            return term.times(number)
        case Function.SHIFT_LEFT:
            return term.times(1 << number)
    return None


def _compute(node: Node, chain: Chain, bounds: Interval) -> int:
    draft, function, dtype = chain.draft, node.op.function, node.input.dtype
    left, right = map(chain.term, node.inputs)
    proved = [bounds, *map(chain.workspace.bounds_of, node.inputs)]
    lanes = lanes_for(Interval.of_type(dtype)) if function in _SHIFTS else lanes_for(*proved)
    a, b = settle(draft, left, lanes), settle(draft, right, lanes)
    if function in _SHIFTS and not right.bounds.within(Interval(0, dtype.bits - 1)):
        b = apply(draft, Opcode.AND, b, dtype.bits - 1)
    if function is Function.HIGH_MULTIPLY:
        product = draft.step(Opcode.MULTIPLY, I64, convert(draft, a, I64), convert(draft, b, I64))
        high = apply(draft, Opcode.SHIFT_RIGHT, apply(draft, Opcode.ADD, product, 2**30), 31)
        return convert(draft, high, lanes)
    if function is Function.ROUNDING_SHIFT_RIGHT:
        # The last bit to be shifted out is the one that doubling `a` would have kept.
        doubled = draft.step(Opcode.ADD, lanes, a, a)
        half = apply(draft, Opcode.AND, draft.step(Opcode.SHIFT_RIGHT, lanes, doubled, b), 1)
        return draft.step(Opcode.ADD, lanes, draft.step(Opcode.SHIFT_RIGHT, lanes, a, b), half)
    return draft.step(Opcode[function.name], lanes, a, b)
