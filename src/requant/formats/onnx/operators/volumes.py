"""Convolutions and pools over three dimensions, by way of their readers for two."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from onnx import NodeProto

from requant.formats import volumes
from requant.formats.onnx.call import OnnxCall, reads
from requant.formats.onnx.operators import convolution
from requant.ir import Value, expect
from requant.passes.layout import TO_NCHW, TO_NHWC

_Planar = Callable[[OnnxCall], Value]

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 4, 1), (0, 4, 1, 2, 3)
_NEUTRAL = {
    "dilations": 1,
    "kernel_shape": 1,
    "output_padding": 0,
    "output_shape": 1,
    "pads": 0,
    "strides": 1,
}
"""The attributes with entries for each spatial axis, and the entry that leaves an axis alone."""


def _restricted(n: OnnxCall, axes: tuple[int, int | None], x: Value, *others: Value) -> OnnxCall:
    """The node as one over two of its spatial axes, or one and a dummy, on the NHWC `x`."""
    node = NodeProto()
    node.CopyFrom(n.node)
    for each in node.attribute:
        if each.name in _NEUTRAL:
            runs = (each.ints[:3], each.ints[3:]) if each.name == "pads" else (each.ints[-3:],)
            expect(all(len(run) == 3 for run in runs), f"its {each.name} do not fit its input")
            each.ints[:] = [_NEUTRAL[each.name] if a is None else r[a] for r in runs for a in axes]
    return replace(n, node=node, operands=[n.transpose(x, TO_NCHW), *others])


def _in_depth(n: OnnxCall, x: Value) -> OnnxCall:
    """On pictures whose rows are the planes of the channels-last volume `x`."""
    return _restricted(n, (0, None), n.reshape(x, (*x.shape[:2], -1, x.shape[4])))


def _in_planes(read: _Planar, n: OnnxCall, planes: Value, *parameters: Value) -> Value:
    y = n.transpose(read(_restricted(n, (1, 2), planes, *parameters)), TO_NHWC)
    return n.transpose(n.reshape(y, (n.x.shape[0], -1, *y.shape[1:])), _CHANNELS_FIRST)


def _pool(read: _Planar, n: OnnxCall, x: Value) -> Value:
    """Each of the pools is separable."""
    pooled = n.transpose(read(_in_depth(n, x)), TO_NHWC)
    return _in_planes(read, n, n.reshape(pooled, (-1, *x.shape[2:])))


def _convolution(read: _Planar, n: OnnxCall, x: Value) -> Value:
    filters = _filters(n)
    window = convolution.sliding_window(_in_depth(n, x), (filters.shape[2], 1))
    planes = volumes.unfolded(n, x, window, n.attribute("group", 1))
    taps_first = n.transpose(filters, (0, 2, 1, 3, 4))
    weights = n.reshape(taps_first, (filters.shape[0], -1, *filters.shape[3:]))
    return _in_planes(read, n, planes, weights, *n.operands_from(2))


def _transposed_convolution(read: _Planar, n: OnnxCall, x: Value) -> Value:
    filters, groups, depth = _filters(n), n.attribute("group", 1), _in_depth(n, x)
    stated = convolution.explicit_window(depth, (filters.shape[2], 1))
    window, size = convolution.output_geometry(depth, stated, x)
    planes = volumes.unfolded_transposed(n, x, window, size[0], groups)
    grouped = n.reshape(filters, (groups, -1, *filters.shape[1:]))
    taps_first = n.transpose(grouped, (0, 3, 1, 2, 4, 5))
    weights = n.reshape(taps_first, (-1, filters.shape[1], *filters.shape[3:]))
    return _in_planes(read, n, planes, weights, *n.operands_from(2))


def _filters(n: OnnxCall) -> Value:
    expect(n.operand(1).rank == n.x.rank, "its weights and its input differ in rank")
    return n.operand(1)


def _either(read: _Planar, lift: Callable[[_Planar, OnnxCall, Value], Value], n: OnnxCall) -> Value:
    return lift(read, n, n.transpose(n.x, _CHANNELS_LAST)) if n.x.rank == 5 else read(n)


for _kind, _read, _lift in (
    ("Conv", convolution.convolution, _convolution),
    ("ConvTranspose", convolution.transposed_convolution, _transposed_convolution),
    ("AveragePool", convolution.average_pool, _pool),
    ("LpPool", convolution.lp_pool, _pool),
    ("MaxPool", convolution.max_pool, _pool),
):
    reads(_kind)(partial(_either, _read, _lift))
