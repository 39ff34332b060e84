"""Operators on plain integers and truth values, and those that treat codes as such."""

import operator
from collections.abc import Callable

from requant import ops
from requant.ir import DType, Node, Op
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.registry import on_anything, on_codes, on_integers, require
from requant.lowering.term import Term

Formula = Callable[[Term, Term], Term]

_ARITHMETIC: dict[type[Op], Formula] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Div: Term.divide,
}

_RELATIONS: dict[ops.Relation, Formula] = {
    ops.Relation.EQUAL: Term.equals,
    ops.Relation.NOT_EQUAL: lambda a, b: a.equals(b) ^ True,
    ops.Relation.LESS: lambda a, b: b > a,
    ops.Relation.LESS_EQUAL: lambda a, b: b >= a,
    ops.Relation.GREATER: operator.gt,
    ops.Relation.GREATER_EQUAL: operator.ge,
}


def widened(x: Term) -> Term:
    return x if x.dtype is DType.INT64 else x.to(DType.INT32)


def relate(relation: ops.Relation, a: Term, b: Term) -> Term:
    return _RELATIONS[relation](widened(a), widened(b))


def _require_integers(*terms: Term, narrowest: int = 8) -> None:
    found = list(dict.fromkeys(term.dtype for term in terms))
    fits = len(found) == 1 and found[0].is_integer and found[0].bits >= narrowest
    require(fits, f"no runtime has a kernel for plain {' with '.join(map(str, found))}")


@on_integers.register(*_ARITHMETIC)
def plain_arithmetic(node: Node[ops.BinaryArithmetic], _: Arithmetic, a: Term, b: Term) -> Term:
    _require_integers(a, b, narrowest=16 if isinstance(node.op, ops.Add | ops.Mul) else 32)
    result = _ARITHMETIC[type(node.op)](widened(a), widened(b)).to(a.dtype)
    return _clamped(result, node.op.activation)


@on_integers.register(ops.Clamp)
def clamp(node: Node[ops.Clamp], _: Arithmetic, x: Term) -> Term:
    _require_integers(x)
    return _clamped(x, node.op)


def _clamped(x: Term, bounds: ops.Clamp) -> Term:
    lowest, highest = x.dtype.lowest, x.dtype.highest
    low, high = (min(max(end, lowest), highest) for end in (bounds.low, bounds.high))
    return x.clip(int(low), int(high))


@on_integers.register(ops.SquaredDifference)
def squared_difference(node: Node, _: Arithmetic, a: Term, b: Term) -> Term:
    _require_integers(a, b, narrowest=32)
    difference = a - b
    return difference * difference


@on_integers.register(ops.Abs)
def absolute(node: Node, _: Arithmetic, x: Term) -> Term:
    _require_integers(x)
    return abs(widened(x)).to(x.dtype)


@on_integers.register(ops.Compare)
def compare(node: Node[ops.Compare], _: Arithmetic, a: Term, b: Term) -> Term:
    require(a.dtype is b.dtype, f"no runtime compares {a.dtype} with {b.dtype}")
    return relate(node.op.relation, a, b)


@on_codes.register(ops.Neg)
@on_integers.register(ops.Neg)
def negate(node: Node, _: Arithmetic, x: Term) -> Term:
    """The kernel negates the codes, whatever the scales and zero points."""
    _require_integers(x)
    return (-widened(x)).to(x.dtype)


@on_anything.register(ops.Minimum, ops.Maximum)
def extreme(node: Node, _: Arithmetic, a: Term, b: Term) -> Term:
    """The kernels compare the codes, whatever the scales and zero points."""
    _require_integers(a, b)
    return a.minimum(b) if isinstance(node.op, ops.Minimum) else a.maximum(b)


@on_anything.register(ops.Cast)
def cast(node: Node[ops.Cast], _: Arithmetic, x: Term) -> Term:
    if node.op.to is DType.BOOL:
        return relate(ops.Relation.NOT_EQUAL, x, x.like(0))
    require(node.op.to is not DType.INT4, "only constants can be int4")
    return x.to(node.op.to)
