"""What the C targets cannot do. Their code has whatever has a lowering, and no float layers."""

from dataclasses import replace

from requant import ops
from requant.formats.tflite.limits import FORMAT_LIMITS
from requant.ir import DType, Op
from requant.legalize import Limit, Limits, always
from requant.lowering import is_left_to_litert
from requant.passes.simplification import fold_constants
from requant.targets.tflite.limits import ANY, INT8, MICRO_KERNELS, MICRO_LIMITS, kernel_limits

_KERNELS = kernel_limits(
    "requant's C",
    {
        (ops.Opaque, ops.Square): frozenset(),
        (ops.Quantize, ops.Dequantize): ANY,
        (ops.Elu, ops.HardSwish, ops.L2Normalize, ops.LogSoftmax): INT8,
        Op: frozenset(dtype for dtype in DType if dtype.is_integer or dtype is DType.BOOL),
    },
    Limit(
        ops.Cast,
        lambda node: (node.input.dtype, node.op.to) == (DType.BOOL, DType.FLOAT32),
        "has no float layers",
        lambda node, b: b.add(ops.Select(), b.constant(1.0), b.constant(0.0), node.input),
    ),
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
