"""Functions of one operand in fixed point. On 8 bits, all but the ReLUs become one lookup."""

import math
from collections.abc import Callable

import numpy as np

from requant import ops
from requant.ir import DType, Node
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.fixed_point import inverse_sqrt, shift_ties_away
from requant.lowering.registry import EIGHT_BITS, on_codes, require, require_codes
from requant.lowering.scaling import activate, checked, multiplier, scale, to_codes
from requant.lowering.tabulated import rsqrt_by_table
from requant.lowering.term import Term
from requant.numerics.rounding import Multiplier, to_short_multiplier
from requant.support import diagnostics


def _of_steps(node: Node, x: Term, formula: Callable[[Term], Term]) -> Term:
    """A formula that takes steps from real zero: tabulated for 8 bits, and computed for 16."""

    def of_codes(codes: Term) -> Term:
        return formula(codes.centred(node.input.zero_point))

    return x.tabulate(of_codes) if x.dtype in EIGHT_BITS else of_codes(x)


def _ratio(node: Node, slope: float = 1.0) -> Multiplier:
    return multiplier(node.input.scale * float(np.float32(slope)), node.output.scale)


@on_codes.register(ops.Clamp)
def clamp(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    source, output = node.input, node.output
    require_codes(source, output)
    if source.quantization == output.quantization:
        return activate(x, node.op, output)
    if node.op == ops.RELU6 and not arithmetic.relu6_rescales:
        diagnostics.warn(
            f"{node.layer}: TFLite Micro's RELU6 ignores that its output has another scale than its"
            " input, and gives wrong values. Quantize the model with --target tflite-micro."
        )
        return activate(x, node.op, source)
    return activate(scale(x, _ratio(node), output, x_zero=source.zero_point), node.op, output)


@on_codes.register(ops.LeakyRelu)
def leaky_relu(node: Node, _: Arithmetic, x: Term) -> Term:
    require_codes(node.input, node.output)
    reach, slope = 2.0**x.dtype.bits, node.op.slope

    def formula(steps: Term) -> Term:
        kept = scale(steps, _ratio(node), reach=reach)
        leaked = scale(steps, _ratio(node, abs(slope)), reach=reach)
        return to_codes(kept.where(steps >= 0, -leaked if slope < 0 else leaked), node.output)

    return _of_steps(node, x, formula)


@on_codes.register(ops.Abs)
def absolute(node: Node, _: Arithmetic, x: Term) -> Term:
    require_codes(node.input, node.output)
    by, reach = _ratio(node), 2.0**x.dtype.bits
    return _of_steps(node, x, lambda steps: scale(abs(steps), by, node.output, reach=reach))


@on_codes.register(ops.HardSwish)
def hard_swish(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    """x times a gate that rises from 0 at -3 to 1 at 3, in 16-bit fixed point."""
    require_codes(node.input, node.output, types=EIGHT_BITS)
    fine_scale = arithmetic.hard_swish_precision(node.input.scale) / 128
    to_output = to_short_multiplier(checked(fine_scale / node.output.scale, limit=1))
    to_gate = to_short_multiplier(checked(fine_scale / (3 / 32768), limit=2**15))
    require(15 <= to_output.shift <= 30, "its output's scale is too far from its input's")

    def formula(steps: Term) -> Term:
        fine = steps << 7
        gate = (_scale_int16(fine, to_gate) + 2**15) >> 1
        product = (gate * (fine * to_output.factor).shift_ties_up(15)).divide(2**15)
        return to_codes(shift_ties_away(product, int(to_output.shift) - 15), node.output)

    return _of_steps(node, x, formula)


def _scale_int16(x: Term, by: Multiplier) -> Term:
    """A product that saturates to int16. One bit of a left shift waits until after it."""
    left = 15 - int(by.shift)
    if left <= 0:
        return shift_ties_away((x * by.factor).shift_ties_up(15), -left)
    x = (x << (left - 1)).clip(-32768, 32767)
    return ((x * by.factor).shift_ties_up(15) << 1).clip(-32768, 32767)


@on_codes.register(ops.Rsqrt)
def rsqrt(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    """Zero gives the highest code. So do negative values here, at which the kernels stop."""
    source, output = node.input, node.output
    require_codes(source, output)
    if x.dtype is DType.INT16 and arithmetic.rsqrt_by_table:
        return rsqrt_by_table(node, arithmetic, x)
    extra = 20  # fraction bits between the two multiplications
    by = multiplier(1, math.sqrt(source.scale) * output.scale)
    require(by.shift + extra <= 62, "its output's scale is too coarse for any result")

    def formula(steps: Term) -> Term:
        factor, shift = inverse_sqrt(steps)
        root = (steps.like(1) << (extra - shift)).times_fraction(factor)
        codes = scale(root, Multiplier(by.factor, by.shift + extra), output)
        return codes.where(steps > 0, output.dtype.highest)

    return _of_steps(node, x, formula)
