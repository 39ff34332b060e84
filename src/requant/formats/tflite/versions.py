"""The lowest version of an operator that computes a given case, and the runtime that it came with.

The numbers are those that TensorFlow's converter assigns, so that runtimes judge our files and its
files alike. For int4 weights it names releases that refuse or misread them, so those are measured.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from requant import ops
from requant.ir import DType, Node, is_a


class Version(NamedTuple):
    number: int
    runtime: tuple[int, ...]


# For each builtin: the traits that ask for a version, as "trait:version@runtime".
# The trait "any" always holds.
_INT8 = "int8:2@1.14"
_TABLE = {
    "ABS": "any:1@1.13 int8:2@2.4 uint8:2@2.4 int16:3@2.5 int32:5@2.12",
    "ADD": f"{_INT8} int16:3@2.4 int64:4@2.6 plain_int16:5@2.13",
    "ARG_MAX ARG_MIN": f"any:1@1.9 {_INT8} bool:3@2.9",
    "AVERAGE_POOL_2D CONCATENATION MAX_POOL_2D SOFTMAX": f"{_INT8} int16:3@2.3",
    "BATCH_MATMUL": "any:1@2.3 int8:2@2.3 int16:3@2.4",
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": f"any:1@1.6 {_INT8} rank3:3@2.3 int16:4@2.12",
    "BROADCAST_TO": "any:2@2.5 int8:3@2.5 int16:3@2.5",
    "ASSIGN_VARIABLE READ_VARIABLE VAR_HANDLE": "any:1@2.6",
    "CALL_ONCE": "any:1@2.5",
    "CAST": "int8:3@2.8 to_int8:3@2.8 uint16:4@2.9 to_uint16:4@2.9 float16:5@2.12"
    " to_float16:5@2.12 int4:6@2.15",
    "CONV_2D": "hybrid:2@1.14 int8:3@1.14 hybrid_per_channel:5@2.4 grouped:6@2.9"
    " int4_weights:7@2.13 int16_by_int4:7@2.19 narrow_bias:8@2.15",
    "DEPTH_TO_SPACE": "any:1@2.1 int8:2@2.5",
    "DEPTHWISE_CONV_2D": "dilated:2@1.12 int8:3@1.14 hybrid:4@2.2 hybrid_per_channel:6@2.3"
    " int4_weights:7@2.13",
    "DEQUANTIZE": f"any:1@1.13 {_INT8} int16:3@1.15 float16:3@1.15 per_axis:5@2.7 int4:6@2.18",
    "DIV": "any:1@1.6 wide_broadcast:2@2.3",
    "COS ELU": "any:1@1.14",
    "EQUAL": f"any:1@1.14 {_INT8} int16:5@2.21",
    "EXP": "any:1@1.7 int8:2@2.12 int16:2@2.12",
    "FULLY_CONNECTED": "hybrid:9@2.3 int8:4@1.14 keep_dims:5@2.0 int4_weights:10@2.13"
    " narrow_bias:11@2.15 hybrid_per_channel:12@2.17 int16_by_int4:13@2.18"
    " int4_per_channel:10@2.19",
    "GATHER": f"any:1@1.6 {_INT8} bool:3@1.15 int16:4@2.4 batch_dims:5@2.5 int4:7@2.15",
    "GELU": "any:1@2.9 int8:2@2.9 uint8:2@2.9",
    "GREATER LESS_EQUAL LOG_SOFTMAX": f"any:1@1.14 {_INT8}",
    "GREATER_EQUAL LESS": f"any:1@1.14 {_INT8} int16:3@2.13",
    "HARD_SWISH": "any:1@1.15",
    "L2_NORMALIZATION SPACE_TO_DEPTH": _INT8,
    "LEAKY_RELU": "any:1@1.13 int16:2@2.3",
    "LOG": "any:1@1.14 int8:2@2.15 int16:2@2.15",
    "LOGISTIC TANH": f"any:1@1.14 {_INT8} int16:3@2.3",
    "MAXIMUM MINIMUM": f"any:1@1.14 {_INT8} wide_broadcast:3@2.3 int16:4@2.3",
    "MEAN": f"any:1@1.6 {_INT8} int16:3@2.4",
    "MIRROR_PAD": "any:1@1.13 int8:2@2.3 int16:3@2.12",
    "MUL": f"{_INT8} amplifying:3@1.15 int16:4@2.3 int64:5@2.6 plain_int16:7@2.13",
    "NEG": "any:1@1.9",
    "NOT_EQUAL": f"any:1@1.14 {_INT8} int16:4@2.21",
    "PACK": "any:1@1.11",
    "PAD": f"{_INT8} int16:3@2.4 rank5:4@2.6 bool:5@2.20",
    "PADV2": f"any:1@1.9 {_INT8} int16:3@2.4 rank5:4@2.6 bool:5@2.20",
    "PRELU": "any:1@1.8",
    "QUANTIZE": "any:1@1.14 to_int16:2@1.15 to_per_axis:3@2.7 to_int4:4@2.21",
    "REDUCE_MAX REDUCE_MIN": f"any:1@1.11 {_INT8} int16:3@2.5",
    "RELU": "int8:2@2.1 uint8:2@2.1 int16:3@2.5",
    "RELU_0_TO_1": "any:1@2.10",
    "RELU6": f"{_INT8} int16:3@2.5",
    "RESIZE_BILINEAR": f"any:1@1.7 {_INT8} half_pixel:3@2.2 int16:4@2.5",
    "RESIZE_NEAREST_NEIGHBOR": f"any:1@1.13 {_INT8} half_pixel:3@2.3 align_corners:3@2.3"
    " int16:4@2.4",
    "RSQRT": "any:1@1.10 int8:2@2.5 int16:3@2.15",
    "SELECT_V2": "any:1@2.2",
    "SHAPE": "any:1@1.10",
    "SIN": "any:1@1.9",
    "SLICE": f"any:1@1.14 {_INT8} int16:4@2.4 rank5:5@2.5",
    "SPLIT": f"{_INT8} int32:3@1.14 int16:4@2.3",
    "SPLIT_V": "any:1@1.13 int8:2@2.3",
    "SQRT": "any:1@1.10 int8:2@2.21 int16:2@2.21",
    "SQUARE": "any:1@1.12",
    "SQUARED_DIFFERENCE": "any:1@1.13 int8:2@2.5",
    "STRIDED_SLICE": f"any:1@1.6 {_INT8} bool:3@2.1 rank5:4@2.2",
    "SUB": f"any:1@1.6 {_INT8} wide_broadcast:3@2.3 int64:4@2.4 int16:5@2.4",
    "SUM": "any:1@1.10 int8:2@1.15",
    "SVDF": "int8:3@2.2",
    "TILE": "any:1@1.10 int8:3@2.8",
    "TOPK_V2": f"any:1@1.7 {_INT8} int16:3@2.13",
    "TRANSPOSE": f"any:1@1.6 {_INT8} bool:3@1.15 rank5:4@2.3 int16:5@2.4 rank6:6@2.12 rank7:8@2.22",
    "TRANSPOSE_CONV": "any:1@1.9 int8_weights:2@2.2 bias:3@2.3 activation:4@2.13"
    " narrow_bias:5@2.15",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "any:1@1.13 int16:5@2.12",
    "WHILE": "any:1@1.15",
}

FIRST_RUNTIME = (1, 5)
_FIRST_WITH_16X8 = (2, 3)


def _parse(rule: str) -> tuple[str, Version]:
    trait, _, version = rule.partition(":")
    number, _, runtime = version.partition("@")
    return trait, Version(int(number), tuple(map(int, runtime.split("."))))


_RULES = {
    name: dict(map(_parse, rules.split()))
    for names, rules in _TABLE.items()
    for name in names.split()
}


def lowest_version(builtin: str, traits: Iterable[str]) -> Version:
    held, rules = {"any", *traits}, _RULES.get(builtin, {})
    floor = Version(1, _FIRST_WITH_16X8 if "int16" in held else FIRST_RUNTIME)
    asked = [floor, *(rules[trait] for trait in held & rules.keys())]
    return Version(max(each.number for each in asked), max(each.runtime for each in asked))


def traits_of(node: Node) -> Iterator[str]:
    x, result, op = node.input, node.outputs[0], node.op
    yield from (str(x.dtype), f"to_{result.dtype}")
    yield from (f"rank{rank}" for rank in range(5, x.rank + 1))  # that rank, or more
    flags = ("align_corners", "batch_dims", "half_pixel", "keep_dims")
    yield from (flag for flag in flags if getattr(op, flag, False))
    shapes = {value.shape for value in node.inputs}
    holds = {
        "rank3": x.rank == 3,
        "plain_int16": x.dtype is DType.INT16 and not x.is_quantized,
        "per_axis": x.is_quantized and x.quantization.axis is not None,
        "to_per_axis": result.is_quantized and result.quantization.axis is not None,
        "wide_broadcast": len(shapes) > 1 and result.rank > 4,
        "amplifying": isinstance(op, ops.Mul) and _amplifies(node),
    }
    yield from (trait for trait, held in holds.items() if held)
    if is_a(node, ops.Weighted):
        yield from _weighted_traits(node)


def _amplifies(node: Node) -> bool:
    values = (*node.inputs, node.output)
    if not all(value.is_quantized for value in values):
        return False
    a, b, result = (value.quantization.scales[0] for value in values)
    return a * b >= result > 0


def _weighted_traits(node: Node[ops.Weighted]) -> Iterator[str]:
    op, (x, weights, *bias) = node.op, node.inputs
    is_hybrid = x.dtype.is_float and weights.is_quantized
    holds = {
        f"{weights.dtype}_weights": True,
        f"{x.dtype}_by_{weights.dtype}": True,
        "activation": op.activation != ops.UNCLAMPED,
        "bias": bool(bias),
        "narrow_bias": has_narrow_bias(node),
        "hybrid": is_hybrid,
        "hybrid_per_channel": is_hybrid and weights.quantization.axis is not None,
        "int4_per_channel": weights.dtype is DType.INT4 and len(weights.quantization.scales) > 1,
        "dilated": isinstance(op, ops.DepthwiseConv2D) and op.window.dilation != (1, 1),
        "grouped": isinstance(op, ops.Conv2D) and x.shape[3] != weights.shape[3],
    }
    return (trait for trait, held in holds.items() if held)


def has_narrow_bias(node: Node) -> bool:
    """Whether a 16x8 layer has an int32 bias, which asks for a 32-bit accumulator."""
    biases = [value.dtype for value in node.inputs[2:]]
    return node.input.dtype is DType.INT16 and biases == [DType.INT32]
