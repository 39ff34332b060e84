"""TOSA's elementwise operators take few types, and broadcast only between equal ranks."""

import numpy as np

from requant import prims
from requant.ir import DType, Node, Value, rewrite
from requant.lowering.term import Term
from requant.prims import Fold, Function
from requant.targets.tosa.legalize.rules import SHIFTS, formula, recentre

_MOST_HEADROOM = 21  # RESCALE takes 9-bit differences only with a shift of 9 or more
_LOGICAL = (Function.AND, Function.OR, Function.XOR)


@formula
def equalize_ranks(node: Node, *operands: Term) -> Term:
    rank = node.output.rank
    x, *others = (each.reshape((1,) * (rank - len(each.shape)) + each.shape) for each in operands)
    return x.apply(node.op, *others)


def needs_int32(node: Node[prims.Combine]) -> bool:
    native = _LOGICAL if node.input.dtype is DType.BOOL else _LOGICAL + SHIFTS
    return node.input.dtype.bits < 32 and node.op.function not in native


@formula
def combine_in_int32(node: Node[prims.Combine], a: Term, b: Term) -> Term:
    return a.to(DType.INT32).apply(node.op, b.to(DType.INT32)).to(node.output.dtype)


@formula
def clip_int32_by_extremes(node: Node[prims.Clip], x: Term) -> Term:
    x = x.maximum(node.op.low) if node.op.low > x.dtype.lowest else x
    return x.minimum(node.op.high) if node.op.high < x.dtype.highest else x


@rewrite(prims.Convert)
@formula
def drop_idle_conversions(node: Node[prims.Convert], x: Term) -> Term | None:
    return x if x.dtype is node.op.to else None


@formula
def convert_by_rescale(node: Node[prims.Convert], x: Term) -> Term:
    return recentre(x, DType.INT32).to(node.op.to)


@formula
def sum_in_int32(node: Node, x: Term) -> Term:
    return x.to(DType.INT32).apply(node.op).to(x.dtype)


@formula
def argmax_of_matches(node: Node[prims.Reduce], x: Term) -> Term:
    return x.equals(x.reduce(Fold.MAX, node.op.axis)).to(DType.INT8).apply(node.op)


@rewrite(prims.Rescale)
@formula
def drop_rescales_by_one(node: Node[prims.Rescale], x: Term, *_: Term) -> Term | None:
    op = node.op
    multipliers, shifts = (value.array for value in node.inputs[1:])
    same = (op.to, op.zero, node.output.type) == (x.dtype, op.x_zero, node.input.type)
    return x if same and np.all(np.ldexp(multipliers.astype(np.float64), -shifts) == 1) else None


def _with_number(node: Node | None, function: Function) -> tuple[Value, int] | None:
    """The operands of `node`, if it combines a tensor with one constant by `function`."""
    if node is None or node.op != prims.Combine(function):
        return None
    x, other = node.inputs
    is_number = other.is_constant and other.type.size == 1 and x.shape == node.output.shape
    return (x, other.array.item()) if is_number else None


@rewrite(prims.Combine)
@formula
def widen_by_one_rescale(node: Node, x: Term, _: Term) -> Term | None:
    """Widening, centring and shifting int8 codes is one RESCALE, where it would be three steps."""
    if not (shifted := _with_number(node, Function.SHIFT_LEFT)):
        return None
    centred, left = shifted
    wide, offset = _with_number(centred.producer, Function.ADD) or (centred, 0)
    match wide.producer:
        case Node(op=prims.Convert(to=DType.INT32), inputs=(codes,)) if codes.dtype is DType.INT8:
            if 0 <= left <= _MOST_HEADROOM and -128 <= -offset <= 127:
                return recentre(Term(x.builder, codes), DType.INT32, x_zero=-offset, left=left)
    return None
