"""Graphs that the real library got wrong, and their neighbours that it gets right.

The simulator knows no layout, so these hold the nodes that are written, and then their meaning.
"""

from functools import partial

import numpy as np
import pytest

from requant import ops
from requant.ir import Builder, DType, Quantization, TensorType
from requant.numerics.windows import Window
from requant.targets.hexagon import to_hexagon
from tests.helpers.hexagon import distance_from_litert, op_names

GRID = Quantization.per_tensor(0.05, -3)
CODES = TensorType(DType.INT8, (), GRID)

SHORT_NAMES = {
    "Supernode_8x8p32to8": "conv",
    "DepthwiseSupernode_8x8p32to8": "depthwise",
    "QuantizedMaxPool_8": "max",
    "QuantizedAvgPool_8": "average",
    "QuantizedResizeBilinear_8": "resize",
    "QuantizedStridedSlice_8": "slice",
    "SpaceToBatchND_8": "fold",
    "BatchToSpaceND_8": "unfold",
    "Reshape": "RESHAPE",
}


def window(x, kernel, stride=1, dilation=1, valid=False):
    plain = Window(*(n if isinstance(n, tuple) else (n, n) for n in (kernel, stride, dilation)))
    return plain if valid else plain.same(x.shape[1:3])


def weighted(b, op, x, shape, per_channel):
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.5, 1, shape[op.channel_axis]) / 100 / np.prod(op.window.kernel)
    grid = Quantization.per_channel(scales, op.channel_axis)
    if not per_channel:
        grid = Quantization.per_tensor(scales[0])
    weights = b.constant(rng.integers(-127, 128, shape), DType.INT8, grid)
    return b.add(op, x, weights, like=CODES)


def step(function):
    """`function(b, x, *settings)` becomes a maker of steps, each of which takes `b` and `x`."""
    return lambda *settings, **named: lambda b, x: function(b, x, *settings, **named)


@step
def conv(b, x, *geometry, depth=32, per_channel=True):
    op = ops.Conv2D(window(x, *geometry))
    return weighted(b, op, x, (depth, *op.window.kernel, x.shape[3]), per_channel)


@step
def depthwise(b, x, *geometry, per_channel=True, **more):
    op = ops.DepthwiseConv2D(window(x, *geometry, **more))
    return weighted(b, op, x, (1, *op.window.kernel, x.shape[3]), per_channel)


@step
def max_pool(b, x, *geometry):
    return b.add(ops.MaxPool(window(x, *geometry)), x, like=CODES)


@step
def average(b, x, kernel):
    return b.add(ops.AveragePool(Window(kernel)), x, like=CODES)


@step
def layer(b, x, op, operands=1):
    return b.add(op, *[x] * operands, like=CODES)


def second_half(b, x):
    return b.add_many(ops.Split(3, (x.shape[3] // 2,) * 2), x)[1]


@step
def joined(b, x, *branches):
    return b.add(ops.Concat(3), *(branch(b, x) for branch in branches), like=CODES)


doubled, repeated = layer(ops.Add(), 2), layer(ops.Concat(3), 2)
mirrored = partial(ops.MirrorPad, repeat_edge=True)
CROP = ops.Slice((ops.Span(), ops.Span(1), ops.Span(1), ops.Span(1)))
PICTURE, ROW, COLUMN, PIXEL = (1, 8, 8, 32), (1, 1, 8, 32), (1, 8, 1, 32), (1, 1, 1, 32)

# fmt: off
HALOS = [
    (PICTURE, [depthwise(3), max_pool(2, 2)], "depthwise RESHAPE max"),
    (PICTURE, [depthwise(3, 2, valid=True), max_pool(3)], "depthwise RESHAPE max"),
    (PICTURE, [depthwise(3), doubled, max_pool(3, 2)], "depthwise add RESHAPE max"),
    (PICTURE, [depthwise(3), second_half, max_pool(3)], "depthwise split RESHAPE max"),
    (PICTURE, [depthwise(3), layer(mirrored(((0, 0), (1, 1), (1, 1), (0, 0)))), max_pool(2, 2)],
     "depthwise mirrorpad max"),
    (PICTURE, [depthwise(3), layer(ops.ResizeBilinear((8, 8))), max_pool(2, 2)],
     "depthwise resize RESHAPE max"),
    (PICTURE, [depthwise(3, valid=True), max_pool(2, 2)], "depthwise max"),
    (PICTURE, [depthwise(3), max_pool(5)], "depthwise max"),
    (PICTURE, [depthwise(3), conv(1), max_pool(2, 2)], "depthwise conv max"),
    (PICTURE, [depthwise(7), depthwise(5)], "depthwise RESHAPE depthwise"),
    (PICTURE, [depthwise(5), depthwise(7)], "depthwise RESHAPE depthwise"),
    (PICTURE, [depthwise(5), depthwise(5)], "depthwise depthwise"),
    (PICTURE, [depthwise(5), depthwise(5), depthwise(3, valid=True)],
     "depthwise depthwise RESHAPE depthwise"),
    (PICTURE, [depthwise(3), depthwise(3, 2, per_channel=False)], "depthwise RESHAPE depthwise"),
    (PICTURE, [depthwise(3), depthwise(3, 2)], "depthwise depthwise"),
    (PICTURE, [depthwise(7), conv(5)], "depthwise RESHAPE conv"),
    (PICTURE, [depthwise(7), conv(3)], "depthwise conv"),
    (PICTURE, [depthwise(7), joined(conv(5), max_pool(3), conv(1))],
     "depthwise RESHAPE conv max conv concat"),
    (PICTURE, [average((8, 8)), conv((1, 7))], "average requantize RESHAPE conv"),
    (PICTURE, [average((8, 8)), conv(1)], "average requantize conv"),
    (PICTURE, [average((8, 1)), conv((3, 1))], "average requantize RESHAPE conv"),
    (PICTURE, [average((8, 1)), conv((1, 3))], "average requantize conv"),
    (ROW, [depthwise(3, 1, 2), conv(3)], "fold depthwise unfold RESHAPE conv"),
    (ROW, [repeated, conv(3)], "concat RESHAPE conv"),
    (COLUMN, [repeated, max_pool((3, 1))], "concat RESHAPE max"),
    (PICTURE, [conv(1), repeated], "conv RESHAPE concat"),
    (PICTURE, [conv(1), max_pool(3), repeated], "conv max RESHAPE concat"),
    (PICTURE, [conv(1, depth=24), repeated], "conv concat"),
    (PICTURE, [joined(conv(1), conv(3))], "conv conv concat"),
]

LAYERS = [
    ((1, 8, 8, 40), [depthwise(7)], "slice slice depthwise depthwise concat"),
    ((1, 8, 8, 64), [depthwise(6)], "split depthwise depthwise concat"),
    ((1, 8, 8, 64), [depthwise(7, 2)], "depthwise"),
    ((1, 8, 8, 64), [depthwise(7, per_channel=False)], "depthwise"),
    ((1, 8, 8, 3), [conv(3, 3, per_channel=False)], "pad conv slice"),
    ((1, 8, 8, 3), [conv(3, 3)], "conv"),
    ((1, 5, 3, 32), [max_pool((3, 2), (1, 3))], "pad max"),
    (COLUMN, [depthwise(3, 1, 2)], "pad fold depthwise unfold"),
    (PIXEL, [average((1, 1))], "max"),
    ((1, 2, 4, 8), [layer(mirrored(((0, 0), (2, 0), (0, 0), (0, 0))))], "slice concat"),
    (ROW, [layer(ops.ResizeBilinear((2, 16), half_pixel=True))],
     "slice concat slice concat resize slice"),
    ((2, 3, 3, 40), [layer(ops.ResizeBilinear((7, 5)))], "split resize resize concat"),
    ((2, 3, 3, 72), [layer(ops.ResizeBilinear((7, 5)))], "resize"),
    ((2, 4, 5, 6), [layer(CROP)], "slice slice"),
    ((1, 4, 5, 6), [layer(CROP)], "slice"),
    ((2, 3, 8, 33), [layer(ops.Mean((1, 2), True))], "RESHAPE mean RESHAPE"),
    ((1, 3, 8, 33), [layer(ops.Mean((1, 3), True))], "transpose RESHAPE mean RESHAPE"),
    ((1, 3, 8, 33), [layer(ops.Mean((1, 2), True))], "mean"),
]
# fmt: on


def chain(shape, steps):
    b = Builder()
    x = b.input("x", TensorType(DType.INT8, shape, GRID))
    for each in steps:
        x = each(b, x)
    return b.finish([x])


def short_name(op):
    return SHORT_NAMES.get(op) or op.removeprefix("Quantized").partition("_")[0].lower()


@pytest.mark.parametrize(
    ("shape", "steps", "nodes"), HALOS + LAYERS, ids=[nodes for *_, nodes in HALOS + LAYERS]
)
def test_a_fault_is_avoided_and_no_more_is_added(shape, steps, nodes):
    graph = chain(shape, steps)
    lowered = to_hexagon(graph)
    assert " ".join(map(short_name, op_names(lowered))) == nodes
    batch = {"x": np.random.default_rng(1).integers(-128, 128, (2, *shape), np.int8)}
    assert distance_from_litert(graph, lowered, batch) <= len(steps)
