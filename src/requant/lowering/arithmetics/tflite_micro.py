"""TFLite Micro's portable kernels, and LiteRT's reference ones where Micro has none."""

from functools import partial

import numpy as np

from requant import ops
from requant.ir import DType, Node, Registry
from requant.lowering import fixed_point
from requant.lowering.arithmetic import Arithmetic, Fault, Override
from requant.lowering.arithmetics.litert_reference import LITERT_REFERENCE
from requant.lowering.linear import rescale_in_fixed_point
from requant.lowering.movement import overrun_fault
from requant.lowering.pointwise import (
    gated_product,
    rsqrt_by_newton,
    sigmoid_int16,
    tabulate_every_code,
)
from requant.lowering.recurrent import micro_lstm
from requant.lowering.reduction import softmax_int16
from requant.lowering.registry import EIGHT_BITS, require, require_codes, require_fixed_output
from requant.lowering.scaling import activate
from requant.lowering.term import Term
from requant.numerics import tables
from requant.numerics.rounding import to_multiplier
from requant.support import diagnostics

_overrides: Registry[Override] = Registry()
_overrides.register(ops.Lstm)(micro_lstm)


@_overrides.register(ops.Clamp)
def _relu6(node: Node[ops.Clamp], _: Arithmetic, x: Term) -> Term | None:
    source, output = node.input, node.output
    require_codes(source, output)
    if node.op != ops.RELU6 or source.quantization == output.quantization:
        return None
    diagnostics.warn(
        f"{node.layer}: TFLite Micro's RELU6 ignores that its output has another scale than its"
        " input, and gives wrong values. Quantize the model with --target tflite-micro."
    )
    return activate(x, node.op, source)


@_overrides.register(ops.Elu)
def _elu(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    """It subtracts 1 from exp, where LiteRT calls expm1."""
    require_codes(node.input, types=EIGHT_BITS)
    return arithmetic.tabulate(node, x, lambda v: np.where(v < 0, tables.exp(v) - 1, v))


@_overrides.register(ops.HardSwish)
def _hard_swish(node: Node, _: Arithmetic, x: Term) -> Term:
    return gated_product(node, x, np.float64)


@_overrides.register(ops.Rsqrt)
def _rsqrt(node: Node, _: Arithmetic, x: Term) -> Term:
    """int16 takes Newton's steps too."""
    return rsqrt_by_newton(node, x)


@_overrides.register(ops.Softmax)
def _softmax(node: Node[ops.Softmax], _: Arithmetic, x: Term) -> Term | None:
    return softmax_int16(node, x, np.float32) if x.dtype is DType.INT16 else None


@_overrides.register(ops.Logistic, ops.Tanh)
def _sigmoid(node: Node, _: Arithmetic, x: Term) -> Term | None:
    if x.dtype is not DType.INT8:
        return None
    require_codes(node.input, node.output)
    require_fixed_output(node.output, *((128, 0) if isinstance(node.op, ops.Tanh) else (256, -128)))
    return x.tabulate(partial(_sigmoid_by_series, node))


def _sigmoid_by_series(node: Node, codes: Term) -> Term:
    """gemmlowp's series. Steps that would overflow Q4 go straight to the end of the range."""
    by = to_multiplier(node.input.scale * 2**27)
    left = 31 - int(by.shift)
    require(by.factor and 0 <= left < 63, "its input's scale is beyond the kernel's range")
    radius = 15 * 2**27 >> left
    steps = codes.centred(node.input.zero_point)
    x = (steps << left).times_fraction(by.factor)
    if isinstance(node.op, ops.Tanh):
        result = fixed_point.shift_ties_away(fixed_point.tanh(x), 24)
    else:
        result = fixed_point.logistic(x).shift_ties_up(23) - 128
    return result.unless(steps >= radius, 127).where(steps > -radius, -128).saturate(DType.INT8)


COMPUTED_SIGMOIDS: Registry[Override] = Registry()
"""The same int16 results from the kernels' own formula, where a table of 128 kB is too dear."""
COMPUTED_SIGMOIDS.register(ops.Lstm)(partial(micro_lstm, is_tabulated=False))


@COMPUTED_SIGMOIDS.register(ops.Logistic, ops.Tanh)
def _computed_sigmoid(node: Node, _: Arithmetic, x: Term) -> Term | None:
    return sigmoid_int16(node, x) if x.dtype is DType.INT16 else None


_faults: Registry[Fault] = Registry()
_faults.register(ops.ResizeBilinear)(overrun_fault)


@_faults.register(ops.DepthwiseConv2D, ops.TransposeConv2D)
def _misread_bias(node: Node) -> str | None:
    if [each.dtype for each in node.inputs] == [DType.INT16, DType.INT8, DType.INT32]:
        return "TFLite Micro's int16 kernel reads an int32 bias as if it were int64"
    return None


@_faults.register(ops.Compare)
def _unset_multipliers(node: Node[ops.Compare]) -> str | None:
    if node.op.relation is ops.Relation.GREATER and node.input.dtype is DType.INT16:
        return "TFLite Micro's int16 kernel never sets its multipliers"
    return None


@_faults.register(ops.SpaceToBatch)
def _unset_padding(node: Node[ops.SpaceToBatch]) -> str | None:
    if node.input.is_quantized and np.any(node.op.margins):
        return "TFLite Micro's kernel never sets the value that it pads with"
    return None


@_faults.register(ops.Add)
def _skipped_activation(node: Node[ops.Add]) -> str | None:
    if node.input.dtype is DType.INT32 and node.op.activation != ops.UNCLAMPED:
        return "TFLite Micro's int32 kernel skips its activation"
    return None


def _fallback(node: Node, _: bool) -> Arithmetic | None:
    """Of the kernels that Micro lacks, only these would be affected by anything above."""
    lacking = node.input.dtype is DType.UINT8
    if isinstance(node.op, ops.FullyConnected) and node.inputs[1].dtype is DType.INT4:
        weights = node.inputs[1].type.quantization
        is_per_channel = weights is not None and len(weights.scales) > 1
        lacking = node.input.dtype is DType.INT16 or is_per_channel
    return LITERT_REFERENCE if lacking else None


TFLITE_MICRO = Arithmetic(
    "tflite-micro",
    rescale_in_fixed_point,
    tabulate_every_code,
    activate,
    overrides=(_overrides,),
    faults=_faults,
    fallback=_fallback,
)
