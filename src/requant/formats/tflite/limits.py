"""What the IR can say in one operator and a TFLite file cannot, whichever runtime reads it."""

from requant import ops
from requant.formats.tflite.builtins import FUSED_ACTIVATIONS, builtin_for
from requant.formats.tflite.recurrent import is_fused
from requant.formats.tflite.write_operators import has_writer
from requant.ir import DType, Graph, Node, Op, Rewriter, Value
from requant.legalize import Limit, Limits, Phase, always, during, elementwise, windows
from requant.legalize.windows import has_odd_padding, is_dilated
from requant.lowering import LITERT_REFERENCE
from requant.lowering.pointwise import table_of_meaning
from requant.lowering.term import Term
from requant.numerics.tables import all_codes
from requant.passes import loops
from requant.passes.batch import keeping_batch_open

_PADDING = "TFLite's padding is SAME or VALID"


def _holds_reals(value: Value) -> bool:
    return value.dtype.is_float or value.is_quantized


def _cannot_fuse(node: Node[ops.Activated]) -> bool:
    """Some kernels for plain integers ignore even the activations that a file can hold."""
    fusable = FUSED_ACTIVATIONS if _holds_reals(node.output) else [ops.UNCLAMPED]
    return node.op.activation not in fusable


def _is_no_relu(node: Node[ops.Clamp]) -> bool:
    """TFLite's other two ReLUs are missing from Micro, and from LiteRT in int16."""
    return not (_holds_reals(node.input) and node.op in (ops.RELU, ops.RELU6))


def _needs_table(node: Node) -> bool:
    row = builtin_for(node.op)
    return node.input.is_quantized and not (row and row.takes_codes)


def _gather_from_table(node: Node[ops.Pointwise], b: Rewriter) -> Value:
    """The table is the one that the executor looks the codes up in."""
    x, y = node.input, node.output
    table = table_of_meaning(node, LITERT_REFERENCE, Term(b, all_codes(x.dtype)))
    assert isinstance(table, Term)
    places = b.add(
        ops.Sub(), b.add(ops.Cast(DType.INT32), x), b.constant(x.dtype.lowest, DType.INT32)
    )
    return b.add(ops.Gather(0), b.constant(table.value().array, y.dtype, y.quantization), places)


FORMAT_LIMITS = Limits(
    during(
        Phase.FINISHED,
        Limit(
            ops.Activated,
            _cannot_fuse,
            "TFLite cannot fuse its activation",
            elementwise.activation_by_extremes,
        ),
        Limit(ops.Clamp, _is_no_relu, "TFLite has no such ReLU", elementwise.clamp_by_extremes),
        Limit(ops.Pointwise, _needs_table, "TFLite has no integer form of it", _gather_from_table),
        Limit(
            ops.FakeQuant,
            always,
            "FAKE_QUANT has neither channels nor narrow ranges",
            elementwise.quantize_and_dequantize,
        ),
        Limit(ops.Conv2D, has_odd_padding, _PADDING, windows.pad_before_convolution),
        Limit(ops.DepthwiseConv2D, has_odd_padding, _PADDING, windows.pad_before_convolution),
        Limit(ops.MaxPool, has_odd_padding, _PADDING, windows.pad_before_max_pool),
        Limit(ops.AveragePool, has_odd_padding, _PADDING, windows.pad_before_average_pool),
        Limit(
            ops.TransposeConv2D,
            is_dilated,
            "it is dilated, and its weights are not constant",
            windows.spread_dilated_kernel,
        ),
        Limit(
            ops.TransposeConv2D,
            has_odd_padding,
            _PADDING,
            windows.crop_after_transposed_convolution,
        ),
        Limit(
            ops.Recurrent,
            lambda node: not is_fused(node.op),
            "TFLite's fused layer cannot be given a state",
            loops.recurrence_by_scan.apply,
        ),
        Limit(
            ops.Scan, lambda node: node.op.steps == 1, "one step needs no loop", loops.unroll.apply
        ),
        Limit(ops.Scan, loops.has_sequences, "WHILE has no sequences", loops.sequences_to_queues),
        Limit(Op, lambda node: not has_writer(node.op), "TFLite has no such operator"),
    )
)


def with_own_outputs(graph: Graph) -> Graph:
    """Runtimes want each output in a tensor of its own, which an operator writes."""
    return keeping_batch_open(graph, _copy_shared_outputs)


def _copy_shared_outputs(graph: Graph) -> Graph:
    b, outputs, taken = Rewriter(graph), dict(graph.outputs), set()
    b.inputs, b.nodes = dict(graph.inputs), list(graph.nodes)
    for port, value in graph.public_outputs.items():
        is_own = value.producer and value not in taken
        outputs[port] = value if is_own else b.add(ops.Reshape(value.shape), value, name=port)
        taken.add(value)
    return b.finish_as(graph, outputs)
