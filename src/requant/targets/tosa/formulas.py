"""How cures for primitives are written: as formulas over terms."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate

from requant import ops, prims
from requant.ir import DType, Node, Rewriter, Value
from requant.ir.graph import OpT
from requant.ir.rewrite import Rewrite
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding
from requant.prims import Function

SHIFTS = (Function.SHIFT_LEFT, Function.SHIFT_RIGHT, Function.ROUNDING_SHIFT_RIGHT)

Formula = Callable[Concatenate[Node[OpT], ...], Term | None]
"""It takes the node and a term for each operand. It gives the same codes, or None to pass."""


def formula(function: Formula[OpT]) -> Rewrite[OpT]:
    @wraps(function)
    def apply(node: Node[OpT], b: Rewriter) -> Value | None:
        found = function(node, *(Term(b, value) for value in node.inputs))
        return None if found is None else standing_for(node.output, found.value(), b)

    return apply


def standing_for(old: Value, new: Value, b: Rewriter) -> Value:
    """`new`, with the scale of `old`. A value that has another already is copied."""
    if new.type != old.type:
        new = new if b.is_fresh(new) else b.add(ops.Reshape(new.shape), new)
        new = b.relabel(new, type=old.type)
    return new


def recentre(x: Term, to: DType, *, x_zero: int = 0, zero: int = 0, left: int = 0) -> Term:
    """A rescale by 2**left. It is TOSA's only way to take in unsigned codes or 48-bit sums."""
    bits = 14 if x.dtype is DType.INT64 else 30
    return x.apply(
        prims.Rescale(Rounding.SINGLE, to, x_zero, zero),
        x.constant(2**bits, DType.INT16 if x.dtype is DType.INT64 else DType.INT32),
        x.constant(bits - left, DType.INT32),
    )


def concatenate(parts: list[Term], axis: int) -> Term:
    return parts[0].apply(ops.Concat(axis), *parts[1:]) if len(parts) > 1 else parts[0]
