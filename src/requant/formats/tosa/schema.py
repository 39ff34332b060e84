"""The numbering and the attributes of TOSA 1.0's operators, as its flatbuffer schema has them."""

from requant.formats.tosa.program import Element, NanMode, ResizeMode, RoundingMode

VERSION = (1, 0, 0)
IDENTIFIER = b"TOSA"

_KINDS = """
    UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D
    TRANSPOSE_CONV2D CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR
    BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR
    MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE
    RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX
    REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER
    SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE
    VARIABLE_READ CONST_SHAPE
"""
KINDS = dict(enumerate(_KINDS.split()))

_AXIS: dict[str, type] = {"axis": int}
_NAN: dict[str, type] = {"nan_mode": NanMode}
_POOL: dict[str, type] = {"kernel": tuple, "stride": tuple, "pad": tuple}
_SUM: dict[str, type] = {"local_bound": bool, "acc_type": Element}
_CONVOLUTION: dict[str, type] = {"pad": tuple, "stride": tuple, "dilation": tuple, **_SUM}

ATTRIBUTES: dict[str, dict[str, type]] = {
    "ARGMAX": _AXIS | _NAN,
    "ARITHMETIC_RIGHT_SHIFT": {"round": bool},
    "AVG_POOL2D": _POOL | {"acc_type": Element},
    "CLAMP": {"min_val": bytes, "max_val": bytes, **_NAN},
    "CONCAT": _AXIS,
    "CONV2D": _CONVOLUTION,
    "DEPTHWISE_CONV2D": _CONVOLUTION,
    "MAXIMUM": _NAN,
    "MAX_POOL2D": _POOL | _NAN,
    "MINIMUM": _NAN,
    "REDUCE_ALL": _AXIS,
    "REDUCE_ANY": _AXIS,
    "REDUCE_MAX": _AXIS | _NAN,
    "REDUCE_MIN": _AXIS | _NAN,
    "REDUCE_SUM": _AXIS,
    "RESCALE": {
        "scale32": bool,
        "rounding_mode": RoundingMode,
        "per_channel": bool,
        "input_unsigned": bool,
        "output_unsigned": bool,
    },
    "RESIZE": {"mode": ResizeMode},
    "REVERSE": _AXIS,
    "TRANSPOSE": {"perms": tuple},
    "TRANSPOSE_CONV2D": {"out_pad": tuple, "stride": tuple, **_SUM},
}
"""In the schema's order. A `tuple` holds int32s; `bytes` hold one value of the operand's type."""
