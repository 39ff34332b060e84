"""Functions of two quantized operands."""

import numpy as np

from requant import ops
from requant.ir import DType, Node, Value
from requant.lowering import fixed_point
from requant.lowering.arithmetic import Arithmetic, Precision
from requant.lowering.integers import relate
from requant.lowering.registry import on_codes, require, require_codes
from requant.lowering.scaling import activate, multiplier, scale, to_codes
from requant.lowering.term import Term
from requant.numerics.tables import Real


@on_codes.register(ops.Add, ops.Sub)
def add_or_subtract(node: Node, arithmetic: Arithmetic, a: Term, b: Term) -> Term:
    require_codes(*node.inputs, node.output)
    subtracts = isinstance(node.op, ops.Sub)
    precision = arithmetic.sub_precision if subtracts else np.float64
    headroom = 15 if a.dtype is DType.INT16 else 20
    a, b, common = _align(node, a, b, headroom, precision)
    ratio = common / (2**headroom * precision(node.output.scale))
    codes = scale(a - b if subtracts else a + b, multiplier(ratio), node.output)
    return activate(codes, node.op.activation, node.output)


@on_codes.register(ops.SquaredDifference)
def squared_difference(node: Node, _: Arithmetic, a: Term, b: Term) -> Term:
    require_codes(*node.inputs, node.output, types=(DType.INT8, DType.INT16))
    headroom = 0 if a.dtype is DType.INT16 else 7
    a, b, common = _align(node, a, b, headroom, np.float64)
    difference = a - b
    ratio = common * common / (4**headroom * node.output.scale)
    return scale(difference * difference, multiplier(ratio), node.output)


def _align(
    node: Node, a: Term, b: Term, headroom: int, precision: Precision
) -> tuple[Term, Term, Real]:
    """Both operands in steps of 2**-headroom of a common scale, and that: twice the larger one."""
    left, right = node.inputs
    common = 2 * precision(max(left.scale, right.scale))
    a = _widen(a, left, headroom, precision(left.scale) / common)
    b = _widen(b, right, headroom, precision(right.scale) / common)
    return a, b, common


def _widen(x: Term, source: Value, headroom: int, ratio: float | Real) -> Term:
    """Steps from real zero, times 2**headroom, times `ratio`."""
    steps, by = x.centred(source.zero_point), multiplier(ratio)
    remaining = headroom + 30 - int(by.shift)
    if by.factor == 2**30 and remaining >= 0:
        return steps << remaining  # a power of two that drops no bit
    return scale(steps << headroom, by, reach=2.0 ** (x.dtype.bits + headroom))


@on_codes.register(ops.Mul)
def multiply(node: Node, arithmetic: Arithmetic, a: Term, b: Term) -> Term:
    left, right = node.inputs
    require_codes(left, right, node.output)
    product = a.centred(left.zero_point) * b.centred(right.zero_point)
    ratio = arithmetic.product_precision(left.scale) * right.scale / node.output.scale
    codes = scale(product, multiplier(ratio), node.output, reach=4.0**a.dtype.bits)
    return activate(codes, node.op.activation, node.output)


@on_codes.register(ops.Prelu)
def prelu(node: Node, arithmetic: Arithmetic, x: Term, slopes: Term) -> Term:
    source, slope_source = node.inputs
    output = node.output
    require_codes(source, output)
    require_codes(slope_source, types=[DType.INT8 if x.dtype is DType.INT16 else x.dtype])
    steps = x.centred(source.zero_point)
    product = steps * slopes.centred(slope_source.zero_point)
    input_scale, reach = arithmetic.product_precision(source.scale), 2.0**x.dtype.bits
    kept = scale(steps, multiplier(input_scale / output.scale), output, reach=reach)
    leak = multiplier(input_scale * slope_source.scale / output.scale)
    return kept.where(steps >= 0, scale(product, leak, output, reach=reach * 2**8))


@on_codes.register(ops.Div)
def divide(node: Node, arithmetic: Arithmetic, a: Term, b: Term) -> Term:
    """A product with the divisor's reciprocal. The kernels stop at a divisor of 0; this takes 1."""
    left, right = node.inputs
    require_codes(left, right, node.output)
    dividend, divisor = a.centred(left.zero_point), b.centred(right.zero_point)
    dividend = dividend.where(divisor >= 0, -dividend)
    inverse, zeros = fixed_point.reciprocal(abs(divisor).maximum(1))
    headroom = (dividend ^ (dividend >> 31)).leading_zeros() - 1
    by = multiplier(np.float32(left.scale) / (np.float32(right.scale) * node.output.scale))
    quotient = (dividend << headroom).times_fraction(inverse).times_fraction(by.factor)
    amount = headroom - zeros + by.shift
    require(by.shift >= 2 + a.dtype.bits, "its quotient overflows: the output's scale is too fine")
    steps = fixed_point.shift_ties_away(quotient, amount.minimum(31))
    if arithmetic.narrow:
        steps = steps.unless(amount > 31, 0)
    else:
        steps = steps.unless(amount > 31, (quotient >> amount) + (quotient >> 31) + 1)
    return activate(to_codes(steps, node.output), node.op.activation, node.output)


@on_codes.register(ops.Compare)
def compare(node: Node, _: Arithmetic, a: Term, b: Term) -> Term:
    """The kernels compare real values in 256ths, so closer ones count as equal."""
    left, right = node.inputs
    require_codes(left, right)
    equality = node.op.relation in (ops.Relation.EQUAL, ops.Relation.NOT_EQUAL)
    if a.dtype is not DType.INT16 or equality:
        a, b = _widen(a, left, 8, left.scale), _widen(b, right, 8, right.scale)
    return relate(node.op.relation, a, b)
