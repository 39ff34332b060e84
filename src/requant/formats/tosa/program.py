"""A TOSA graph as a plain list of operators, and how its flatbuffer schema numbers them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from requant.ir import Array, DType, Quantization, Shape


class Element(IntEnum):
    """TOSA's integer types, numbered as in its flatbuffer. They carry no sign."""

    BOOL = 1
    INT4 = 2
    INT8 = 3
    INT16 = 4
    INT32 = 5
    INT48 = 6
    SHAPE = 10

    @classmethod
    def holding(cls, dtype: DType) -> "Element":
        by_bits = {4: cls.INT4, 8: cls.INT8, 16: cls.INT16, 32: cls.INT32, 64: cls.INT48}
        return cls.BOOL if dtype is DType.BOOL else by_bits[dtype.bits]

    @property
    def dtype(self) -> DType:
        return DType.INT64 if self >= Element.INT48 else DType[self.name]

    @property
    def bits(self) -> int:
        return 48 if self is Element.INT48 else self.dtype.bits

    def as_dtype(self, *, unsigned: bool) -> DType:
        return DType(f"u{self.dtype}") if unsigned else self.dtype

    def __str__(self) -> str:
        return self.name.lower()


class RoundingMode(IntEnum):
    SINGLE_ROUND = 1
    INEXACT_ROUND = 2
    DOUBLE_ROUND = 3


class ResizeMode(IntEnum):
    NEAREST = 1
    BILINEAR = 2


class NanMode(IntEnum):
    PROPAGATE = 1


@dataclass(frozen=True, eq=False)
class Tensor:
    """A constant has `data`. TOSA knows no scales: `quantization` travels in a `Location`."""

    name: str
    element: Element
    shape: Shape
    data: Array | None = field(default=None, repr=False)
    quantization: Quantization | None = None

    @property
    def array(self) -> Array:
        assert self.data is not None, f"{self.name} is not constant"
        return self.data


@dataclass(frozen=True, eq=False)
class Operator:
    """`kind` and the keys of `attributes` are the specification's names."""

    kind: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    attributes: Mapping[str, Any]
    layer: str


_INT16_EXTENSION = frozenset(
    {"ARGMAX", "AVG_POOL2D", "CLAMP", "CONCAT", "MAX_POOL2D", "RESIZE", "TABLE"}
)
"""The operators that take int16 only with the extension. So does all that touches int48."""


@dataclass(frozen=True, eq=False)
class Program:
    """Operators in execution order. Constants are operands here, not operators."""

    inputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    outputs: tuple[Tensor, ...]

    def steps(self) -> Iterator[Operator]:
        """The operators as files hold them: each constant is defined by one, before its use."""
        defined = set()
        for operator in self.operators:
            for tensor in operator.inputs:
                if tensor.data is not None and tensor not in defined:
                    defined.add(tensor)
                    kind = "CONST_SHAPE" if tensor.element is Element.SHAPE else "CONST"
                    yield Operator(kind, (), tensor, {}, operator.layer)
            yield operator

    @property
    def extensions(self) -> list[str]:
        """What it needs beyond the integer profile."""
        return sorted({name for operator in self.operators for name in _extensions(operator)})


def _extensions(operator: Operator) -> Iterator[str]:
    elements = [tensor.element for tensor in (*operator.inputs, operator.output)]
    wide = operator.kind in _INT16_EXTENSION and elements[0] is Element.INT16
    if wide or Element.INT48 in elements:
        yield "int16"
    if Element.INT4 in elements:
        yield "int4"
    if operator.attributes.get("rounding_mode") is RoundingMode.DOUBLE_ROUND:
        yield "doubleround"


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


_LOCATION_VERSION = 1
_LARGEST_SCALE = 2.0**127


class Location(NamedTuple):
    """What requant keeps, as JSON, in an operator's location: a text that TOSA leaves to its users.

    With its tensors' scales, a graph that is read back can take and give real values.
    """

    layer: str
    scales: dict[str, Quantization]


def format_location(operator: Operator) -> str:
    scales = {
        tensor.name: [tensor.quantization.scale, tensor.quantization.zero_point]
        for tensor in (*operator.inputs, operator.output)
        if tensor.quantization
    }
    fields = {"requant": _LOCATION_VERSION, "layer": operator.layer, "scales": scales}
    return json.dumps(fields, separators=(",", ":"))


def parse_location(text: str) -> Location:
    """Another tool's location, or a damaged one, tells nothing."""
    try:
        fields = json.loads(text)
        if fields["requant"] == _LOCATION_VERSION:
            scales = {
                name: Quantization.per_tensor(scale, zero_point)
                for name, (scale, zero_point) in fields["scales"].items()
                if 0 <= scale < _LARGEST_SCALE
            }
            return Location(str(fields["layer"]), scales)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        pass
    return Location("", {})
