"""TFLite Micro's arithmetic within what TOSA has: no float, 64-bit step or 65,536-entry table."""

from dataclasses import replace

from requant import ops
from requant.ir import DType, Node, Registry
from requant.lowering.arithmetic import Arithmetic, Override
from requant.lowering.arithmetics.tflite_micro import COMPUTED_SIGMOIDS, TFLITE_MICRO
from requant.lowering.binary import aligned_sum, unshifted_quotient
from requant.lowering.fixed_point import shift_ties_away
from requant.lowering.linear import rescale_in_fixed_point
from requant.lowering.pointwise import int16_table, interpolate, tabulate_every_code
from requant.lowering.scaling import activate, scale, to_codes
from requant.lowering.term import Term
from requant.numerics.tables import RealFunction


def _rescale(node: Node, sums: Term, reach: float) -> Term:
    return rescale_in_fixed_point(node, sums, reach, wraps_wide_sums=False)


def _tabulate(node: Node, x: Term, function: RealFunction) -> Term:
    if x.dtype is DType.INT16:
        return interpolate(x, int16_table(node, function)).to(x.dtype)
    return tabulate_every_code(node, x, function)


_overrides: Registry[Override] = Registry()


@_overrides.register(ops.Add, ops.Sub)
def _add_or_subtract(node: Node[ops.Add | ops.Sub], _: Arithmetic, a: Term, b: Term) -> Term:
    """The output's scale may be finer than TFLite's kernels allow."""
    total, by = aligned_sum(node, a, b)
    return activate(scale(total, by, node.output), node.op.activation, node.output)


@_overrides.register(ops.Div)
def _divide(node: Node[ops.Div], _: Arithmetic, a: Term, b: Term) -> Term:
    """A quotient too small for the shift is 0, where TFLite's kernels give an arbitrary code."""
    quotient, amount = unshifted_quotient(node, a, b)
    steps = shift_ties_away(quotient, amount.clip(0, 31)).unless(amount > 31, 0)
    return activate(to_codes(steps, node.output), node.op.activation, node.output)


_LIKE_LITERT = Arithmetic(
    "tosa", _rescale, _tabulate, activate, overrides=(_overrides, COMPUTED_SIGMOIDS)
)


def _fallback(node: Node, _: bool) -> Arithmetic | None:
    return None if TFLITE_MICRO.for_node(node) is TFLITE_MICRO else _LIKE_LITERT


TOSA = replace(
    _LIKE_LITERT, overrides=(*_LIKE_LITERT.overrides, *TFLITE_MICRO.overrides), fallback=_fallback
)
