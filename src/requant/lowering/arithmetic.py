"""The few points on which the runtimes disagree. Everything else they compute alike."""

from dataclasses import dataclass, replace

import numpy as np

from requant import ops
from requant.ir import DType, Node

Precision = type[np.float32] | type[np.float64]


@dataclass(frozen=True)
class Arithmetic:
    """Whose integers a lowering reproduces."""

    name: str
    dense_in_float64: bool
    """Whether FullyConnected scales its sums in float64, and not by an integer multiplier."""
    hard_swish_precision: Precision
    """In which HardSwish works out its ratios of scales. All other kernels use float64."""
    softmax_table_precision: Precision
    """In which the int16 Softmax fills its two tables."""
    fixed_point_sigmoids: bool
    """Whether int8 Logistic and Tanh run gemmlowp's series, and not a table filled in float."""
    rsqrt_by_table: bool
    """Whether the int16 Rsqrt interpolates in a table, and does not take Newton's steps."""
    elu_by_expm1: bool
    """Whether Elu calls expm1, and does not subtract 1 from exp."""
    relu6_rescales: bool
    """Whether a ReLU6 on its own heeds its output's scale."""
    narrow: bool = False
    """Whether to keep to what TOSA has: no 64-bit steps, and no table of 65,536 entries."""


LITERT_REFERENCE = Arithmetic(
    "litert-reference",
    dense_in_float64=True,
    hard_swish_precision=np.float32,
    softmax_table_precision=np.float64,
    fixed_point_sigmoids=False,
    rsqrt_by_table=True,
    elu_by_expm1=True,
    relu6_rescales=True,
)

TFLITE_MICRO = Arithmetic(
    "tflite-micro",
    dense_in_float64=False,
    hard_swish_precision=np.float64,
    softmax_table_precision=np.float32,
    fixed_point_sigmoids=True,
    rsqrt_by_table=False,
    elu_by_expm1=False,
    relu6_rescales=False,
)

TOSA = replace(TFLITE_MICRO, name="tosa", narrow=True)

ARITHMETICS = {each.name: each for each in (LITERT_REFERENCE, TFLITE_MICRO, TOSA)}


def arithmetic_for(node: Node, arithmetic: Arithmetic) -> Arithmetic:
    """Where Micro has no kernel, LiteRT's stands in, as far as `arithmetic` can express it."""
    if not _is_beyond_micro(node):
        return arithmetic
    narrow = arithmetic.narrow
    return replace(LITERT_REFERENCE, narrow=narrow, dense_in_float64=not narrow)


def _is_beyond_micro(node: Node) -> bool:
    """Of the kernels that Micro lacks, only these would be affected by a field above."""
    if isinstance(node.op, ops.FullyConnected) and node.inputs[1].dtype is DType.INT4:
        weights = node.inputs[1].type.quantization
        return node.input.dtype is DType.INT16 or (weights is not None and len(weights.scales) > 1)
    return node.input.dtype is DType.UINT8
