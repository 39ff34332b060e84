"""From a legal graph to the library's nodes.

An entry leaves its result in whatever range and shape the library gives. `emit_graph` adds the
requantize or the reshape that is then needed, and those that the library's layout calls for.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from requant import ops
from requant.ir import (
    Array,
    Builder,
    DType,
    Graph,
    Node,
    Quantization,
    Registry,
    Shape,
    TensorType,
    Value,
)
from requant.legalize.windows import padding_mode
from requant.lowering import LITERT_REFERENCE
from requant.numerics.tables import all_codes
from requant.numerics.windows import Pair
from requant.ops.pointwise import is_implied
from requant.ops.shapes import with_length
from requant.runtime.graph import GraphRuntime
from requant.support.errors import UnsupportedError
from requant.targets.hexagon.emitter import Emitted, Emitter, Operand, extent
from requant.targets.hexagon.graph import BOUND, RANK, HexagonGraph, PaddingMode, as_4d
from requant.targets.hexagon.layout import renew_halos
from requant.targets.hexagon.ranges import SIGNED_UNIT, UNIT, MinMax, filters_of, unsigned


def emit_graph(graph: Graph) -> HexagonGraph:
    e = Emitter()
    inputs = list(graph.inputs.values())
    types = [TensorType(DType.UINT8, as_4d(value.shape)) for value in inputs]
    for value, ref, type in zip(inputs, e.append("INPUT", [], types), types, strict=True):
        e.tensors[value] = Emitted(ref, type.shape, MinMax.of(value.type))

    for node in graph.nodes:
        e.layer = node.layer
        emit = OPERATORS.find(node.op)
        assert emit is not None
        emitted = emit(node, e)
        results = emitted if isinstance(emitted, list) else [emitted]
        for value, result in zip(node.outputs, results, strict=True):
            ranged = e.requantized(result, MinMax.of(value.type)) if value.is_quantized else result
            e.tensors[value] = e.reshaped(ranged, value.shape)

    e.layer = ""
    e.append("OUTPUT", [e.tensor(value) for value in graph.outputs.values()], [])
    emitted_graph = HexagonGraph(
        tuple(e.nodes),
        {port: _port_type(value) for port, value in graph.inputs.items()},
        {port: _port_type(value) for port, value in graph.outputs.items()},
    )
    return renew_halos(emitted_graph)


def _port_type(value: Value) -> TensorType:
    if not value.is_quantized:
        return TensorType(DType.INT32, value.shape)
    grid = Quantization.per_tensor(value.scale, value.zero_point - value.dtype.lowest)
    return TensorType(DType.UINT8, value.shape, grid)


OPERATORS: Registry[Callable[[Node[Any], Emitter], Emitted | list[Emitted]]] = Registry()

_NAMES: dict[type, str] = {
    ops.Add: "QuantizedAdd_8p8to8",
    ops.Sub: "QuantizedSub_8p8to8",
    ops.Minimum: "QuantizedMinimum_8",
    ops.Maximum: "QuantizedMaximum_8",
    ops.MaxPool: "QuantizedMaxPool_8",
    ops.AveragePool: "QuantizedAvgPool_8",
    ops.ReduceMin: "QuantizedMin_8",
    ops.ReduceMax: "QuantizedMax_8",
    ops.ArgMin: "ArgMin_8",
    ops.ArgMax: "ArgMax_8toInt32",
    ops.ResizeBilinear: "QuantizedResizeBilinear_8",
    ops.ResizeNearest: "ResizeNearestNeighbor_8",
    ops.SpaceToDepth: "SpaceToDepth_8",
    ops.DepthToSpace: "DepthToSpace_8",
    ops.SpaceToBatch: "SpaceToBatchND_8",
    ops.BatchToSpace: "BatchToSpaceND_8",
}


def _name(node: Node) -> str:
    return _NAMES[type(node.op)]


def _axis(axis: int, x: Value) -> int:
    return axis + RANK - x.rank


def _amounts(op: ops.Padding) -> Sequence[Pair]:
    return (((0, 0),) * RANK + op.amounts)[-RANK:]


def _padding(node: Node[ops.Windowed]) -> PaddingMode:
    mode = padding_mode(node)
    assert mode is not None
    return PaddingMode[mode]


def _move(
    e: Emitter,
    op: str,
    x: Emitted,
    *attributes: Operand,
    shape: Shape,
    padding: PaddingMode = PaddingMode.NA,
) -> Emitted:
    """The commonest form: the data, attributes, and then a range that passes through."""
    return e.add(op, x, *attributes, x.range, shape=shape, range=x.range, padding=padding)


def _supernode(
    node: Node[ops.Convolution],
    e: Emitter,
    op: str,
    arrange: Callable[[Array], Array],
    padding: PaddingMode,
    pads: Operand = None,
) -> Emitted:
    x, filters, output = e.tensor(node.input), filters_of(node), MinMax.of(node.output.type)
    product = (x, e.constant(arrange(filters.codes)), x.range, filters.range)
    geometry = (pads, extent(node.op.window.stride))
    finish = (e.constant(filters.bias), filters.bias_range, output, filters.channel_scales)
    shape = node.output.shape
    return e.add(op, *product, *geometry, *finish, shape=shape, range=output, padding=padding)


@OPERATORS.register(ops.Conv2D)
def convolution(node: Node[ops.Conv2D], e: Emitter) -> Emitted:
    def arrange(weights: Array) -> Array:
        return weights.transpose(1, 2, 3, 0)

    return _supernode(node, e, "Supernode_8x8p32to8", arrange, _padding(node))


@OPERATORS.register(ops.DepthwiseConv2D)
def depthwise_convolution(node: Node[ops.DepthwiseConv2D], e: Emitter) -> Emitted:
    def arrange(weights: Array) -> Array:
        return weights.reshape(*weights.shape[1:], 1)

    return _supernode(node, e, "DepthwiseSupernode_8x8p32to8", arrange, _padding(node))


@OPERATORS.register(ops.TransposeConv2D)
def transposed_convolution(node: Node[ops.TransposeConv2D], e: Emitter) -> Emitted:
    """With a stride, the library takes the trailing padding from the size of the result."""
    pads = [(before, before) for before, _ in node.op.window.padding]
    return _supernode(
        node, e, "QuantizedTransposeConv2d_8x8p32to8", np.asarray, PaddingMode.NA, pads
    )


@OPERATORS.register(ops.Add, ops.Sub)
def add(node: Node, e: Emitter) -> Emitted:
    """Given no output range, the library would choose one from the data that it has seen."""
    (a, b), output = map(e.tensor, node.inputs), MinMax.of(node.output.type)
    return e.add(_name(node), a, b, a.range, b.range, output, shape=node.output.shape, range=output)


@OPERATORS.register(ops.Mul)
def multiply(node: Node, e: Emitter) -> Emitted:
    a, b = map(e.tensor, node.inputs)
    output, shape = MinMax.of(node.output.type), node.output.shape
    factors = (a, b, a.range, b.range)
    wide = e.add("QuantizedMul_8x8to32", *factors, shape=shape, range=None, dtype=DType.INT32)
    return e.add("Requantize_32to8", wide, wide.range, output, shape=shape, range=output)


@OPERATORS.register(ops.Minimum, ops.Maximum)
def extreme(node: Node, e: Emitter) -> Emitted:
    """The operands are requantized first, as the kernel's own multiplier overflows from 8."""
    output = MinMax.of(node.output.type)
    a, b = (e.requantized(e.tensor(operand), output) for operand in node.inputs)
    return e.add(_name(node), a, b, output, output, output, shape=node.output.shape, range=output)


@OPERATORS.register(ops.Pool)
def pool(node: Node[ops.Pool], e: Emitter) -> Emitted:
    """An average may come in a narrower range, which is known only as it runs."""
    x, window = e.tensor(node.input), node.op.window
    operands = (x, x.range, extent(window.kernel), extent(window.stride))
    range = x.range if isinstance(node.op, ops.MaxPool) else None
    return e.add(
        _name(node), *operands, shape=node.output.shape, range=range, padding=_padding(node)
    )


def _reduced(node: Node[ops.Reduction]) -> tuple[list[int], Shape]:
    """The axes that a reduction collapses, and the shape that keeps them."""
    axes = [_axis(axis, node.input) for axis in node.op.axes]
    return axes, ops.Reduction(tuple(axes), keep_dims=True).shape(as_4d(node.input.shape))


@OPERATORS.register(ops.Mean, ops.Sum)
def mean(node: Node[ops.Mean | ops.Sum], e: Emitter) -> Emitted:
    """A sum has the codes of a mean with a finer scale."""
    x, y, (axes, shape) = e.tensor(node.input), node.output, _reduced(node)
    count = node.input.type.size // y.type.size if isinstance(node.op, ops.Sum) else 1
    range = MinMax.around(y.scale / count, y.zero_point, y.dtype)
    return e.add("QuantizedMean_8", x, x.range, axes, range, shape=shape, range=MinMax.of(y.type))


@OPERATORS.register(ops.ReduceMin, ops.ReduceMax)
def reduce(node: Node[ops.Reduction], e: Emitter) -> Emitted:
    x, (axes, shape) = e.tensor(node.input), _reduced(node)
    return e.add(_name(node), x, x.range, axes, shape=shape, range=x.range)


@OPERATORS.register(ops.ArgExtreme)
def arg_extreme(node: Node[ops.ArgExtreme], e: Emitter) -> Emitted:
    x, axis = e.tensor(node.input), _axis(node.op.axis, node.input)
    return e.indices(_name(node), x, axis, x.range, shape=with_length(x.shape, axis, 1))


@OPERATORS.register(ops.Softmax)
def softmax(node: Node[ops.Softmax], e: Emitter) -> Emitted:
    x = e.tensor(node.input)
    return e.add("QuantizedSoftmax_8", x, x.range, float(node.op.beta), shape=x.shape, range=UNIT)


@OPERATORS.register(ops.L2Normalize)
def l2_normalize(node: Node, e: Emitter) -> Emitted:
    """The vector kernel, L2Normalize_8, gets some rows wrong."""
    x = e.tensor(node.input)
    return e.add("L2Normalize_8_ref", x, x.range, shape=x.shape, range=SIGNED_UNIT)


@OPERATORS.register(ops.Pointwise)
def look_up(node: Node, e: Emitter) -> Emitted:
    """A table is exact, where the library's own tanh is two codes off and hard swish is missing."""
    return e.looked_up(e.tensor(node.input), table_of(node), MinMax.of(node.output.type))


@OPERATORS.register(ops.Clamp)
def clamp(node: Node[ops.Clamp], e: Emitter) -> Emitted:
    """The library's ReLUs keep their input's range, so a change of scale comes first."""
    op = node.op
    x, output = e.tensor(node.input), MinMax.of(node.output.type)
    if op.low != 0 and not is_implied(op, node.output):
        return e.looked_up(x, table_of(node), output)
    x = e.requantized(x, output)
    if is_implied(op, node.output):
        return x
    if op == ops.RELU:
        return e.add("QuantizedRelu_8", x, x.range, shape=x.shape, range=x.range)
    return e.add("QuantizedReluX_8", x, x.range, float(op.high), shape=x.shape, range=x.range)


@OPERATORS.register(ops.Quantize, ops.Reshape)
def relabel(node: Node, e: Emitter) -> Emitted:
    return e.tensor(node.input)


@OPERATORS.register(ops.Concat)
def concat(node: Node[ops.Concat], e: Emitter) -> Emitted:
    """Requantizing the parts rounds once; the library's union of their ranges would round twice."""
    output = MinMax.of(node.output.type)
    parts = [e.requantized(e.tensor(part), output) for part in node.inputs]
    bounds = [end for end in output for _ in parts]
    axis, shape = _axis(node.op.axis, node.output), node.output.shape
    return e.add("QuantizedConcat_8", axis, *parts, *bounds, shape=shape, range=output)


@OPERATORS.register(ops.Split)
def split(node: Node[ops.Split], e: Emitter) -> list[Emitted]:
    x, shape = e.tensor(node.input), as_4d(node.outputs[0].shape)
    results = [TensorType(DType.UINT8, shape)] * len(node.outputs) + [BOUND, BOUND]
    *parts, _, _ = e.append(
        "QuantizedSplit_8", [_axis(node.op.axis, node.input), x, x.range], results
    )
    return [Emitted(part, shape, x.range) for part in parts]


@OPERATORS.register(ops.Slice)
def slice_(node: Node[ops.Slice], e: Emitter) -> Emitted:
    x, shape = e.tensor(node.input), as_4d(node.output.shape)
    spans = ((ops.Span(),) * RANK + node.op.spans)[-RANK:]
    picks = [span.indices(length) for span, length in zip(spans, x.shape, strict=True)]
    starts, steps = [pick.start for pick in picks], [pick.step for pick in picks]
    if set(steps) == {1}:
        return _move(e, "QuantizedSlice_8", x, starts, shape, shape=shape)
    # A backward slice that reaches index 0 would stop at -1, which means the last index.
    stops = [max(pick.stop, 0) for pick in picks]
    open_stops = sum(1 << axis for axis, pick in enumerate(picks) if pick.stop < 0)
    bounds = (starts, stops, steps, 0, open_stops, 0)
    return _move(e, "QuantizedStridedSlice_8", x, *bounds, shape=shape)


@OPERATORS.register(ops.Pad)
def pad(node: Node[ops.Pad], e: Emitter) -> Emitted:
    x = e.tensor(node.input)
    fill = ops.real_values(node.inputs[1]).item() if len(node.inputs) > 1 else 0.0
    ends = MinMax.of(node.input.type)
    operands = (x, x.range, _amounts(node.op), min(max(fill, ends.low), ends.high) or None)
    return e.add("QuantizedPad_8", *operands, shape=node.output.shape, range=x.range)


@OPERATORS.register(ops.MirrorPad)
def mirror_pad(node: Node[ops.MirrorPad], e: Emitter) -> Emitted:
    mode = PaddingMode.MIRROR_SYMMETRIC if node.op.repeat_edge else PaddingMode.MIRROR_REFLECT
    x, shape = e.tensor(node.input), node.output.shape
    return _move(e, "MirrorPad_8", x, _amounts(node.op), shape=shape, padding=mode)


@OPERATORS.register(ops.Transpose)
def transpose(node: Node[ops.Transpose], e: Emitter) -> Emitted:
    x = node.input
    order = [*range(RANK - x.rank), *(_axis(axis, x) for axis in node.op.order)]
    return _move(e, "Transpose_8", e.tensor(x), order, shape=node.output.shape)


@OPERATORS.register(ops.Tile, ops.Broadcast)
def tile(node: Node, e: Emitter) -> Emitted:
    x, shape = e.tensor(node.input), as_4d(node.output.shape)
    repeats = [whole // part for whole, part in zip(shape, x.shape, strict=True)]
    return _move(e, "QuantizedTile_8", x, repeats, shape=shape)


@OPERATORS.register(ops.Gather)
def gather(node: Node[ops.Gather], e: Emitter) -> Emitted:
    """The library drops leading ones from shapes, which does no harm once the axis is the third."""
    x, indices = node.inputs
    axis = node.op.axis
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    table = e.reshaped(e.tensor(x), (1, outer, x.shape[axis], inner))
    operands = (indices.array.astype(np.int32).ravel(), table, table.range, 2, 1)
    return e.add("Gather_8", *operands, shape=(outer, indices.type.size, inner), range=table.range)


@OPERATORS.register(ops.DepthShuffle)
def depth_shuffle(node: Node[ops.DepthShuffle], e: Emitter) -> Emitted:
    return _move(e, _name(node), e.tensor(node.input), node.op.block, shape=node.output.shape)


@OPERATORS.register(ops.BatchShuffle)
def batch_shuffle(node: Node[ops.BatchShuffle], e: Emitter) -> Emitted:
    x, op = e.tensor(node.input), node.op
    return _move(e, _name(node), x, op.block, op.margins, shape=node.output.shape)


@OPERATORS.register(ops.Resize)
def resize(node: Node[ops.Resize], e: Emitter) -> Emitted:
    x = e.tensor(node.input)
    operands = (x, node.op.size, x.range, int(node.op.align_corners))
    return e.add(_name(node), *operands, shape=node.output.shape, range=x.range)


def table_of(node: Node) -> Array:
    """The uint8 result for each uint8 code: LiteRT's or, where it has no kernel, the nearest."""
    x, y = node.input, node.output
    codes = all_codes(x.dtype)
    b = Builder()
    b.layer = node.layer
    result = b.add(node.op, b.input("x", replace(x.type, shape=codes.shape)), like=y.type)
    try:
        runtime = GraphRuntime(b.finish({"y": result}), LITERT_REFERENCE, threads=1, engine="numpy")
    except UnsupportedError:
        with np.errstate(all="ignore"):
            real = np.nan_to_num(node.op.evaluate(x.quantization.dequantize(codes)))
        return unsigned(y.quantization.quantize(real, y.dtype))
    return unsigned(runtime.run({"x": codes[None]})["y"][0])
