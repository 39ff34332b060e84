"""Kernels that accept a layer and then compute nonsense, mostly from memory that they never set.

No lowering can predict that. Ours gives what the layer means, and the user is warned.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import DType, Node, Op
from requant.lowering.arithmetic import LITERT_REFERENCE, TFLITE_MICRO, Arithmetic
from requant.lowering.resize import reads_past_the_edge
from requant.support import diagnostics


class Fault(NamedTuple):
    arithmetics: tuple[Arithmetic, ...]
    operators: tuple[type[Op], ...]
    applies: Callable[[Node], object]
    symptom: str


def _takes(*dtypes: DType) -> Callable[[Node], bool]:
    return lambda node: tuple(each.dtype for each in node.inputs[: len(dtypes)]) == dtypes


_FAULTS = (
    Fault(
        (LITERT_REFERENCE, TFLITE_MICRO),
        (ops.ResizeBilinear,),
        lambda node: node.input.dtype is not DType.UINT8 and reads_past_the_edge(node),
        "the integer kernel reads past the edge of a picture that is enlarged so much",
    ),
    Fault(
        (LITERT_REFERENCE,),
        (ops.DepthwiseConv2D,),
        _takes(DType.INT16, DType.INT4),
        "LiteRT's int16 kernel reads int4 weights as if they were int8",
    ),
    Fault(
        (TFLITE_MICRO,),
        (ops.DepthwiseConv2D, ops.TransposeConv2D),
        _takes(DType.INT16, DType.INT8, DType.INT32),
        "TFLite Micro's int16 kernel reads an int32 bias as if it were int64",
    ),
    Fault(
        (TFLITE_MICRO,),
        (ops.Compare,),
        lambda node: node.op.relation is ops.Relation.GREATER and node.input.dtype is DType.INT16,
        "TFLite Micro's int16 kernel never sets its multipliers",
    ),
    Fault(
        (TFLITE_MICRO,),
        (ops.SpaceToBatch,),
        lambda node: node.input.is_quantized and np.any(node.op.margins),
        "TFLite Micro's kernel never sets the value that it pads with",
    ),
    Fault(
        (TFLITE_MICRO,),
        (ops.Add,),
        lambda node: node.input.dtype is DType.INT32 and node.op.activation != ops.UNCLAMPED,
        "TFLite Micro's int32 kernel skips its activation",
    ),
)


def warn_of_faults(node: Node, arithmetic: Arithmetic) -> None:
    for fault in _FAULTS:
        concerned = arithmetic in fault.arithmetics and isinstance(node.op, fault.operators)
        if concerned and fault.applies(node):
            diagnostics.warn(
                f"{node.layer} ({node.op.name}): {fault.symptom}, so the device will not compute "
                "what requant does. Quantize the float model with requant, which avoids this."
            )
