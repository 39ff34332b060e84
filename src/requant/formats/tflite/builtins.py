"""The builtin operators that correspond to ours field for field. One row serves both directions.

The rest take code, in `readers` and `write_operators`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from requant import ops
from requant.ir import Op
from requant.ops import Relation

FUSED_ACTIVATIONS = (ops.UNCLAMPED, ops.RELU, ops.RELU_N1_TO_1, ops.RELU6)
"""In the order of the schema's ActivationFunctionType."""


@dataclass(frozen=True)
class Builtin:
    name: str
    op: type[Op]
    options: str | None = None
    """The name of its options table, less "Options"."""
    fields: Mapping[str, str] = field(default_factory=dict)
    """Attributes of ours, and the fields of the options that hold them."""
    operand: str | None = None
    """The attribute that TFLite takes as a constant second operand."""
    preset: Mapping[str, object] = field(default_factory=dict)
    """Attributes that the builtin's name implies."""
    takes_codes: bool = True
    """If no runtime's kernel does, a pointwise operator on codes is written as a table."""


_FUSED = {"activation": "fusedActivationFunction"}
_KEEP_DIMS = {"keep_dims": "keepDims"}
_INDEX_TYPE = {"index_type": "outputType"}
_BLOCK = {"block": "blockSize"}
_COORDINATES = {"align_corners": "alignCorners", "half_pixel": "halfPixelCenters"}

BUILTINS = (
    Builtin("ABS", ops.Abs),
    Builtin("ADD", ops.Add, "Add", _FUSED),
    Builtin("ARG_MAX", ops.ArgMax, "ArgMax", _INDEX_TYPE, "axis"),
    Builtin("ARG_MIN", ops.ArgMin, "ArgMin", _INDEX_TYPE, "axis"),
    Builtin(
        "BATCH_MATMUL",
        ops.BatchMatMul,
        "BatchMatMul",
        {"transpose_a": "adjX", "transpose_b": "adjY"},
    ),
    Builtin("CONCATENATION", ops.Concat, "Concatenation", {"axis": "axis"}),
    Builtin("COS", ops.Cos, takes_codes=False),
    Builtin("DEPTH_TO_SPACE", ops.DepthToSpace, "DepthToSpace", _BLOCK),
    Builtin("DEQUANTIZE", ops.Dequantize),
    Builtin("DIV", ops.Div, "Div", _FUSED),
    Builtin("ELU", ops.Elu),
    Builtin("EQUAL", ops.Compare, preset={"relation": Relation.EQUAL}),
    Builtin("EXP", ops.Exp),
    Builtin("GATHER", ops.Gather, "Gather", {"axis": "axis", "batch_dims": "batchDims"}),
    Builtin("GELU", ops.Gelu, "Gelu", {"approximate": "approximate"}),
    Builtin("GREATER", ops.Compare, preset={"relation": Relation.GREATER}),
    Builtin("GREATER_EQUAL", ops.Compare, preset={"relation": Relation.GREATER_EQUAL}),
    Builtin("HARD_SWISH", ops.HardSwish),
    Builtin("L2_NORMALIZATION", ops.L2Normalize, "L2Norm"),
    Builtin("LEAKY_RELU", ops.LeakyRelu, "LeakyRelu", {"slope": "alpha"}),
    Builtin("LESS", ops.Compare, preset={"relation": Relation.LESS}),
    Builtin("LESS_EQUAL", ops.Compare, preset={"relation": Relation.LESS_EQUAL}),
    Builtin("LOG", ops.Log),
    Builtin("LOG_SOFTMAX", ops.LogSoftmax),
    Builtin("LOGISTIC", ops.Logistic),
    Builtin("MAXIMUM", ops.Maximum),
    Builtin("MEAN", ops.Mean, "Reducer", _KEEP_DIMS, "axes"),
    Builtin("MINIMUM", ops.Minimum),
    Builtin("MIRROR_PAD", ops.MirrorPad, "MirrorPad", {"repeat_edge": "mode"}, "amounts"),
    Builtin("MUL", ops.Mul, "Mul", _FUSED),
    Builtin("NEG", ops.Neg),
    Builtin("NOT_EQUAL", ops.Compare, preset={"relation": Relation.NOT_EQUAL}),
    Builtin("PAD", ops.Pad, operand="amounts"),
    Builtin("PADV2", ops.Pad, operand="amounts"),
    Builtin("PRELU", ops.Prelu),
    Builtin("QUANTIZE", ops.Quantize),
    Builtin("REDUCE_MAX", ops.ReduceMax, "Reducer", _KEEP_DIMS, "axes"),
    Builtin("REDUCE_MIN", ops.ReduceMin, "Reducer", _KEEP_DIMS, "axes"),
    Builtin("RELU", ops.Clamp, preset=vars(ops.RELU)),
    Builtin("RELU_0_TO_1", ops.Clamp, preset=vars(ops.Clamp(0.0, 1.0))),
    Builtin("RELU_N1_TO_1", ops.Clamp, preset=vars(ops.RELU_N1_TO_1)),
    Builtin("RELU6", ops.Clamp, preset=vars(ops.RELU6)),
    Builtin("RESIZE_BILINEAR", ops.ResizeBilinear, "ResizeBilinear", _COORDINATES, "size"),
    Builtin(
        "RESIZE_NEAREST_NEIGHBOR", ops.ResizeNearest, "ResizeNearestNeighbor", _COORDINATES, "size"
    ),
    Builtin("RSQRT", ops.Rsqrt),
    Builtin("SIN", ops.Sin, takes_codes=False),
    Builtin("SOFTMAX", ops.Softmax, "Softmax", {"beta": "beta"}),
    Builtin("SPACE_TO_DEPTH", ops.SpaceToDepth, "SpaceToDepth", _BLOCK),
    Builtin("SQRT", ops.Sqrt),
    Builtin("SQUARE", ops.Square),
    Builtin("SQUARED_DIFFERENCE", ops.SquaredDifference),
    Builtin("SUB", ops.Sub, "Sub", _FUSED),
    Builtin("SUM", ops.Sum, "Reducer", _KEEP_DIMS, "axes"),
    Builtin("TANH", ops.Tanh),
    Builtin("TILE", ops.Tile, operand="repeats"),
    Builtin("TRANSPOSE", ops.Transpose, operand="order"),
)


def builtin_for(op: Op) -> Builtin | None:
    """The first row that stands for `op`."""
    rows = (row for row in BUILTINS if row.op is type(op))
    return next((row for row in rows if row.preset.items() <= vars(op).items()), None)
