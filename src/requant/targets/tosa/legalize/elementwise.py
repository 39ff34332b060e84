"""TOSA's elementwise operators take few types, and broadcast only between equal ranks."""

import numpy as np

from requant import ops, prims
from requant.ir import DType, Node, Value
from requant.lowering.term import Term
from requant.prims import Fold, Function
from requant.targets.tosa.legalize.rules import SHIFTS, legalization, recentre

_MOST_HEADROOM = 21  # RESCALE takes 9-bit differences only with a shift of 9 or more
_LOGICAL = (Function.AND, Function.OR, Function.XOR)


@legalization(prims.Combine, ops.Select)
def equalize_ranks(node: Node, *operands: Term) -> Term | None:
    rank = node.output.rank
    if all(len(each.shape) == rank for each in operands):
        return None
    x, *others = (each.reshape((1,) * (rank - len(each.shape)) + each.shape) for each in operands)
    return x.apply(node.op, *others)


@legalization(prims.Combine)
def combine_in_int32(node: Node, a: Term, b: Term) -> Term | None:
    native = _LOGICAL if a.dtype is DType.BOOL else _LOGICAL + SHIFTS
    if a.dtype.bits >= 32 or node.op.function in native:
        return None
    return a.to(DType.INT32).apply(node.op, b.to(DType.INT32)).to(node.output.dtype)


@legalization(prims.Clip)
def clip_int32_by_extremes(node: Node, x: Term) -> Term | None:
    if x.dtype is not DType.INT32:
        return None
    x = x.maximum(node.op.low) if node.op.low > x.dtype.lowest else x
    return x.minimum(node.op.high) if node.op.high < x.dtype.highest else x


@legalization(prims.Convert)
def convert_without_cast(node: Node, x: Term) -> Term | None:
    if x.dtype is node.op.to:
        return x
    is_sum = node.input.producer and isinstance(node.input.producer.op, prims.Product)
    return recentre(x, DType.INT32).to(node.op.to) if is_sum and x.dtype is DType.INT64 else None


@legalization(prims.Reduce)
def reduce_in_a_fitting_type(node: Node, x: Term) -> Term | None:
    op: prims.Reduce = node.op
    if op.fold is Fold.SUM and x.dtype.bits < 32:
        return x.to(DType.INT32).apply(op).to(x.dtype)
    if op.fold is Fold.ARGMAX and x.dtype is DType.INT32:
        return x.equals(x.reduce(Fold.MAX, op.axis)).to(DType.INT8).apply(op)
    return None


@legalization(prims.Rescale)
def drop_rescales_by_one(node: Node, x: Term, *_: Term) -> Term | None:
    op: prims.Rescale = node.op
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


@legalization(prims.Combine)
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


RULES = (
    widen_by_one_rescale,
    equalize_ranks,
    combine_in_int32,
    clip_int32_by_extremes,
    convert_without_cast,
    reduce_in_a_fitting_type,
    drop_rescales_by_one,
)
