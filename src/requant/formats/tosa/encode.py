"""Primitives to TOSA's operators, one for one. The target has already made them fit."""

from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import Any

import numpy as np
import numpy.typing as npt

from requant import ops, prims
from requant.formats.tosa.program import (
    ATTRIBUTES,
    Element,
    NanMode,
    Operator,
    Program,
    RoundingMode,
    Tensor,
)
from requant.ir import DType, Graph, Node, Registry, Value
from requant.numerics.rounding import Rounding
from requant.numerics.windows import Window
from requant.prims import Fold, Function
from requant.support import diagnostics

FUNCTIONS = {
    Function.ADD: "ADD",
    Function.SUBTRACT: "SUB",
    Function.DIVIDE: "INTDIV",
    Function.MINIMUM: "MINIMUM",
    Function.MAXIMUM: "MAXIMUM",
    Function.AND: "BITWISE_AND",
    Function.OR: "BITWISE_OR",
    Function.XOR: "BITWISE_XOR",
    Function.SHIFT_LEFT: "LOGICAL_LEFT_SHIFT",
    Function.EQUAL: "EQUAL",
    Function.GREATER: "GREATER",
    Function.GREATER_EQUAL: "GREATER_EQUAL",
}
"""The functions that are an operator each, with no further operand or attribute."""

FOLDS = {Fold.SUM: "REDUCE_SUM", Fold.MIN: "REDUCE_MIN", Fold.MAX: "REDUCE_MAX"}

_USUAL = {"nan_mode": NanMode.PROPAGATE, "local_bound": False}


def encode(graph: Graph) -> Program:
    """Inputs and outputs take the names of their ports."""
    e = _Encoder(graph)
    for node in graph.nodes:
        e.node = node
        rule = ENCODINGS.find(node.op)
        assert rule, f"{node.op.name} was neither rewritten nor refused"
        rule(node, e)
    outputs = tuple(e.output(port, value) for port, value in graph.outputs.items())
    return Program(tuple(map(e.tensor, graph.inputs.values())), tuple(e.operators), outputs)


class _Encoder:
    node: Node

    def __init__(self, graph: Graph) -> None:
        self.operators: list[Operator] = []
        self._tensors: dict[Value, Tensor] = {}
        self._constants: dict[object, Tensor] = {}
        self._taken = {*graph.inputs, *graph.outputs}
        self._numbers = count(1)
        self._inputs = graph.inputs.keys()
        self._ports = {value: port for port, value in graph.inputs.items()}
        for port, value in graph.outputs.items():
            if value.producer and port not in graph.inputs:
                self._ports.setdefault(value, port)

    def tensor(self, value: Value) -> Tensor:
        if value.is_constant:
            return self.constant(value.array, value.dtype, value.name)
        if value not in self._tensors:
            name = self._ports.get(value) or self._new_name(value.name)
            self._tensors[value] = _tensor(name, value)
        return self._tensors[value]

    def constant(self, data: npt.ArrayLike, dtype: DType | Element, name: str) -> Tensor:
        """Equal constants are written once."""
        element = dtype if isinstance(dtype, Element) else Element.holding(dtype)
        array = np.asarray(data).astype(element.dtype.numpy)
        key = (element, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = Tensor(self._new_name(name), element, array.shape, array)
        return self._constants[key]

    def zero_point(self, code: int, dtype: DType) -> Tensor:
        return self.constant([code], dtype, f"{self.node.layer}/zero_point")

    def shape(self, lengths: Sequence[int]) -> Tensor:
        return self.constant(lengths, Element.SHAPE, f"{self.node.layer}/shape")

    def step(self, role: str, shape: Sequence[int]) -> Tensor:
        """A tensor on the way to the node's result."""
        element = Element.holding(self.node.output.dtype)
        return Tensor(self._new_name(f"{self.node.layer}/{role}"), element, tuple(shape))

    def emit(
        self, kind: str, *inputs: Value | Tensor, output: Tensor | None = None, **attributes: Any
    ) -> None:
        """Add an operator, which by default gives the node's result."""
        operands = tuple(self.tensor(each) if isinstance(each, Value) else each for each in inputs)
        settings = {name: (_USUAL | attributes)[name] for name in ATTRIBUTES.get(kind, ())}
        result = output or self.tensor(self.node.output)
        self.operators.append(Operator(kind, operands, result, settings, self.node.layer))

    def output(self, port: str, value: Value) -> Tensor:
        """An output that is also an input, a constant or another output becomes a copy."""
        if value.producer and self._ports.get(value) == port:
            return self.tensor(value)
        copy = _tensor(self._new_name(port) if port in self._inputs else port, value)
        if copy.name != port:
            diagnostics.note(f"The output {port} is named {copy.name}: an input has its name.")
        self.operators.append(Operator("IDENTITY", (self.tensor(value),), copy, {}, port))
        return copy

    def _new_name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._numbers)}"
        self._taken.add(name)
        return name


def _tensor(name: str, value: Value) -> Tensor:
    scales = value.type.quantization
    per_tensor = scales if scales and scales.axis is None else None
    return Tensor(name, Element.holding(value.dtype), value.shape, None, per_tensor)


ENCODINGS: Registry[Callable[[Node[Any], _Encoder], None]] = Registry()


def _geometry(window: Window) -> dict[str, tuple[int, ...]]:
    return {
        "kernel": window.kernel,
        "stride": window.stride,
        "dilation": window.dilation,
        "pad": tuple(chain(*window.padding)),
    }


def _zero_points(node: Node[prims.Product], e: _Encoder) -> tuple[Tensor, Tensor]:
    x, weights = node.inputs[:2]
    return e.zero_point(node.op.x_zero, x.dtype), e.zero_point(node.op.weight_zero, weights.dtype)


@ENCODINGS.register(prims.Conv, prims.DepthwiseConv)
def _convolution(node: Node[prims.Conv | prims.DepthwiseConv], e: _Encoder) -> None:
    x, weights, bias = node.inputs
    kind, filters = "CONV2D", weights.array
    if isinstance(node.op, prims.DepthwiseConv):
        kind, filters = "DEPTHWISE_CONV2D", filters.reshape(*weights.shape[1:3], x.shape[3], -1)
    operands = (x, e.constant(filters, weights.dtype, weights.name), bias, *_zero_points(node, e))
    attributes: dict[str, Any] = _geometry(node.op.window)
    e.emit(kind, *operands, acc_type=Element.holding(node.output.dtype), **attributes)


@ENCODINGS.register(prims.TransposeConv)
def _transposed_convolution(node: Node[prims.TransposeConv], e: _Encoder) -> None:
    e.emit(
        "TRANSPOSE_CONV2D",
        *node.inputs,
        *_zero_points(node, e),
        out_pad=out_padding(node),
        stride=node.op.window.stride,
        acc_type=Element.holding(node.output.dtype),
    )


def out_padding(node: Node[prims.TransposeConv]) -> tuple[int, ...]:
    """What a transposed convolution adds to each edge of its full result. Less than 0 cuts."""
    window = node.op.window
    amounts: list[int] = []
    for axis, (before, _) in enumerate(window.padding):
        full = (node.input.shape[1 + axis] - 1) * window.stride[axis] + window.reach[axis]
        amounts += [-before, node.output.shape[1 + axis] + before - full]
    return tuple(amounts)


@ENCODINGS.register(prims.MatMul)
def _matrix_product(node: Node[prims.MatMul], e: _Encoder) -> None:
    e.emit("MATMUL", *node.inputs, *_zero_points(node, e))


@ENCODINGS.register(prims.WindowMax, prims.WindowAverage)
def _pool(node: Node[prims.WindowMax | prims.WindowAverage], e: _Encoder) -> None:
    attributes: dict[str, Any] = _geometry(node.op.window)
    if isinstance(node.op, prims.WindowMax):
        e.emit("MAX_POOL2D", node.input, **attributes)
    else:
        zero = e.zero_point(0, node.input.dtype)  # ties go away from code 0, not from real zero
        e.emit("AVG_POOL2D", node.input, zero, zero, acc_type=Element.INT32, **attributes)


@ENCODINGS.register(prims.Reduce)
def _reduce(node: Node[prims.Reduce], e: _Encoder) -> None:
    op = node.op
    if op.fold in FOLDS:
        e.emit(FOLDS[op.fold], node.input, axis=op.axis)
        return
    shape = node.output.shape
    indices = e.step("indices", shape[: op.axis] + shape[op.axis + 1 :])
    e.emit("ARGMAX", node.input, output=indices, axis=op.axis)
    e.emit("RESHAPE", indices, e.shape(shape))


@ENCODINGS.register(prims.Rescale)
def _rescale(node: Node[prims.Rescale], e: _Encoder) -> None:
    op = node.op
    x, multipliers, shifts = node.inputs
    double = op.rounding is Rounding.DOUBLE
    e.emit(
        "RESCALE",
        x,
        e.constant(multipliers.array.ravel(), multipliers.dtype, multipliers.name),
        e.constant(shifts.array.ravel(), DType.INT8, shifts.name),
        e.zero_point(op.x_zero, x.dtype),
        e.zero_point(op.zero, op.to),
        scale32=multipliers.dtype is DType.INT32,
        rounding_mode=RoundingMode.DOUBLE_ROUND if double else RoundingMode.SINGLE_ROUND,
        per_channel=multipliers.type.size > 1,
        input_unsigned=x.dtype.lowest == 0,
        output_unsigned=op.to.lowest == 0,
    )


@ENCODINGS.register(prims.Clip)
def _clip(node: Node[prims.Clip], e: _Encoder) -> None:
    width = node.input.dtype.bits // 8
    low, high = (end.to_bytes(width, "little", signed=True) for end in (node.op.low, node.op.high))
    e.emit("CLAMP", node.input, min_val=low, max_val=high)


@ENCODINGS.register(prims.Combine)
def _combine(node: Node[prims.Combine], e: _Encoder) -> None:
    match function := node.op.function:
        case Function.MULTIPLY | Function.HIGH_MULTIPLY:
            shift = 31 if function is Function.HIGH_MULTIPLY else 0
            e.emit("MUL", *node.inputs, e.constant([shift], DType.INT8, f"{node.layer}/shift"))
        case Function.SHIFT_RIGHT | Function.ROUNDING_SHIFT_RIGHT:
            rounds = function is Function.ROUNDING_SHIFT_RIGHT
            e.emit("ARITHMETIC_RIGHT_SHIFT", *node.inputs, round=rounds)
        case _ if node.input.dtype is DType.BOOL:
            e.emit(f"LOGICAL_{function.name}", *node.inputs)
        case _:
            e.emit(FUNCTIONS[function], *node.inputs)


_PLAIN = {
    prims.Lookup: "TABLE",
    prims.Interpolate: "TABLE",
    prims.LeadingZeros: "CLZ",
    prims.Convert: "CAST",
    ops.Gather: "GATHER",
}


@ENCODINGS.register(*_PLAIN)
def _plain(node: Node, e: _Encoder) -> None:
    e.emit(_PLAIN[type(node.op)], *node.inputs)


@ENCODINGS.register(ops.Select)
def _select(node: Node, e: _Encoder) -> None:
    if_true, if_false, condition = node.inputs
    e.emit("SELECT", condition, if_true, if_false)


@ENCODINGS.register(ops.Concat)
def _concatenate(node: Node[ops.Concat], e: _Encoder) -> None:
    e.emit("CONCAT", *node.inputs, axis=node.op.axis)


@ENCODINGS.register(ops.Pad)
def _pad(node: Node[ops.Pad], e: _Encoder) -> None:
    e.emit("PAD", node.input, e.shape(list(chain(*node.op.amounts))), node.inputs[1])


@ENCODINGS.register(ops.Reshape)
def _reshape(node: Node, e: _Encoder) -> None:
    e.emit("RESHAPE", node.input, e.shape(node.output.shape))


@ENCODINGS.register(ops.Slice)
def _slice(node: Node[ops.Slice], e: _Encoder) -> None:
    """It either cuts a block out, or reverses the whole of one axis."""
    ranges = [span.indices(n) for span, n in zip(node.op.spans, node.input.shape, strict=True)]
    backwards = [axis for axis, each in enumerate(ranges) if each.step < 0]
    if backwards:
        e.emit("REVERSE", node.input, axis=backwards[0])
    else:
        starts = e.shape([each.start for each in ranges])
        e.emit("SLICE", node.input, starts, e.shape(node.output.shape))


@ENCODINGS.register(ops.Tile)
def _tile(node: Node[ops.Tile], e: _Encoder) -> None:
    e.emit("TILE", node.input, e.shape(node.op.repeats))


@ENCODINGS.register(ops.Transpose)
def _transpose(node: Node[ops.Transpose], e: _Encoder) -> None:
    e.emit("TRANSPOSE", node.input, perms=node.op.order)
