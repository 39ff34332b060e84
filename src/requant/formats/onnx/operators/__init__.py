"""The reader of each ONNX operator, by family."""

from collections.abc import Sequence

from onnx import NodeProto

from requant.formats.importer import DeclinedError
from requant.formats.onnx.call import OPERAND_TYPES, READERS, OnnxCall
from requant.formats.onnx.operators import (  # noqa: F401 (they enter their readers)
    convolution,
    dense,
    elementwise,
    indexing,
    movement,
    quantization,
    recurrent,
    reduction,
    resize,
    volumes,
)
from requant.formats.onnx.operators.control_flow import WITH_BODIES
from requant.formats.onnx.parser import domain_of
from requant.ir import Value

_FOREIGN = {"com.microsoft": ("QuantizeLinear", "DequantizeLinear", "Gelu")}
_INTEGER_PREFIXES = ("QLinear", "QGemm", "ConvInteger", "MatMulInteger", "DynamicQuantize")


def check_known(node: NodeProto) -> None:
    kind, domain = node.op_type, domain_of(node.domain)
    if kind.startswith(_INTEGER_PREFIXES):
        raise DeclinedError("of quantized models, only the QDQ format is read")
    if domain and kind not in _FOREIGN.get(domain, ()):
        raise DeclinedError(f"operators of the domain {domain} are not supported")
    if kind not in READERS and kind not in WITH_BODIES:
        raise DeclinedError("requant has no such operator")


def apply_reader(call: OnnxCall) -> Sequence[Value]:
    if quantization.is_given_codes(call):
        return quantization.apply_to_codes(call, apply_reader)
    is_computed = any(x and not x.is_constant for x in call.operands)
    if is_computed and call.x.dtype not in OPERAND_TYPES[call.kind]:
        raise DeclinedError(f"it is not supported on {call.x.dtype}")
    if call.attribute("broadcast") and call.attribute("axis") is not None:
        raise DeclinedError("it broadcasts as before opset 7")
    results = READERS[call.kind](call)
    return [results] if isinstance(results, Value) else results
