"""What LiteRT and TFLite Micro run, as measured on LiteRT 2.4.1 and the Micro of October 2026.

For LiteRT a kernel counts only if both the reference kernels and the default delegate run it.
"""

from collections.abc import Callable, Mapping
from functools import partial

from requant import ops
from requant.formats.tflite.limits import FORMAT_LIMITS
from requant.formats.tflite.micro import MICRO_OPERATORS
from requant.formats.tflite.versions import has_narrow_bias
from requant.ir import DType, Node, Op
from requant.legalize import Families, Limit, Limits, Phase, always, data_type, during, rank_limit
from requant.legalize.elementwise import clamp_by_extremes
from requant.legalize.movement import MOVEMENT_RULES, concat_in_groups
from requant.legalize.ranks import RANK_RULES
from requant.legalize.top_k import top_k_by_arg_max
from requant.legalize.windows import has_odd_padding, pad_before_average_pool
from requant.lowering.movement import reads_past_the_edge
from requant.passes.layout.permutations import stored_weights
from requant.passes.movement import drop_if_type_stays, merge_reshapes
from requant.passes.plain_values import narrow_indices, take_bytes_as_codes
from requant.passes.simplification import fold_constants, widen_hybrid_weights
from requant.quantizer.softmax import WIDE_ROW, is_wide_softmax
from requant.targets.tflite.cmsis_nn import CMSIS_NN_LIMITS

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

LOWERED_TYPES: Mapping[Families, frozenset[DType]] = {
    (ops.Opaque, ops.Square): frozenset(),
    (ops.Elu, ops.HardSwish, ops.L2Normalize, ops.LogSoftmax): INT8,
    Op: frozenset(dtype for dtype in DType if dtype.is_integer) | BOOL,
}
"""For a target that has whatever requant lowers to integer primitives, and nothing in float."""

BOOL_TO_FLOAT = Limit(
    ops.Cast,
    lambda node: (node.input.dtype, node.op.to) == (DType.BOOL, DType.FLOAT32),
    "has no float layers",
    lambda node, b: b.add(ops.Select(), b.constant(1.0), b.constant(0.0), node.input),
)
"""A choice between two constants can be quantized."""


def kernel_limits(
    runtime: str, types: Mapping[Families, frozenset[DType]], *limits: Limit
) -> list[Limit]:
    """A runtime's limits, each with its name in front of the reason.

    `types` has the types of data that operators take. The first entry that covers one holds.
    """

    def lacks_kernel(node: Node) -> bool:
        taken = (dtypes for families, dtypes in types.items() if isinstance(node.op, families))
        return data_type(node) not in next(taken, ())

    return _of(runtime, Limit(Op, lacks_kernel, "has no {dtype} kernel for it"), *limits)


def _of(runtime: str, *limits: Limit) -> list[Limit]:
    return [Limit(x.families, x.breaks, f"{runtime} {x.why}", x.cure, x.phase) for x in limits]


def _on_codes(node: Node) -> bool:
    return node.input.is_quantized


def _is_int16(node: Node) -> bool:
    return node.input.dtype is DType.INT16


def _has_int4_weights(node: Node) -> bool:
    return _on_codes(node) and node.inputs[1].dtype is DType.INT4


def _has_int4_weights_on_int16(node: Node) -> bool:
    return _is_int16(node) and _has_int4_weights(node)


def _has_channel_scales(node: Node) -> bool:
    return node.inputs[1].quantization.axis is not None


def _has_computed_parameters(node: Node) -> bool:
    return _on_codes(node) and not all(map(stored_weights, node.inputs[1:]))


def _has_unusual_codes(node: Node) -> bool:
    wide = (v for v in node.inputs + node.outputs if v.is_quantized and v.dtype.bits == 16)
    return any(v.dtype is DType.UINT16 or any(v.quantization.zero_points) for v in wide)


def _converts(*pairs: tuple[DType, DType]) -> Callable[[Node], bool]:
    return lambda node: (node.input.dtype, node.output.dtype) in pairs


def _exponent_step(node: Node) -> float:
    beta = node.op.beta if isinstance(node.op, ops.Softmax) else 1
    return node.input.scale * abs(beta) if _on_codes(node) else 0


PADDED_AVERAGE = Limit(
    ops.AveragePool,
    has_odd_padding,
    "an integer average's padding is SAME or VALID",
    pad_before_average_pool,
    Phase.CHOOSING,
)

WIDE_SOFTMAX = Limit(
    ops.Softmax,
    lambda node: node.input.dtype is DType.INT8 and is_wide_softmax(node),
    f"the int8 kernel aborts on a flat row of {WIDE_ROW} values or more",
    phase=Phase.CHOOSING,
)
_LONG_ROWS = during(
    Phase.CHOOSING,
    WIDE_SOFTMAX,
    Limit(
        ops.Softmax,
        lambda node: _is_int16(node) and node.input.shape[-1] > 2048,
        "the int16 kernel takes no exponential for less than exp(-10), which adds up in a long row",
    ),
    Limit(
        ops.LogSoftmax,
        lambda node: _on_codes(node) and node.input.shape[-1] >= 4096,
        "the kernel's sum overflows on a flat row of 4,096 values or more",
    ),
)

# These two hold too where a TFLite kernel only stands in for another target's.
LITERT_SCALE_LIMITS = during(
    Phase.CHOOSING,
    Limit(
        ops.Compare,
        lambda node: _on_codes(node) and node.input.scale >= 1,
        "comparisons abort at a scale of 1",
    ),
    Limit(
        (ops.Softmax, ops.Logistic, ops.Tanh),
        lambda node: _is_int16(node) and _exponent_step(node) >= 5,
        "the int16 kernel's 32-bit products would wrap",
    ),
)
MICRO_SCALE_LIMITS = during(
    Phase.CHOOSING,
    *LITERT_SCALE_LIMITS,
    Limit(
        (ops.Logistic, ops.Tanh),
        lambda node: _exponent_step(node) >= 8,
        "from a scale of 8, the kernel takes zero for saturated",
    ),
)

ARITHMETIC_LIMITS = (
    *during(
        Phase.CHOOSING,
        Limit(
            ops.Cast,
            lambda node: _on_codes(node) and not node.output.dtype.is_float,
            "casts codes, not their values",
        ),
        Limit(ops.Div, _on_codes, "gives wrong integer quotients near zero"),
        Limit(ops.Neg, _on_codes, "negates codes without regard to their zero point"),
        Limit(ops.Weighted, _has_computed_parameters, "needs constant weights"),
    ),
    Limit(ops.Softmax, lambda node: _on_codes(node) and node.op.beta <= 0, "needs a positive beta"),
)
"""Those of whatever computes as TFLite does."""

_SHARED_LIMITS = (
    *ARITHMETIC_LIMITS,
    Limit(
        ops.ResizeBilinear,
        lambda node: _on_codes(node) and reads_past_the_edge(node),
        "reads past the edge of an integer picture that is enlarged so much",
        phase=Phase.CHOOSING,
    ),
    Limit(
        ops.ResizeBilinear,
        lambda node: node.op.align_corners and node.op.half_pixel,
        "cannot both align corners and centre pixels",
    ),
    Limit(
        ops.Prelu,
        lambda node: node.input.shape != node.output.shape,
        "needs the slopes to be no larger than the data",
    ),
    Limit(ops.TransposeConv2D, _has_int4_weights, "takes no int4 weights here"),
    Limit(
        ops.DepthwiseConv2D,
        _has_int4_weights_on_int16,
        "gives wrong results for int16 activations with int4 weights",
    ),
    Limit(ops.DepthwiseConv2D, has_narrow_bias, "needs an int64 bias for int16 activations"),
    Limit(
        (ops.Quantize, ops.Dequantize),
        _has_unusual_codes,
        "takes 16-bit codes only as int16 with a zero point of 0; at a port, ask for float32",
    ),
    Limit(ops.Quantize, _converts((DType.INT16, DType.UINT8)), "cannot turn int16 into uint8"),
    rank_limit((ops.Pad, ops.BatchMatMul), 5),
    rank_limit((ops.Concat, ops.Split, ops.Reduction, ops.Softmax, ops.FullyConnected), 6),
)

LITERT_KERNELS = kernel_limits(
    "LiteRT",
    {
        (ops.Opaque, ops.Conversion): ANY,
        ops.DepthShuffle: NUMBERS - INT16,
        (ops.Movement, ops.Select, ops.Compare): NUMBERS | BOOL,
        (ops.Add, ops.Sub, ops.Mul, ops.Minimum, ops.Maximum, ops.Reduction): NUMBERS,
        ops.Div: REAL | INT32,
        ops.SquaredDifference: FLOAT | INT8 | INT32,
        ops.Neg: NUMBERS - UINT8,
        ops.Abs: SIGNED | INT32,
        ops.ArgExtreme: EIGHT_BITS | INT32 | BOOL,
        ops.Clamp: NUMBERS,  # as a minimum and a maximum where it must be
        (ops.Weighted, ops.Pool, ops.Resize, ops.Softmax, ops.Prelu): REAL,
        (ops.LeakyRelu, ops.Logistic, ops.Tanh, ops.Gelu): REAL,
        (ops.BatchMatMul, ops.Exp, ops.Log, ops.Sqrt, ops.Rsqrt): SIGNED,
        (ops.Sin, ops.Cos): SIGNED,
        ops.TopK: NUMBERS,
        ops.Stateful: FLOAT | INT8,
        (ops.HardSwish, ops.LogSoftmax, ops.L2Normalize): EIGHT_BITS,
        ops.Elu: FLOAT | INT8,
        ops.Square: FLOAT,
    },
    *_SHARED_LIMITS,
    Limit(ops.Svdf, lambda node: node.inputs[1].dtype is DType.INT8, "needs an int16 memory"),
)

LITERT_LIMITS = Limits(
    (*FORMAT_LIMITS.rows, PADDED_AVERAGE, *LITERT_KERNELS, *LITERT_SCALE_LIMITS, *_LONG_ROWS),
    decompositions=(*RANK_RULES, *MOVEMENT_RULES),
    cleanups=(merge_reshapes, drop_if_type_stays),
)


def _lacks_operator(node: Node[ops.Opaque]) -> bool:
    return not set(getattr(node.op.payload, "kinds", ())) <= MICRO_OPERATORS.keys()


def _slices_by_data(node: Node[ops.Opaque]) -> bool:
    return node.op.kind in ("SLICE", "STRIDED_SLICE") and node.output.dtype is DType.FOREIGN


def _is_rescaling_relu6(node: Node) -> bool:
    return node.op == ops.RELU6 and node.input.type != node.output.type


MICRO_KERNELS = kernel_limits(
    "TFLite Micro",
    {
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
        (ops.Sin, ops.Cos, ops.TopK, ops.Svdf): FLOAT | INT8,
        ops.Lstm: SIGNED,
        (ops.Exp, ops.Log, ops.Sqrt, ops.Square, ops.Neg): FLOAT,
    },
    Limit(
        (ops.Weighted, ops.BatchMatMul),
        lambda node: node.input.dtype.is_float and node.inputs[1].is_quantized,
        "takes no integer weights in a float layer",
        widen_hybrid_weights.apply,
    ),
    *_SHARED_LIMITS,
    Limit(ops.TopK, always, "lacks it", top_k_by_arg_max, Phase.FINISHED),
    Limit(ops.Opaque, _slices_by_data, "cannot hold a result whose shape depends on the data"),
    Limit(ops.Opaque, _lacks_operator, "lacks it, or an operator that it runs"),
    Limit(
        ops.SquaredDifference,
        _is_int16,
        "has the int16 kernel, but LiteRT could then not load the model",
        phase=Phase.CHOOSING,
    ),
    Limit(ops.Clamp, _is_rescaling_relu6, "ignores the scale of RELU6's result", clamp_by_extremes),
    Limit(
        ops.Weighted,
        _has_int4_weights_on_int16,
        "takes int4 weights only with int8 activations",
    ),
    Limit(
        ops.FullyConnected,
        lambda node: _has_int4_weights(node) and _has_channel_scales(node),
        "takes int4 weights here only with one scale",
    ),
    Limit(ops.TransposeConv2D, has_narrow_bias, "needs an int64 bias for int16 activations"),
    Limit(
        ops.SpaceToBatch,
        lambda node: any(map(any, node.op.margins)),
        "leaves the padding unwritten",
    ),
    Limit(
        ops.Concat,
        lambda node: len(node.inputs) > _MOST_PARTS_ON_MICRO,
        f"joins at most {_MOST_PARTS_ON_MICRO} tensors",
        partial(concat_in_groups, most=_MOST_PARTS_ON_MICRO),
    ),
    Limit(
        (ops.ArgExtreme, ops.Gather, ops.Cast),
        lambda node: any(v.dtype is DType.INT64 for v in node.inputs + node.outputs),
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
)

FIRMWARE_KERNELS = (*MICRO_KERNELS, *_of("TFLite Micro with CMSIS-NN", *CMSIS_NN_LIMITS))
"""Micro's, however it is built."""

MICRO_LIMITS = Limits(
    (*FORMAT_LIMITS.rows, PADDED_AVERAGE, *FIRMWARE_KERNELS, *MICRO_SCALE_LIMITS, *_LONG_ROWS),
    decompositions=(fold_constants, *LITERT_LIMITS.decompositions),
    cleanups=LITERT_LIMITS.cleanups,
    prepare=lambda graph: narrow_indices(take_bytes_as_codes(graph)),
)
