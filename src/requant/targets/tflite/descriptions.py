"""What LiteRT and TFLite Micro ask of scales."""

import math
from collections.abc import Iterator
from dataclasses import replace

from requant import ops
from requant.ir import DType, Node, Registry
from requant.quantizer.description import Description
from requant.quantizer.layers import Layer, LayerTypes
from requant.quantizer.rules import RULES, ScaleRule, fixed_result
from requant.solver import Constraint, Floor
from requant.targets.tflite.kernels import LITERT_KERNELS, MICRO_KERNELS

TFLITE_RULES: Registry[ScaleRule] = Registry(RULES)

_Q15 = (2.0**-15, 0)
_probabilities = fixed_result({DType.INT8: (1 / 256, -128), DType.INT16: _Q15})
_unit_values = fixed_result({DType.INT8: (1 / 128, 0), DType.INT16: _Q15})

TFLITE_RULES.register(ops.Logistic)(_probabilities)
TFLITE_RULES.register(ops.Tanh, ops.L2Normalize)(_unit_values)

_LEAST_EXPONENT_STEP = 2.0**-24
"""The softmax kernels hold beta times the scale with 26 fraction bits, and abort if it vanishes."""


@TFLITE_RULES.register(ops.Softmax)
def _softmax(layer: Layer) -> Iterator[Constraint]:
    yield from _probabilities(layer)
    yield _exponent_floor(layer, layer.node.op.beta)


@TFLITE_RULES.register(ops.LogSoftmax)
def _log_softmax(layer: Layer) -> Iterator[Constraint]:
    yield from fixed_result({DType.INT8: (1 / 16, 127)})(layer)
    yield _exponent_floor(layer, beta=1.0)


def _exponent_floor(layer: Layer, beta: float) -> Floor:
    least = _LEAST_EXPONENT_STEP / (abs(beta) or 1)
    return Floor(layer.operand(0), least, why=f"{layer.title} cannot resolve smaller steps")


def _scale_limit(node: Node, types: LayerTypes) -> float:
    """The comparison kernels abort at a scale of 1. The others' 32-bit products would wrap."""
    if isinstance(node.op, ops.Compare):
        return 1
    is_exponential = isinstance(node.op, ops.Softmax | ops.Logistic | ops.Tanh)
    if is_exponential and types.activations is DType.INT16:
        return 5 / (abs(getattr(node.op, "beta", 1)) or 1)
    return math.inf


def _operand_type(node: Node, index: int, types: LayerTypes) -> DType:
    """The int16 PRELU kernels read their slopes as int8, whatever the file says."""
    is_slopes = isinstance(node.op, ops.Prelu) and index == 1
    return DType.INT8 if is_slopes and not types.activations.is_float else types.activations


LITERT_DESCRIPTION = Description(
    name="litert",
    like="litert-reference",
    legalize=LITERT_KERNELS.legalize,
    declines=lambda node, types: LITERT_KERNELS.declines(node, *types),
    rules=TFLITE_RULES,
    weights=(DType.INT8, DType.INT4),
    operand_type=_operand_type,
    scale_limit=_scale_limit,
)


def _micro_takes_channel_scales(node: Node, types: LayerTypes) -> bool:
    return not (isinstance(node.op, ops.FullyConnected) and types.weights is DType.INT4)


def _micro_scale_limit(node: Node, types: LayerTypes) -> float:
    """From a scale of 8, its int8 sigmoids take zero for saturated."""
    is_sigmoid = isinstance(node.op, ops.Logistic | ops.Tanh)
    return 8 if is_sigmoid and types.activations is DType.INT8 else _scale_limit(node, types)


MICRO_DESCRIPTION = replace(
    LITERT_DESCRIPTION,
    name="tflite-micro",
    like="tflite-micro",
    legalize=MICRO_KERNELS.legalize,
    declines=lambda node, types: MICRO_KERNELS.declines(node, *types),
    per_channel=_micro_takes_channel_scales,
    scale_limit=_micro_scale_limit,
)
