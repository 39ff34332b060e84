"""Functions of two quantized operands."""

from requant import ops
from requant.ir import DType, Node, Value
from requant.lowering.arithmetic import Arithmetic, Machine
from requant.lowering.fixed_point import reciprocal, shift_ties_away
from requant.lowering.integers import relate
from requant.lowering.registry import on_codes, require, require_codes
from requant.lowering.scaling import activate, multiplier, scale, to_codes
from requant.lowering.term import Term
from requant.numerics.rounding import Multiplier


@on_codes.register(ops.Add, ops.Sub)
def add_or_subtract(node: Node[ops.Add | ops.Sub], _: Arithmetic, a: Term, b: Term) -> Term:
    return rescaled_sum(node, *aligned_sum(node, a, b))


def rescaled_sum(node: Node[ops.Add | ops.Sub], total: Term, by: Multiplier) -> Term:
    finest = f"2**-{sum_headroom(node) - 1}"
    require(by.shift >= 31, f"its output's scale must be over {finest} of its operands'")
    return activate(scale(total, by, node.output), node.op.activation, node.output)


def aligned_sum(node: Node, a: Term, b: Term) -> tuple[Term, Multiplier]:
    """The sum or difference in a fine unit, and what takes that to the output's scale."""
    require_codes(*node.inputs, node.output)
    a, b, unit = _align(node, a, b, sum_headroom(node))
    return a - b if isinstance(node.op, ops.Sub) else a + b, multiplier(unit, node.output.scale)


def sum_headroom(node: Node) -> int:
    return 15 if node.input.dtype is DType.INT16 else 20


@on_codes.register(ops.SquaredDifference)
def squared_difference(node: Node, _: Arithmetic, a: Term, b: Term) -> Term:
    require_codes(*node.inputs, node.output, types=(DType.INT8, DType.INT16))
    a, b, unit = _align(node, a, b, headroom=0 if a.dtype is DType.INT16 else 7)
    difference = a - b
    return scale(difference * difference, multiplier(unit * unit, node.output.scale), node.output)


def _align(node: Node, a: Term, b: Term, headroom: int) -> tuple[Term, Term, float]:
    """Both operands in one unit, and that unit: twice the larger scale, over 2**headroom."""
    left, right = node.inputs
    common = 2 * max(left.scale, right.scale)
    a, b = _widen(a, left, headroom, common), _widen(b, right, headroom, common)
    return a, b, common / 2**headroom


def _widen(x: Term, source: Value, headroom: int, unit: float) -> Term:
    """Real values in `unit`, with `headroom` fraction bits."""
    steps, by = x.centred(source.zero_point), multiplier(source.scale, unit)
    remaining = headroom + 30 - int(by.shift)
    if by.factor == 2**30 and remaining >= 0:
        return steps << remaining  # a power of two that drops no bit
    return scale(steps << headroom, by, reach=2.0 ** (x.dtype.bits + headroom))


@on_codes.register(ops.Mul)
def multiply(node: Node[ops.Mul], _: Arithmetic, a: Term, b: Term) -> Term:
    left, right = node.inputs
    require_codes(left, right, node.output)
    product = a.centred(left.zero_point) * b.centred(right.zero_point)
    by = multiplier(left.scale * right.scale, node.output.scale)
    codes = scale(product, by, node.output, reach=4.0**a.dtype.bits)
    return activate(codes, node.op.activation, node.output)


@on_codes.register(ops.Prelu)
def prelu(node: Node, _: Arithmetic, x: Term, slopes: Term) -> Term:
    source, slope_source = node.inputs
    output = node.output
    require_codes(source, output)
    require_codes(slope_source, types=[DType.INT8 if x.dtype is DType.INT16 else x.dtype])
    steps = x.centred(source.zero_point)
    product = steps * slopes.centred(slope_source.zero_point)
    reach = 2.0**x.dtype.bits
    kept = scale(steps, multiplier(source.scale, output.scale), output, reach=reach)
    leak = multiplier(source.scale * slope_source.scale, output.scale)
    return kept.where(steps >= 0, scale(product, leak, output, reach=reach * 2**8))


@on_codes.register(ops.Div)
def divide(node: Node[ops.Div], arithmetic: Arithmetic, a: Term, b: Term) -> Term:
    quotient, amount = unshifted_quotient(node, a, b)
    # The kernels shift by any amount at all. This is what x86-64 makes of one outside 0..31.
    garbled = (quotient >> amount) + (quotient >> 31) + 1
    steps = shift_ties_away(quotient, amount & 31).unless((amount & 32) > 0, garbled)
    if arithmetic.machine is Machine.WINDOWS:  # there a long shift leaves nothing, as it should
        steps = steps.unless(amount > 31, 0)
    return activate(to_codes(steps, node.output), node.op.activation, node.output)


def unshifted_quotient(node: Node, a: Term, b: Term) -> tuple[Term, Term]:
    """A product with the divisor's reciprocal, and the right shift that takes it to steps.

    The kernels stop at a divisor of 0; this takes 1.
    """
    left, right = node.inputs
    require_codes(left, right, node.output)
    dividend, divisor = a.centred(left.zero_point), b.centred(right.zero_point)
    dividend = dividend.where(divisor >= 0, -dividend)
    inverse, zeros = reciprocal(abs(divisor).maximum(1))
    headroom = (dividend ^ (dividend >> 31)).leading_zeros() - 1
    by = multiplier(left.scale, right.scale * node.output.scale)
    quotient = (dividend << headroom).times_fraction(inverse).times_fraction(by.factor)
    return quotient, headroom - zeros + by.shift


@on_codes.register(ops.Compare)
def compare(node: Node[ops.Compare], _: Arithmetic, a: Term, b: Term) -> Term:
    """The kernels compare real values in 256ths, so closer ones count as equal."""
    left, right = node.inputs
    require_codes(left, right)
    equality = node.op.relation in (ops.Relation.EQUAL, ops.Relation.NOT_EQUAL)
    if a.dtype is not DType.INT16 or equality:
        require(max(left.scale, right.scale) < 1, "the kernels compare only at scales under 1")
        a, b = _widen(a, left, 8, unit=1), _widen(b, right, 8, unit=1)
    return relate(node.op.relation, a, b)
