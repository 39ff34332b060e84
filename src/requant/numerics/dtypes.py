"""Element types, and how NumPy holds them."""

from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Shape = tuple[int, ...]


class DType(Enum):
    """An element type. INT4 is held one code to a byte; only files pack it."""

    BOOL = "bool"
    INT4 = "int4"
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"
    UINT16 = "uint16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FOREIGN = "object"
    """What only opaque operators touch: a resource handle, a string, a complex number."""

    @classmethod
    def of(cls, array: Array) -> "DType":
        return cls(array.dtype.name)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype("int8" if self is DType.INT4 else self.value)

    @cached_property
    def bits(self) -> int:
        return 4 if self is DType.INT4 else 8 * self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.numpy.kind == "f"

    @cached_property
    def is_integer(self) -> bool:
        return self.numpy.kind in "iu"

    @cached_property
    def lowest(self) -> int:
        assert self.is_integer, self
        return -(1 << (self.bits - 1)) if self.numpy.kind == "i" else 0

    @cached_property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    def __str__(self) -> str:
        return self.value
