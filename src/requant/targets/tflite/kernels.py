"""What LiteRT and TFLite Micro run, as measured on LiteRT 2.4.1 and the Micro of October 2026.

For LiteRT a kernel counts only if both the reference kernels and the default delegate run it.
"""

from collections.abc import Callable

from requant import ops
from requant.formats.tflite.micro import MICRO_OPERATORS
from requant.ir import DType
from requant.legalize.movement import MOVEMENT_RULES, concat_in_groups
from requant.legalize.ranks import RANK_RULES
from requant.legalize.tflite import clamp_by_extremes
from requant.lowering.resize import reads_past_the_edge
from requant.passes.constants import fold_constants, widen_hybrid_weights
from requant.passes.layout.permutations import stored_weights
from requant.targets.tflite.kernel_table import Kernels, Limit, Use, rank_limit

FLOAT, INT8, UINT8, INT16, INT32, INT64, BOOL = (
    frozenset({DType(name)})
    for name in ("float32", "int8", "uint8", "int16", "int32", "int64", "bool")
)
SIGNED = FLOAT | INT8 | INT16
EIGHT_BITS = FLOAT | INT8 | UINT8
REAL = SIGNED | UINT8
NUMBERS = REAL | INT32 | INT64
ANY = frozenset(DType)

_MOST_PARTS_ON_MICRO = 10


def _is_int16(use: Use) -> bool:
    return use.data is DType.INT16


def _has_int4_weights(use: Use) -> bool:
    return use.is_quantized and use.weights is DType.INT4


def _has_int4_weights_on_int16(use: Use) -> bool:
    return _is_int16(use) and _has_int4_weights(use)


def _has_narrow_bias(use: Use) -> bool:
    return _is_int16(use) and [value.dtype for value in use.node.inputs[2:]] == [DType.INT32]


def _has_computed_parameters(use: Use) -> bool:
    return use.is_quantized and not all(map(stored_weights, use.node.inputs[1:]))


def _has_unusual_codes(use: Use) -> bool:
    wide = (v for v in use.node.inputs + use.node.outputs if v.is_quantized and v.dtype.bits == 16)
    return any(v.dtype is DType.UINT16 or any(v.quantization.zero_points) for v in wide)


def _converts(*pairs: tuple[DType, DType]) -> Callable[[Use], bool]:
    return lambda use: (use.node.input.dtype, use.node.output.dtype) in pairs


_SHARED_LIMITS = (
    Limit(
        ops.Opaque,
        lambda use: use.node.inputs and use.data is not use.node.input.dtype,
        "gets it unchanged, as requant cannot quantize it",
    ),
    Limit(ops.Cast, lambda use: use.is_quantized, "casts codes, not their values", still_runs=True),
    Limit(
        ops.Div,
        lambda use: use.is_quantized,
        "gives wrong integer quotients near zero",
        still_runs=True,
    ),
    Limit(
        ops.Neg,
        lambda use: use.is_quantized,
        "negates codes without regard to their zero point",
        still_runs=True,
    ),
    Limit(ops.Weighted, _has_computed_parameters, "needs constant weights", still_runs=True),
    Limit(
        ops.ResizeBilinear,
        lambda use: use.is_quantized and reads_past_the_edge(use.node),
        "reads past the edge of an integer picture that is enlarged so much",
        still_runs=True,
    ),
    Limit(
        ops.ResizeBilinear,
        lambda use: use.node.op.align_corners and use.node.op.half_pixel,
        "cannot both align corners and centre pixels",
    ),
    Limit(
        ops.Softmax,
        lambda use: use.is_quantized and use.node.op.beta <= 0,
        "needs a positive beta",
    ),
    Limit(
        ops.Prelu,
        lambda use: use.node.input.shape != use.node.output.shape,
        "needs the slopes to be no larger than the data",
    ),
    Limit(ops.TransposeConv2D, _has_int4_weights, "takes no int4 weights here"),
    Limit(
        ops.DepthwiseConv2D,
        _has_int4_weights_on_int16,
        "gives wrong results for int16 activations with int4 weights",
    ),
    Limit(ops.DepthwiseConv2D, _has_narrow_bias, "needs an int64 bias for int16 activations"),
    Limit(
        (ops.Quantize, ops.Dequantize),
        _has_unusual_codes,
        "takes 16-bit codes only as int16 with a zero point of 0; at a port, ask for float32",
    ),
    Limit(ops.Quantize, _converts((DType.INT16, DType.UINT8)), "cannot turn int16 into uint8"),
    rank_limit((ops.Pad, ops.BatchMatMul), 5),
    rank_limit((ops.Concat, ops.Split, ops.Reduction, ops.Softmax, ops.FullyConnected), 6),
)

LITERT_KERNELS = Kernels(
    "LiteRT",
    types={
        (ops.Opaque, ops.Conversion): ANY,
        ops.DepthShuffle: NUMBERS - INT16,
        (ops.Movement, ops.Select, ops.Compare): NUMBERS | BOOL,
        (ops.Add, ops.Sub, ops.Mul, ops.Minimum, ops.Maximum, ops.Reduction): NUMBERS,
        ops.Div: REAL | INT32,
        ops.SquaredDifference: FLOAT | INT8 | INT32,
        ops.Neg: NUMBERS - UINT8,
        ops.Abs: SIGNED | INT32,
        ops.ArgExtreme: EIGHT_BITS | INT32 | BOOL,
        ops.Clamp: NUMBERS,  # the writer spells it as a minimum and a maximum where it must
        (ops.Weighted, ops.Pool, ops.Resize, ops.Softmax, ops.Prelu): REAL,
        (ops.LeakyRelu, ops.Logistic, ops.Tanh, ops.Gelu): REAL,
        (ops.BatchMatMul, ops.Exp, ops.Log, ops.Sqrt, ops.Rsqrt): SIGNED,
        (ops.HardSwish, ops.LogSoftmax, ops.L2Normalize): EIGHT_BITS,
        ops.Elu: FLOAT | INT8,
        ops.Square: FLOAT,
    },
    limits=_SHARED_LIMITS,
    exact_rules=(*RANK_RULES, *MOVEMENT_RULES),
)


def _lacks_operator(use: Use) -> bool:
    return not set(getattr(use.node.op.payload, "kinds", ())) <= MICRO_OPERATORS.keys()


def _is_rescaling_relu6(use: Use) -> bool:
    return use.node.op == ops.RELU6 and use.node.input.type != use.node.output.type


MICRO_KERNELS = Kernels(
    "TFLite Micro",
    types={
        (ops.Opaque, ops.FakeQuant, ops.Quantize, ops.Reshape): ANY,
        ops.Dequantize: INT8 | UINT8 | INT16,
        (ops.Cast, ops.Slice): SIGNED | INT32 | BOOL,
        (ops.Concat, ops.Broadcast): SIGNED | INT32 | INT64 | BOOL,
        (ops.Add, ops.Sub, ops.Mul, ops.SquaredDifference, ops.Split, ops.Pad): SIGNED | INT32,
        (ops.Minimum, ops.Maximum, ops.Clamp): SIGNED | INT32 | INT64,
        ops.Div: FLOAT | INT8 | INT32,
        ops.Compare: FLOAT | INT8 | INT32 | INT64 | BOOL,
        (ops.Weighted, ops.BatchMatMul, ops.Pool, ops.Softmax, ops.Mean, ops.Sum): SIGNED,
        (ops.Prelu, ops.LeakyRelu, ops.Logistic, ops.Tanh, ops.Rsqrt, ops.Abs): SIGNED,
        (ops.Select, ops.Transpose, ops.ResizeNearest): SIGNED,
        (ops.HardSwish, ops.Elu, ops.LogSoftmax, ops.L2Normalize, ops.ResizeBilinear): FLOAT | INT8,
        (ops.ReduceMin, ops.ReduceMax, ops.ArgExtreme): FLOAT | INT8,
        (ops.MirrorPad, ops.Gather, ops.DepthShuffle, ops.BatchShuffle): FLOAT | INT8,
        (ops.Exp, ops.Log, ops.Sqrt, ops.Square, ops.Neg): FLOAT,
    },
    limits=(
        *_SHARED_LIMITS,
        Limit(ops.Opaque, _lacks_operator, "lacks it, or an operator that it runs"),
        Limit(
            ops.SquaredDifference,
            _is_int16,
            "has the int16 kernel, but LiteRT could then not load the model",
            still_runs=True,
        ),
        Limit(ops.Clamp, _is_rescaling_relu6, "ignores the scale of RELU6's result"),
        Limit(
            ops.Weighted,
            _has_int4_weights_on_int16,
            "takes int4 weights only with int8 activations",
        ),
        Limit(
            ops.FullyConnected,
            lambda use: (
                use.node.inputs[1].dtype is DType.INT4
                and use.node.inputs[1].quantization.axis is not None
            ),
            "takes int4 weights here only with one scale",
        ),
        Limit(
            (ops.Weighted, ops.BatchMatMul),
            lambda use: use.node.input.dtype.is_float and use.node.inputs[1].is_quantized,
            "takes no integer weights in a float layer",
        ),
        Limit(ops.TransposeConv2D, _has_narrow_bias, "needs an int64 bias for int16 activations"),
        Limit(
            ops.SpaceToBatch,
            lambda use: any(map(any, use.node.op.margins)),
            "leaves the padding unwritten",
        ),
        Limit(
            ops.Concat,
            lambda use: len(use.node.inputs) > _MOST_PARTS_ON_MICRO,
            f"joins at most {_MOST_PARTS_ON_MICRO} tensors",
        ),
        Limit(
            (ops.ArgExtreme, ops.Gather, ops.Cast),
            lambda use: any(v.dtype is DType.INT64 for v in use.node.inputs + use.node.outputs),
            "takes no int64 here",
        ),
        Limit(
            ops.Quantize,
            _converts(
                *((other, DType.UINT8) for other in (DType.FLOAT32, DType.UINT8)),
                (DType.UINT8, DType.INT16),
            ),
            "converts uint8 only to and from int8",
        ),
        rank_limit((ops.Prelu, ops.L2Normalize, ops.Slice), 4),
        rank_limit((ops.Broadcast, ops.Transpose), 5),
    ),
    exact_rules=(
        fold_constants,
        widen_hybrid_weights,
        *RANK_RULES,
        *MOVEMENT_RULES,
        concat_in_groups(_MOST_PARTS_ON_MICRO),
        clamp_by_extremes,
    ),
    needs_stored_shape=(ops.Broadcast, ops.TransposeConv2D),
    takes_int64=False,
)
