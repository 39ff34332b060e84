"""What TOSA's integer profile cannot do with operators, and with their primitives."""

from requant import ops, prims
from requant.formats.tosa.profile import MAX_RANK
from requant.ir import DType, Node, Op, Rewriter, Value
from requant.legalize import Limit, Limits, always, rank_limit
from requant.legalize.ranks import RANK_RULES
from requant.numerics.rounding import Rounding
from requant.passes.movement import drop_if_type_stays, merge_reshapes
from requant.targets.tflite.limits import (
    ARITHMETIC_LIMITS,
    MICRO_SCALE_LIMITS,
    PADDED_AVERAGE,
    kernel_limits,
)


def _select_one_or_zero(node: Node, b: Rewriter) -> Value:
    """A choice between two constants can be quantized."""
    return b.add(ops.Select(), b.constant(1.0), b.constant(0.0), node.input)


_KERNELS = kernel_limits(
    "TOSA's integer profile",
    {
        (ops.Opaque, ops.Square): frozenset(),
        (ops.Elu, ops.HardSwish, ops.L2Normalize, ops.LogSoftmax): frozenset({DType.INT8}),
        Op: frozenset(dtype for dtype in DType if dtype.is_integer or dtype is DType.BOOL),
    },
    Limit(
        ops.Cast,
        lambda n: (n.input.dtype, n.op.to) == (DType.BOOL, DType.FLOAT32),
        "has no floats",
        _select_one_or_zero,
    ),
    *ARITHMETIC_LIMITS,
    rank_limit(Op, MAX_RANK),
)

OPERATOR_LIMITS = Limits(
    (PADDED_AVERAGE, *_KERNELS, *MICRO_SCALE_LIMITS),
    decompositions=RANK_RULES,
    cleanups=(merge_reshapes, drop_if_type_stays),
)
"""For the quantizer. A finished graph is lowered first."""

_IN_FLOAT = "it computes in float"

NOT_INTEGER = Limits(
    (
        Limit(ops.Opaque, always, "requant has no integer meaning for it"),
        Limit(Op, lambda n: any(x.dtype.is_float for x in n.inputs + n.outputs), _IN_FLOAT),
        Limit(prims.Rescale, lambda n: n.op.rounding is Rounding.FLOAT64, _IN_FLOAT),
    )
)
