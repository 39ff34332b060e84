"""The reader of each ONNX operator, by family. Importing a family enters its readers."""

from collections.abc import Sequence

from onnx import NodeProto

from requant.formats.onnx.call import READERS, Call
from requant.formats.onnx.operators import (
    convolution,
    dense,
    elementwise,
    movement,
    quantization,
    reduction,
    resize,
)
from requant.formats.onnx.source import domain_of
from requant.formats.onnx.tensors import Declined
from requant.ir import Value

__all__ = [
    "WITH_BODIES",
    "apply_reader",
    "check_known",
    "convolution",
    "dense",
    "elementwise",
    "movement",
    "quantization",
    "reduction",
    "resize",
]

WITH_BODIES = ("If", "Attention", "RotaryEmbedding")
"""Operators that are read as the nodes they hold, or as those that the standard defines them by."""

_FOREIGN = {"com.microsoft": ("QuantizeLinear", "DequantizeLinear", "Gelu")}
_INTEGER_PREFIXES = ("QLinear", "QGemm", "ConvInteger", "MatMulInteger", "DynamicQuantize")


def check_known(node: NodeProto) -> None:
    kind, domain = node.op_type, domain_of(node.domain)
    if kind.startswith(_INTEGER_PREFIXES):
        raise Declined("of quantized models, only the QDQ format is read")
    if domain and kind not in _FOREIGN.get(domain, ()):
        raise Declined(f"operators of the domain {domain} are not supported")
    if kind not in READERS and kind not in WITH_BODIES:
        raise Declined("requant has no such operator")


def apply_reader(call: Call) -> Sequence[Value]:
    if quantization.is_given_codes(call):
        return quantization.apply_to_codes(call, apply_reader)
    reader = READERS[call.kind]
    is_computed = any(x and not x.is_constant for x in call.operands)
    if is_computed and call.x.dtype not in reader.types:
        raise Declined(f"it is not supported on {call.x.dtype}")
    if call.attribute("broadcast") and call.attribute("axis") is not None:
        raise Declined("it broadcasts as before opset 7")
    results = reader.read(call)
    return [results] if isinstance(results, Value) else results
