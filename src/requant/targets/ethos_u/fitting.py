"""Respelling layers so that the NPU takes them. What it leaves runs on TFLite Micro."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import (
    DType,
    Graph,
    Node,
    Quantization,
    Rewriter,
    Rule,
    TensorType,
    Value,
    apply_rules,
    rewrite,
)
from requant.legalize import where_declined
from requant.legalize.arithmetic import ARITHMETIC_RULES
from requant.legalize.tflite import SPELLING_RULES, pad_before_average_pool
from requant.passes.movement import drop_if_type_stays, merge_reshapes
from requant.quantizer.layers import LayerTypes
from requant.targets.ethos_u.limits import Npu, broken_limit
from requant.targets.tflite.kernels import LITERT_KERNELS, MICRO_KERNELS


def _as_integer(node: Node, activations: DType) -> Node:
    """A float node as it would be once quantized, for limits that go by shapes and types."""

    def retyped(value: Value, dtype: DType) -> Value:
        if not value.dtype.is_float:
            return value
        zeros = np.broadcast_to(np.int8(0), value.shape) if value.is_constant else None
        type = TensorType(dtype, value.shape, Quantization.per_tensor(1))
        return Value(value.name, type, data=zeros)

    narrow = 1 if isinstance(node.op, ops.Weighted | ops.Prelu) else None
    inputs = [
        retyped(v, DType.INT8 if i == narrow else activations) for i, v in enumerate(node.inputs)
    ]
    outputs = [retyped(value, activations) for value in node.outputs]
    return Node(node.op, tuple(inputs), tuple(outputs), node.layer)


def declines(node: Node, types: LayerTypes) -> str | None:
    """Where the NPU takes a layer, Micro need not. LiteRT's kernel then says what it means."""
    on_cpu = MICRO_KERNELS.declines(node, *types)
    if not on_cpu or broken_limit(_as_integer(node, types.activations), Npu.U55):
        return on_cpu
    return LITERT_KERNELS.declines(node, *types)


@rewrite(ops.Mean)
def mean_along_the_width(node: Node, b: Rewriter) -> Value | None:
    """A mean over neighbouring axes, as one over the width of a single picture."""
    axes, shape = sorted(node.op.axes), node.input.shape
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return None
    parts = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    picture = (1, *map(math.prod, parts))
    if picture == shape:
        return None
    rows = b.add(ops.Reshape(picture), node.input)
    means = b.add(ops.Mean((2,), keep_dims=True), rows, like=node.output.type)
    assert means.producer
    helps = not broken_limit(_as_integer(means.producer, DType.INT8), Npu.U55)
    return b.add(ops.Reshape(node.output.shape), means) if helps else None


@rewrite(ops.Broadcast)
def broadcast_by_tile(node: Node, b: Rewriter) -> Value:
    own = (1,) * (node.output.rank - node.input.rank) + node.input.shape
    repeats = tuple(new // old for old, new in zip(own, node.output.shape, strict=True))
    return b.add(ops.Tile(repeats), b.add(ops.Reshape(own), node.input))


@rewrite(ops.Prelu)
def prelu_by_parts(node: Node, b: Rewriter) -> Value:
    x, slopes = node.inputs
    below = b.add(ops.Minimum(), x, b.constant(0.0))
    return b.add(ops.Add(), b.add(ops.RELU, x), b.add(ops.Mul(), below, slopes))


@rewrite(ops.Weighted)
def widen_int4_weights(node: Node, b: Rewriter) -> Value | None:
    x, weights, *bias = node.inputs
    if weights.dtype is not DType.INT4 or not weights.is_constant:
        return None
    widened = b.constant(weights.array, DType.INT8, weights.quantization)
    return b.add(node.op, x, widened, *bias, like=node.output.type)


_EXACT_RULES = (
    *MICRO_KERNELS.exact_rules,
    widen_int4_weights,
    mean_along_the_width,
    broadcast_by_tile,
)


def legalize(graph: Graph, activations: DType) -> Graph:
    def is_declined(node: Node) -> str | None:
        return declines(node, LayerTypes(activations))

    def is_off_the_npu(node: Node) -> str | None:
        return broken_limit(_as_integer(node, activations), Npu.U55) or is_declined(node)

    for_npu = where_declined((*_EXACT_RULES, *ARITHMETIC_RULES, prelu_by_parts), is_off_the_npu)
    for_cpu = where_declined(ARITHMETIC_RULES, is_declined)
    return _rewrite(graph, (pad_before_average_pool, *for_npu, *for_cpu))


def fit(graph: Graph) -> Graph:
    """Respell a finished graph. Its values stay."""
    rules = where_declined(_EXACT_RULES, lambda node: broken_limit(node, Npu.U55))
    return _rewrite(graph, (*SPELLING_RULES, *rules))


def _rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """The batch is closed, as Vela takes no computed shapes."""
    closed = replace(graph, open_batch=frozenset())
    return apply_rules(closed, (*rules, merge_reshapes, drop_if_type_stays))
