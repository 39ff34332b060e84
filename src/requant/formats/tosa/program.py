"""A TOSA graph as a plain list of operators: what both spellings write, and the reader reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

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
    """A constant has `data`. TOSA knows no scales: `quantization` travels in `locations`."""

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
