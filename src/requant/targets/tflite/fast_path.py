"""int8 layers that XNNPACK lacks, in terms of those that it has.

LiteRT's own kernels for them take longer than the convolutions around them. These rewrites work on
the integer graph, so each result keeps its scale and is rounded to it once. XNNPACK joins a run of
elementwise operators with scalar constants into one table, which costs next to nothing.
"""

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.formats.tflite.builtins import FUSED_ACTIVATIONS
from requant.ir import DType, Node, Quantization, Rewriter, TensorType, Value, rewrite
from requant.legalize.elementwise import scalar_like
from requant.legalize.windows import picture_size
from requant.lowering import XNNPACK_LIMITS

_MOST_TAPS = 25
"""Beyond this XNNPACK has no depthwise kernel, and its general one is slower than the pool."""


@rewrite(ops.Clamp)
def relu_by_addition(node: Node[ops.Clamp], b: Rewriter) -> Value | None:
    """An addition of zero carries it as its activation."""
    if not _is_int8(node) or node.op not in FUSED_ACTIVATIONS:
        return None
    return b.add(ops.Add(node.op), node.input, scalar_like(b, 0, node.output))


@rewrite(ops.HardSwish)
def hard_swish_by_gate(node: Node, b: Rewriter) -> Value | None:
    """x * relu6(x + 3) / 6. The ramp's type does the clamping, and the sixth changes no code."""
    if not _is_int8(node):
        return None
    ramp = b.add(ops.Add(), node.input, _exact(b, 3), like=_int8(6 / 255, -128))
    gate = b.add(ops.Mul(), ramp, _exact(b, 1 / 6), like=_int8(1 / 255, -128))
    return b.add(ops.Mul(), node.input, gate, like=node.output.type)


@rewrite(ops.Prelu)
def prelu_by_halves(node: Node, b: Rewriter) -> Value | None:
    """max(x, 0) + slopes * min(x, 0). One term is always zero, so only the other is rounded."""
    if not _is_int8(node):
        return None
    (x, slopes), like = node.inputs, node.output.type
    # With zero at one end of the type, a requantize saturates the other sign away.
    above, below = (b.add(ops.Quantize(), x, like=_int8(x.scale, zero)) for zero in (-128, 127))
    return b.add(ops.Add(), above, b.add(ops.Mul(), below, slopes, like=like), like=like)


@rewrite(ops.AveragePool)
def global_pool_by_mean(node: Node[ops.AveragePool], b: Rewriter) -> Value | None:
    is_global = node.op.window.kernel == picture_size(node.input) and _counts_every_tap(node)
    if not (_is_int8(node) and is_global and node.op.activation == ops.UNCLAMPED):
        return None
    return b.add(ops.Mean((1, 2), keep_dims=True), node.input, like=node.output.type)


@rewrite(ops.AveragePool)
def pool_by_convolution(node: Node[ops.AveragePool], b: Rewriter) -> Value | None:
    x, window = node.input, node.op.window
    taps = math.prod(window.kernel)
    if not (_is_int8(node) and taps <= _MOST_TAPS and _counts_every_tap(node)):
        return None
    channels, grid = x.shape[-1], Quantization.per_tensor(1 / taps)
    weights = b.constant(np.ones((1, *window.kernel, channels)), DType.INT8, grid)
    bias = b.constant(np.zeros(channels), DType.INT32, Quantization.per_tensor(x.scale / taps))
    op = ops.DepthwiseConv2D(window, activation=node.op.activation)
    return b.add(op, x, weights, bias, like=node.output.type)


def _is_int8(node: Node) -> bool:
    return all(v.dtype is DType.INT8 and v.has_one_scale for v in node.inputs + node.outputs)


def _counts_every_tap(node: Node[ops.AveragePool]) -> bool:
    """An average leaves padding out of its divisor."""
    window = node.op.window
    return bool((window.counts(picture_size(node.input)) == math.prod(window.kernel)).all())


def _int8(scale: float, zero_point: int) -> TensorType:
    return TensorType(DType.INT8, (), Quantization.per_tensor(scale, zero_point))


def _exact(b: Rewriter, positive: float) -> Value:
    return b.constant(127, DType.INT8, Quantization.per_tensor(positive / 127))


FAST_PATH = replace(
    XNNPACK_LIMITS,
    decompositions=(
        relu_by_addition,
        hard_swish_by_gate,
        prelu_by_halves,
        global_pool_by_mean,
        pool_by_convolution,
    ),
)
