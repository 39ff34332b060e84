"""The one ONNX node that stands for each operator.

The provider takes a quantized layer only as DequantizeLinear, one node and QuantizeLinear.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from requant import ops
from requant.ir import Node, Registry, Value
from requant.numerics.windows import Window
from requant.passes.layout import TO_NCHW
from requant.passes.layout.permutations import permuted_type
from requant.targets.qnn.passes import ChannelsFirst

if TYPE_CHECKING:
    from requant.targets.qnn.assembler import Assembler

OPERATORS: Registry[Callable[[Node[Any], "Assembler"], None]] = Registry()

_NAMES: dict[type, str] = {
    ops.Abs: "Abs",
    ops.Add: "Add",
    ops.ArgMax: "ArgMax",
    ops.ArgMin: "ArgMin",
    ops.AveragePool: "AveragePool",
    ops.BatchMatMul: "MatMul",
    ops.DepthToSpace: "DepthToSpace",
    ops.Clamp: "Relu",
    ops.Cos: "Cos",
    ops.Div: "Div",
    ops.Elu: "Elu",
    ops.Exp: "Exp",
    ops.HardSwish: "HardSwish",
    ops.Log: "Log",
    ops.LogSoftmax: "LogSoftmax",
    ops.Logistic: "Sigmoid",
    ops.L2Normalize: "LpNormalization",
    ops.Maximum: "Max",
    ops.MaxPool: "MaxPool",
    ops.Mean: "ReduceMean",
    ops.Minimum: "Min",
    ops.Mul: "Mul",
    ops.Neg: "Neg",
    ops.Prelu: "PRelu",
    ops.ReduceMax: "ReduceMax",
    ops.ReduceMin: "ReduceMin",
    ops.Sin: "Sin",
    ops.Softmax: "Softmax",
    ops.SpaceToDepth: "SpaceToDepth",
    ops.Sqrt: "Sqrt",
    ops.Sub: "Sub",
    ops.Sum: "ReduceSum",
    ops.Tanh: "Tanh",
}

_RELATIONS = {
    ops.Relation.EQUAL: "Equal",
    ops.Relation.LESS: "Less",
    ops.Relation.LESS_EQUAL: "LessOrEqual",
    ops.Relation.GREATER: "Greater",
    ops.Relation.GREATER_EQUAL: "GreaterOrEqual",
}


def write_node(node: Node, a: "Assembler") -> None:
    write = OPERATORS.find(node.op)
    assert write is not None
    a.layer = node.layer
    write(node, a)


def _write(node: Node, a: "Assembler", op_type: str, *extra: str, **attributes: Any) -> None:
    """A node that reads the operator's own operands, and then `extra`."""
    a.compute(op_type, [*map(a.real, node.inputs), *extra], node.outputs, **attributes)


def _name(node: Node) -> str:
    return _NAMES[type(node.op)]


def _sliding(window: Window) -> dict[str, Any]:
    (top, bottom), (left, right) = window.padding
    pads = (top, left, bottom, right)
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": pads}


def _reordered(weights: Value, order: tuple[int, ...]) -> Value:
    type = permuted_type(weights.type, order)
    return Value(weights.name, type, data=weights.array.transpose(order))


@OPERATORS.register(ChannelsFirst)
def unwrap(node: Node[ChannelsFirst], a: "Assembler") -> None:
    inner = Node(node.op.inner, node.inputs, node.outputs, node.layer)
    if isinstance(inner.op, ops.Normalization):
        _write(inner, a, _name(inner), axis=1)
    else:
        write_node(inner, a)


@OPERATORS.register(*(op for op in _NAMES if issubclass(op, ops.Pointwise)))
@OPERATORS.register(ops.Normalization, ops.BatchMatMul)
@OPERATORS.register(ops.BinaryArithmetic, ops.Minimum, ops.Maximum, ops.Prelu)
def as_it_is(node: Node, a: "Assembler") -> None:
    _write(node, a, _name(node))


@OPERATORS.register(ops.Conv2D, ops.DepthwiseConv2D)
def convolution(node: Node[ops.Conv2D | ops.DepthwiseConv2D], a: "Assembler") -> None:
    (x, weights, *bias), window = node.inputs, node.op.window
    filters = _reordered(weights, TO_NCHW if isinstance(node.op, ops.Conv2D) else (3, 0, 1, 2))
    # The provider refuses some dilations of a single tap, where they mean nothing.
    dilations = [d if k > 1 else 1 for d, k in zip(window.dilation, window.kernel, strict=True)]
    groups = x.shape[1] // filters.shape[1]
    node = replace(node, inputs=(x, filters, *bias))
    _write(node, a, "Conv", **_sliding(window), dilations=dilations, group=groups)


@OPERATORS.register(ops.TransposeConv2D)
def transposed_convolution(node: Node[ops.TransposeConv2D], a: "Assembler") -> None:
    (x, weights, *bias), window = node.inputs, node.op.window
    axes = zip(x.shape[2:], window.stride, window.reach, window.padding, node.op.size, strict=True)
    rows, columns = (
        (before, (length - 1) * stride + reach - before - size)
        for length, stride, reach, (before, _), size in axes
    )
    node = replace(node, inputs=(x, _reordered(weights, (3, 0, 1, 2)), *bias))
    _write(node, a, "ConvTranspose", **_sliding(replace(window, padding=(rows, columns))))


@OPERATORS.register(ops.FullyConnected)
def dense(node: Node, a: "Assembler") -> None:
    _write(node, a, "Gemm", transB=1)


@OPERATORS.register(ops.Pool)
def pool(node: Node[ops.Pool], a: "Assembler") -> None:
    _write(node, a, _name(node), **_sliding(node.op.window))


@OPERATORS.register(ops.DepthShuffle)
def depth_shuffle(node: Node[ops.DepthShuffle], a: "Assembler") -> None:
    _write(node, a, _name(node), blocksize=node.op.block)


@OPERATORS.register(ops.Resize)
def resize(node: Node[ops.Resize], a: "Assembler") -> None:
    op = node.op
    coordinates = "half_pixel" if op.half_pixel else "asymmetric"
    attributes = {
        "coordinate_transformation_mode": "align_corners" if op.align_corners else coordinates
    }
    if isinstance(op, ops.ResizeBilinear):
        attributes |= {"mode": "linear"}
    else:
        attributes |= {"mode": "nearest", "nearest_mode": "floor"}
    _write(node, a, "Resize", "", "", a.constant(node.output.shape), **attributes)


@OPERATORS.register(ops.LeakyRelu)
def leaky_relu(node: Node[ops.LeakyRelu], a: "Assembler") -> None:
    _write(node, a, "LeakyRelu", alpha=float(node.op.slope))


@OPERATORS.register(ops.Gelu)
def gelu(node: Node[ops.Gelu], a: "Assembler") -> None:
    _write(node, a, "Gelu", approximate="tanh" if node.op.approximate else None)


@OPERATORS.register(ops.Square)
def square(node: Node, a: "Assembler") -> None:
    _write(node, a, "Mul", a.real(node.input))


@OPERATORS.register(ops.Compare)
def compare(node: Node[ops.Compare], a: "Assembler") -> None:
    if node.op.relation is not ops.Relation.NOT_EQUAL:
        _write(node, a, _RELATIONS[node.op.relation])
        return
    equal = Value(f"{node.output.name}/equal", node.output.type)
    _write(replace(node, outputs=(equal,)), a, "Equal")
    _write(replace(node, inputs=(equal,)), a, "Not")


@OPERATORS.register(ops.Select)
def select(node: Node, a: "Assembler") -> None:
    if_true, if_false, condition = node.inputs
    _write(replace(node, inputs=(condition, if_true, if_false)), a, "Where")


@OPERATORS.register(ops.Reduction)
def reduce(node: Node[ops.Reduction], a: "Assembler") -> None:
    _write(node, a, _name(node), a.constant(node.op.axes), keepdims=int(node.op.keep_dims))


@OPERATORS.register(ops.ArgExtreme)
def arg_extreme(node: Node[ops.ArgExtreme], a: "Assembler") -> None:
    _write(node, a, _name(node), axis=node.op.axis, keepdims=0)


@OPERATORS.register(ops.Reshape)
def reshape(node: Node, a: "Assembler") -> None:
    _write(node, a, "Reshape", a.constant(node.output.shape))


@OPERATORS.register(ops.Transpose)
def transpose(node: Node[ops.Transpose], a: "Assembler") -> None:
    _write(node, a, "Transpose", perm=node.op.order)


@OPERATORS.register(ops.Concat)
def concat(node: Node[ops.Concat], a: "Assembler") -> None:
    _write(node, a, "Concat", axis=node.op.axis)


@OPERATORS.register(ops.Split)
def split(node: Node[ops.Split], a: "Assembler") -> None:
    _write(node, a, "Split", a.constant(node.op.lengths), axis=node.op.axis)


@OPERATORS.register(ops.Slice)
def slice_(node: Node[ops.Slice], a: "Assembler") -> None:
    shape = node.input.shape
    picks = [span.indices(length) for span, length in zip(node.op.spans, shape, strict=True)]
    # A backward slice that reaches index 0 would stop at -1, which means the last index.
    stops = [pick.stop if pick.stop >= 0 else -n - 1 for pick, n in zip(picks, shape, strict=True)]
    starts, steps = [pick.start for pick in picks], [pick.step for pick in picks]
    _write(node, a, "Slice", *map(a.constant, (starts, stops, range(len(shape)), steps)))


@OPERATORS.register(ops.Padding)
def pad(node: Node[ops.Padding], a: "Assembler") -> None:
    x, *fill = node.inputs
    befores, afters = zip(*node.op.amounts, strict=True)
    inputs = [a.real(x), a.constant(befores + afters), *map(a.real, fill)]
    mode = "reflect" if isinstance(node.op, ops.MirrorPad) else "constant"
    a.compute("Pad", inputs, node.outputs, mode=mode)


@OPERATORS.register(ops.Gather)
def gather(node: Node[ops.Gather], a: "Assembler") -> None:
    _write(node, a, "Gather", axis=node.op.axis)


@OPERATORS.register(ops.Tile)
def tile(node: Node[ops.Tile], a: "Assembler") -> None:
    _write(node, a, "Tile", a.constant(node.op.repeats))


@OPERATORS.register(ops.Broadcast)
def broadcast(node: Node, a: "Assembler") -> None:
    _write(node, a, "Expand", a.constant(node.output.shape))


@OPERATORS.register(ops.Quantize)
def quantize(node: Node, a: "Assembler") -> None:
    a.quantize(a.real(node.input), node.output)


@OPERATORS.register(ops.Dequantize)
def dequantize(node: Node, a: "Assembler") -> None:
    a.dequantize(node.input, node.output)


@OPERATORS.register(ops.Cast)
def cast(node: Node[ops.Cast], a: "Assembler") -> None:
    _write(node, a, "Cast", to=a.element_type(node.op.to))
