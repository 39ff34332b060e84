"""What the C targets cannot do. Their code has whatever has a lowering, and no float layers."""

from dataclasses import replace

from requant import ops
from requant.formats.tflite.limits import FORMAT_LIMITS
from requant.ir import Op
from requant.legalize import Limit, Limits, always
from requant.lowering import is_left_to_litert
from requant.passes.simplification import fold_constants
from requant.targets.tflite.limits import (
    ANY,
    BOOL_TO_FLOAT,
    LOWERED_TYPES,
    MICRO_KERNELS,
    MICRO_LIMITS,
    kernel_limits,
)

_KERNELS = kernel_limits(
    "requant's C", {(ops.Quantize, ops.Dequantize): ANY, **LOWERED_TYPES}, BOOL_TO_FLOAT
)

_MICRO_TYPES = MICRO_KERNELS[0]

QUANTIZER_LIMITS = replace(
    MICRO_LIMITS, rows=(*_KERNELS, *(row for row in MICRO_LIMITS.rows if row is not _MICRO_TYPES))
)
"""TFLite Micro's but for the kernels that it lacks, so that a model gets the same codes on both."""

FINISHED_LIMITS = Limits(
    (
        Limit(ops.Opaque, always, "requant has no integer meaning for it"),
        Limit(Op, is_left_to_litert, "it computes in float"),
        *FORMAT_LIMITS.rows,
    ),
    decompositions=(fold_constants,),
)
"""The folder holds the model as a .tflite too, for `verify`."""
