"""The integer primitives: all that the executor runs, each with its plain NumPy meaning.

They live in the same IR as operators. A value may still carry a scale, for whoever reads the
results, but no primitive looks at it.
"""

from requant import ops
from requant.ir import Op
from requant.prims.accumulation import (
    Conv,
    DepthwiseConv,
    Fold,
    MatMul,
    Product,
    Reduce,
    TransposeConv,
    WindowAverage,
    WindowMax,
    WindowProduct,
    WindowReduce,
)
from requant.prims.elementwise import (
    Clip,
    Combine,
    Convert,
    Elementwise,
    Function,
    Interpolate,
    LeadingZeros,
    Lookup,
    MultiplyAdd,
    Rescale,
)

SHARED_WITH_OPERATORS: tuple[type[Op], ...] = (
    ops.Concat,
    ops.Gather,
    ops.Pad,
    ops.Reshape,
    ops.Select,
    ops.Slice,
    ops.Tile,
    ops.Transpose,
)
"""Operators that serve as primitives too, on codes. A Pad then has its fill as an operand."""


def is_primitive(op: Op) -> bool:
    own = (Elementwise, Product, Reduce, WindowReduce)
    return isinstance(op, own + SHARED_WITH_OPERATORS)


__all__ = [
    "SHARED_WITH_OPERATORS",
    "Clip",
    "Combine",
    "Conv",
    "Convert",
    "DepthwiseConv",
    "Elementwise",
    "Fold",
    "Function",
    "Interpolate",
    "LeadingZeros",
    "Lookup",
    "MatMul",
    "MultiplyAdd",
    "Product",
    "Reduce",
    "Rescale",
    "TransposeConv",
    "WindowAverage",
    "WindowMax",
    "WindowProduct",
    "WindowReduce",
    "is_primitive",
]
