"""From our operators to TFLite's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from requant import ops
from requant.formats.tflite.builder import Operand, SubgraphBuilder, integers
from requant.formats.tflite.builtins import FUSED_ACTIVATIONS, builtin_for
from requant.formats.tflite.carried import Carried
from requant.formats.tflite.schema import ABSENT, TYPE_CODES, Table, listed, tfl
from requant.formats.tflite.versions import has_narrow_bias, traits_of
from requant.ir import DType, Node, Op, Quantization, Registry, TensorType, Value
from requant.legalize.windows import padding_mode
from requant.passes.movement import span_of

Writer = Callable[[Node[Any], SubgraphBuilder], None]
WRITERS: Registry[Writer] = Registry()


def has_writer(op: Op) -> bool:
    if isinstance(op, ops.Opaque):
        return isinstance(op.payload, Carried)
    return WRITERS.find(op) is not _from_row or builtin_for(op) is not None


def _emit(
    builtin: str,
    operands: Sequence[Operand],
    node: Node,
    out: SubgraphBuilder,
    options: Table = None,
) -> None:
    out.add(builtin, operands, node.outputs, options, traits_of(node))


@WRITERS.register(Op)
def _from_row(node: Node, out: SubgraphBuilder) -> None:
    row = builtin_for(node.op)
    assert row is not None
    operands: list[Operand] = list(node.inputs)
    if row.operand:
        operands.insert(1, getattr(node.op, row.operand))
    options = getattr(tfl, f"{row.options}OptionsT")() if row.options else None
    for name, field in row.fields.items():
        setattr(options, field, _to_field(getattr(node.op, name)))
    if isinstance(node.op, ops.Add | ops.Sub) and options and node.input.dtype is DType.INT16:
        options.potScaleInt16 = False  # or powers of two would take a kernel that only shifts
    has_fill = isinstance(node.op, ops.Pad) and len(node.inputs) == 2
    _emit("PADV2" if has_fill else row.name, operands, node, out, options)


def _to_field(attribute: object) -> object:
    match attribute:
        case ops.Clamp():
            return FUSED_ACTIVATIONS.index(attribute)
        case DType():
            return TYPE_CODES[attribute]
    return attribute


def _window_fields(node: Node[ops.Convolution | ops.Pool]) -> dict[str, object]:
    mode = padding_mode(node)
    assert mode is not None
    return {
        "padding": getattr(tfl.Padding, mode),
        "strideH": node.op.window.stride[0],
        "strideW": node.op.window.stride[1],
        "fusedActivationFunction": _to_field(node.op.activation),
    }


def _convolution_fields(node: Node[ops.Convolution]) -> dict[str, object]:
    rows, columns = node.op.window.dilation
    return {**_window_fields(node), "dilationHFactor": rows, "dilationWFactor": columns}


def _bias_type(node: Node) -> int:
    """The default, which names no type at all, suits all but int32 biases in 16x8."""
    return TYPE_CODES[DType.INT32] if has_narrow_bias(node) else 0


def _with_bias(node: Node) -> Sequence[Value]:
    """The operands of a convolution, whose kernels insist on a bias."""
    if len(node.inputs) == 3:
        return node.inputs
    (x, weights), dtype, grid = node.inputs, DType.FLOAT32, None
    if x.is_quantized and weights.is_quantized:
        dtype = DType.INT64 if x.dtype is DType.INT16 else DType.INT32
        scales = x.scale * np.array(weights.quantization.scales)
        if len(scales) == 1:
            grid = Quantization.per_tensor(scales[0])
        else:
            grid = Quantization.per_channel(scales, 0)
    zeros = np.zeros(node.output.shape[-1], dtype.numpy)
    return x, weights, Value("", TensorType(dtype, zeros.shape, grid), data=zeros)


@WRITERS.register(ops.Conv2D)
def _convolution(node: Node[ops.Conv2D], out: SubgraphBuilder) -> None:
    options = tfl.Conv2DOptionsT(**_convolution_fields(node), quantizedBiasType=_bias_type(node))
    _emit("CONV_2D", _with_bias(node), node, out, options)


@WRITERS.register(ops.DepthwiseConv2D)
def _depthwise_convolution(node: Node[ops.DepthwiseConv2D], out: SubgraphBuilder) -> None:
    multiplier = node.output.shape[3] // node.input.shape[3]
    options = tfl.DepthwiseConv2DOptionsT(**_convolution_fields(node), depthMultiplier=multiplier)
    _emit("DEPTHWISE_CONV_2D", _with_bias(node), node, out, options)


@WRITERS.register(ops.TransposeConv2D)
def _transposed_convolution(node: Node[ops.TransposeConv2D], out: SubgraphBuilder) -> None:
    x, weights, *bias = node.inputs
    options = tfl.TransposeConvOptionsT(**_window_fields(node), quantizedBiasType=_bias_type(node))
    _emit("TRANSPOSE_CONV", [_result_shape(node, out), weights, x, *bias], node, out, options)


@WRITERS.register(ops.FullyConnected)
def _fully_connected(node: Node[ops.FullyConnected], out: SubgraphBuilder) -> None:
    x, weights, bias = (*node.inputs, None)[:3]
    options = tfl.FullyConnectedOptionsT(
        fusedActivationFunction=_to_field(node.op.activation),
        keepNumDims=node.op.keep_dims,
        asymmetricQuantizeInputs=node.input.dtype.is_float and node.inputs[1].is_quantized,
        quantizedBiasType=_bias_type(node),
    )
    _emit("FULLY_CONNECTED", [x, weights, bias], node, out, options)


@WRITERS.register(ops.Pool)
def _pool(node: Node[ops.Pool], out: SubgraphBuilder) -> None:
    rows, columns = node.op.window.kernel
    options = tfl.Pool2DOptionsT(**_window_fields(node), filterHeight=rows, filterWidth=columns)
    builtin = "MAX_POOL_2D" if isinstance(node.op, ops.MaxPool) else "AVERAGE_POOL_2D"
    _emit(builtin, node.inputs, node, out, options)


@WRITERS.register(ops.Reshape)
def _reshape(node: Node[ops.Reshape], out: SubgraphBuilder) -> None:
    to = node.op.to if out.open_axes(node.output) else node.output.shape
    _emit("RESHAPE", [node.input, to], node, out)


@WRITERS.register(ops.Split)
def _split(node: Node[ops.Split], out: SubgraphBuilder) -> None:
    axis, lengths = node.op.axis, node.op.lengths
    if len(set(lengths)) == 1:
        _emit("SPLIT", [axis, node.input], node, out, tfl.SplitOptionsT(len(lengths)))
    else:
        _emit("SPLIT_V", [node.input, lengths, axis], node, out, tfl.SplitVOptionsT(len(lengths)))


@WRITERS.register(ops.Slice)
def _slice(node: Node[ops.Slice], out: SubgraphBuilder) -> None:
    x, spans = node.input, node.op.spans
    picks = [span.indices(length) for span, length in zip(spans, x.shape, strict=True)]
    open_axes = out.open_axes(x)
    if not open_axes and all(pick.step == 1 for pick in picks):
        _emit("SLICE", [x, [pick.start for pick in picks], node.output.shape], node, out)
        return
    # Along an open axis the bounds must stay relative to its ends.
    bounds = [spans[axis] if axis in open_axes else span_of(p) for axis, p in enumerate(picks)]
    starts, stops, steps = zip(*bounds, strict=True)
    options = tfl.StridedSliceOptionsT(beginMask=_mask(starts), endMask=_mask(stops))
    _emit("STRIDED_SLICE", [x, _bounds(starts), _bounds(stops), steps], node, out, options)


def _mask(bounds: Sequence[int | None]) -> int:
    return sum(1 << axis for axis, bound in enumerate(bounds) if bound is None)


def _bounds(bounds: Sequence[int | None]) -> list[int]:
    return [min(max(bound or 0, DType.INT32.lowest), DType.INT32.highest) for bound in bounds]


@WRITERS.register(ops.Broadcast)
def _broadcast(node: Node, out: SubgraphBuilder) -> None:
    _emit("BROADCAST_TO", [node.input, _result_shape(node, out)], node, out)


def _result_shape(node: Node, out: SubgraphBuilder) -> Operand:
    """The result's shape as an operand. Its open lengths are the input's, when the model runs."""
    x, lengths = node.input, list[Operand](node.output.shape)
    if not out.open_axes(node.output):
        return node.output.shape
    measured, shape = integers((x.rank,)), integers((len(lengths),))
    out.add("SHAPE", [x], [measured], tfl.ShapeOptionsT(TYPE_CODES[DType.INT32]))
    for axis in out.open_axes(node.output):
        start, length = axis + x.rank - len(lengths), integers(())
        bounds = [[start], [start + 1], [1]]
        options = tfl.StridedSliceOptionsT(shrinkAxisMask=1)
        out.add("STRIDED_SLICE", [measured, *bounds], [length], options)
        lengths[axis] = length
    out.add("PACK", lengths, [shape], tfl.PackOptionsT(len(lengths)))
    return shape


@WRITERS.register(ops.BatchShuffle)
def _batch_shuffle(node: Node[ops.BatchShuffle], out: SubgraphBuilder) -> None:
    builtin = "SPACE_TO_BATCH_ND" if isinstance(node.op, ops.SpaceToBatch) else "BATCH_TO_SPACE_ND"
    _emit(builtin, [node.input, node.op.block, node.op.margins], node, out)


@WRITERS.register(ops.Select)
def _select(node: Node, out: SubgraphBuilder) -> None:
    if_true, if_false, condition = node.inputs
    _emit("SELECT_V2", [condition, if_true, if_false], node, out)


@WRITERS.register(ops.TopK)
def _top_k(node: Node[ops.TopK], out: SubgraphBuilder) -> None:
    values = Value("", replace(node.input.type, shape=node.output.shape))
    out.add("TOPK_V2", [node.input, node.op.count], [values, node.output], None, traits_of(node))


@WRITERS.register(ops.Cast)
def _cast(node: Node, out: SubgraphBuilder) -> None:
    _emit("CAST", node.inputs, node, out)


@WRITERS.register(ops.Opaque)
def _opaque(node: Node[ops.Opaque], out: SubgraphBuilder) -> None:
    carried = node.op.payload
    assert isinstance(carried, Carried)
    file, tensors, source = carried.file, carried.subgraph.tensors, carried.operator
    results = listed(source.outputs)
    values = dict(zip([*carried.computed, *results], node.inputs + node.outputs, strict=True))

    def place(index: int) -> int:
        if index not in values:
            return ABSENT if index == ABSENT else out.copied_index(file, tensors[index])
        placed = out.index(values[index])
        if values[index].dtype is DType.FOREIGN:
            for field in ("type", "quantization", "variantTensors"):
                setattr(out.tensors[placed], field, getattr(tensors[index], field))
        return placed

    operator = out.file.copy_operator(file, source)
    with out.updating(ops.held_states(node)) as variables:
        values |= zip((carried.computed[i] for i in node.op.updates), variables, strict=True)
        operator.inputs = list(map(place, listed(source.inputs)))
        operator.outputs = list(map(place, results[: len(results) - len(variables)]))
        operator.intermediates = list(map(place, listed(source.intermediates))) or None
        for index, placed in zip(results, operator.outputs, strict=False):
            out.tensors[placed].shapeSignature = tensors[index].shapeSignature
        out.operators.append(operator)
