"""What the quantizer may choose for TOSA: TFLite's scales, and no layer in float."""

from dataclasses import replace

from requant import ops
from requant.formats.tosa.profile import MAX_RANK
from requant.ir import DType, Graph, Op, apply_rules
from requant.legalize.ranks import RANK_RULES
from requant.targets.tflite.descriptions import MICRO_DESCRIPTION
from requant.targets.tflite.kernel_table import Kernels, rank_limit
from requant.targets.tflite.kernels import MICRO_KERNELS
from requant.targets.tosa.casts import select_one_or_zero

_UNSOUND = (ops.Cast, ops.Div, ops.Neg, ops.Softmax)
"""TOSA computes these as TFLite does, so it shares TFLite's reasons to avoid them."""

TOSA_KERNELS = Kernels(
    "TOSA's integer profile",
    types={
        (ops.Opaque, ops.Square): frozenset(),
        (ops.Elu, ops.HardSwish, ops.L2Normalize, ops.LogSoftmax): frozenset({DType.INT8}),
        Op: frozenset(dtype for dtype in DType if dtype.is_integer or dtype is DType.BOOL),
    },
    limits=(
        *(
            limit
            for limit in MICRO_KERNELS.limits
            if limit.ops in _UNSOUND or (limit.ops is ops.Weighted and limit.still_runs)
        ),
        rank_limit(Op, MAX_RANK),
    ),
    exact_rules=RANK_RULES,
)


def _legalize(graph: Graph, activations: DType) -> Graph:
    return TOSA_KERNELS.legalize(apply_rules(graph, [select_one_or_zero]), activations)


TOSA_DESCRIPTION = replace(
    MICRO_DESCRIPTION,
    name="tosa",
    like="tosa",
    legalize=_legalize,
    declines=lambda node, types: TOSA_KERNELS.declines(node, *types),
    per_channel=lambda node, types: True,
)
