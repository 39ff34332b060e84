"""One operator of a file as its reader sees it, and whether its types make sense together.

Later stages rely on the latter: a node is float, or integer with every scale that it needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from requant import ops
from requant.formats.importer import Call, DeclinedError, SourceGraph, require
from requant.formats.tflite.builtins import FUSED_ACTIVATIONS
from requant.formats.tflite.schema import Table, tfl
from requant.ir import Array, Builder, DType, Node, Op, TensorType, Value
from requant.ops import Clamp

Subgraph = SourceGraph[int, Table]


def only_if(condition: object) -> None:
    """Otherwise the operator is carried along as it is."""
    if not condition:
        raise DeclinedError("no operator of ours means exactly this")


@dataclass(frozen=True)
class TfliteCall(Call):
    operator: Table
    names: Sequence[str]
    types: Sequence[TensorType]
    """The results' names and types, as the file declares them."""
    intermediates: Sequence[TensorType]
    subgraph: Callable[[int], Subgraph]
    """Another subgraph of the file, by its index."""

    def options(self, table: str) -> Table:
        kind = getattr(tfl, f"{table}OptionsT")
        stored = self.operator.builtinOptions
        return stored if isinstance(stored, kind) else kind()

    def activation(self, code: int) -> Clamp:
        only_if(0 <= code < len(FUSED_ACTIVATIONS))
        return FUSED_ACTIVATIONS[code]

    def finish(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        """Apply the operator that gives the layer's results."""
        draft = Builder()  # so that the results' names stay free, should the layer be carried
        draft.layer = self.b.layer
        draft.add_many(op, *inputs, like=self.types)
        _check_types(draft.nodes[0])
        return self.b.add_many(op, *inputs, like=self.types, names=self.names)

    def moved(self, result: Value) -> tuple[Value, ...]:
        """Let values that were only moved be the layer's result, on the grid that it declares."""
        if result.type.quantization == self.types[0].quantization:
            return (result,)
        return self.finish(ops.Reshape(result.shape), result)

    def fold(self, data: Array) -> tuple[Value, ...]:
        """Let a constant be the layer's result."""
        (type,), (name,) = self.types, self.names
        return (self.b.constant(data, type.dtype, type.quantization, name=name),)


_ON_PLAIN_INTEGERS = (
    ops.Abs,
    ops.ArgExtreme,
    ops.BinaryArithmetic,
    ops.Compare,
    ops.Maximum,
    ops.Minimum,
    ops.Movement,
    ops.Neg,
    ops.Reduction,
    ops.ResizeNearest,
    ops.Select,
    ops.SquaredDifference,
)
_WIDENING = (ops.Softmax, ops.FullyConnected, ops.BatchMatMul, ops.Gather)


def _check_types(node: Node) -> None:
    """Refuse what no runtime takes, and give up on what only a runtime understands."""
    op, x = node.op, node.input
    if isinstance(op, ops.Conversion):
        _check_conversion(node)
        return
    data = _data(node)
    if expected := op.dtype(*(value.dtype for value in node.inputs)):
        result = node.output
        require(result.dtype is expected and not result.is_quantized, f"it must give {expected}")
    else:
        only_if(node.outputs[0].dtype is x.dtype or not isinstance(op, _WIDENING))
        data += node.outputs
    kinds = {value.dtype for value in data}
    require(len(kinds) == 1, f"it mixes {' and '.join(sorted(map(str, kinds)))}")
    if x.dtype.is_float:
        only_if(x.dtype is DType.FLOAT32)
    elif any(value.is_quantized for value in data):
        only_if(isinstance(op, ops.Movement) or x.dtype.bits in (8, 16))
        bare = [value.name for value in data if not value.is_quantized]
        only_if(not bare or not isinstance(op, ops.Movement))  # moving codes takes no scale
        require(not bare, f"{' and '.join(bare)} should have a scale, as the rest do")
        only_if(all(value.quantization.axis is None for value in data))
    else:
        only_if(isinstance(op, _ON_PLAIN_INTEGERS))
        only_if(
            x.dtype is not DType.BOOL or isinstance(op, ops.Movement | ops.Select | ops.Compare)
        )
    if isinstance(op, ops.Weighted | ops.BatchMatMul | ops.Prelu):
        _check_parameters(node)


def _data(node: Node) -> list[Value]:
    """The operands that have the type of the first."""
    if isinstance(node.op, ops.Weighted | ops.BatchMatMul | ops.Prelu | ops.Gather):
        return [node.input]
    return list(node.inputs[:2] if isinstance(node.op, ops.Select) else node.inputs)


def _check_conversion(node: Node) -> None:
    x, result = node.input, node.output
    match node.op:
        case ops.Quantize():
            fits = result.is_quantized and (x.is_quantized or x.dtype is DType.FLOAT32)
        case ops.Dequantize():
            fits = result.dtype is DType.FLOAT32 and (x.is_quantized or x.dtype is DType.FLOAT16)
        case ops.FakeQuant():
            fits = x.dtype is result.dtype is DType.FLOAT32
        case _:
            fits = True
    require(fits, f"it cannot turn {x.type} into {result.type}")


def _check_parameters(node: Node) -> None:
    x, weights, *bias = node.inputs
    if x.is_quantized:
        require(weights.is_quantized, f"{weights.name} has no scale")
        only_if(weights.dtype.bits <= 16)
        only_if(weights.quantization.axis in (None, getattr(node.op, "channel_axis", None)))
        bias_types: tuple[DType, ...] = (DType.INT32, DType.INT64)
    else:
        is_hybrid = weights.is_quantized and not isinstance(node.op, ops.Prelu)
        only_if(weights.dtype is DType.FLOAT32 or (is_hybrid and weights.is_constant))
        only_if(weights.dtype is not DType.UINT8)  # the first hybrid files call int8 so
        bias_types = (DType.FLOAT32,)
    require(all(value.dtype in bias_types for value in bias), f"its bias does not suit {x.dtype}")
