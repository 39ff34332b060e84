from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from requant import ops
from requant.data import open_samples
from requant.ir import DType
from requant.numerics.windows import Window
from requant.quantizer.refine import adaptive_rounding
from requant.quantizer.refine.adaptive_rounding import round_with_feedback
from requant.quantizer.refine.channel_statistics import observe_channels
from requant.quantizer.refine.channels import PINNED, group_channels, scale_channels
from requant.quantizer.refine.fitting import Cursor, peak_bytes
from requant.quantizer.refine.im2col import Im2Col
from requant.quantizer.refine.ranges import Tail, least_error_range, range_for_levels
from requant.solver import Candidate, Interval, Scheme
from tests.helpers.nets import ConvNet, separable
from tests.helpers.quantizing import Net, meaning, noise

INT8 = Candidate(DType.INT8, Scheme.ASYMMETRIC)
ODD = Window((3, 2), stride=(2, 1), dilation=(1, 2), padding=((1, 2), (0, 1)))


@pytest.mark.parametrize(
    ("op", "x", "weights"),
    [
        (ops.Conv2D(ODD), (2, 7, 6, 4), (5, 3, 2, 4)),
        (ops.Conv2D(ODD), (1, 7, 6, 6), (4, 3, 2, 3)),
        (ops.DepthwiseConv2D(ODD), (1, 7, 6, 3), (1, 3, 2, 6)),
        (
            ops.TransposeConv2D(Window((3, 4), (2, 2)).same((8, 6)), (8, 6)),
            (1, 4, 3, 2),
            (5, 3, 4, 2),
        ),
        (ops.FullyConnected(), (2, 3, 4), (5, 12)),
        (ops.FullyConnected(keep_dims=True), (2, 3, 4), (5, 4)),
    ],
)
def test_patches_times_filters_are_the_layer(op, x, weights):
    net = Net()
    node = net.add(op, net.real("x", *x), net.normal(*weights), name="y").producer
    graph, layer = net.finish(node.outputs), Im2Col(node)
    batch, filters = noise(graph, 3), layer.filters(node.inputs[1].array)

    products = layer.patches(batch["x"], np.arange(3 * layer.positions)) @ filters.mT

    expected = meaning(graph, batch)["y"]
    assert_allclose(products.swapaxes(0, 1).reshape(expected.shape), expected, atol=1e-5)
    assert_array_equal(layer.weights(filters), node.inputs[1].array)


def correlated(rng, rows, depth):
    return rng.standard_normal((1, rows, 4)) @ rng.standard_normal((4, depth)) + rng.normal(
        0, 0.1, (1, rows, depth)
    )


def test_feedback_has_nothing_to_use_in_independent_inputs():
    filters = np.random.default_rng(0).uniform(-9, 9, (2, 3, 70))
    codes = round_with_feedback(filters, np.stack([np.diag(np.arange(70.0, 0, -1))] * 2), -8, 7)
    assert_array_equal(codes, np.rint(filters).clip(-8, 7))


def test_feedback_hides_errors_from_correlated_inputs():
    rng = np.random.default_rng(0)
    x, filters = correlated(rng, 2000, 150), rng.uniform(-6, 6, (1, 8, 150))

    def error(codes):
        return np.square(x @ (codes - filters).mT).mean()

    assert error(round_with_feedback(filters, x.mT @ x, -8, 7)) < error(np.rint(filters)) / 20


@pytest.mark.parametrize("block", [64, 16])
def test_fitting_undoes_a_distortion_of_the_input(block, monkeypatch):
    monkeypatch.setattr(adaptive_rounding, "_WIDEST_BLOCK", block)
    rng = np.random.default_rng(0)
    x = rng.normal(0, 30, (2, 3000, 40)).astype(np.float32)
    filters = rng.uniform(-100, 100, (2, 3, 40)).astype(np.float32)
    shortfall = (0.1 * x + 5) @ filters.mT
    seen = adaptive_rounding.Residuals(x, shortfall, np.ones(shortfall.shape, bool))

    codes = adaptive_rounding.fit_filters(filters, seen, -127, 127)

    assert_allclose(codes, 1.1 * filters, atol=2)
    assert_allclose(seen.after(codes - filters).mean_shortfall(), 5 * filters.sum(2), atol=10)


def residual(net, x):
    return net.add(ops.Add(ops.RELU), x, net.convolution(x, 4, "branch"))


def gated(net, x):
    squeezed = net.convolution(net.add(ops.Mean((1, 2), keep_dims=True), x), 4, "squeeze")
    return net.add(ops.Mul(), net.add(ops.Logistic(), squeezed), x)


PASSING = {
    "pool": lambda net, x: net.add(ops.MaxPool(Window((2, 2))), x),
    "prelu": lambda net, x: net.add(ops.Prelu(), x, net.normal(4)),
    "resize": lambda net, x: net.add(ops.ResizeBilinear((5, 7)), x),
    "pad": lambda net, x: net.add(ops.Pad(((0, 0), (1, 0), (0, 0), (1, 2))), x),
    "concat": lambda net, x: net.add(ops.Concat(3), net.convolution(x, 3, "other"), x),
    "stack": lambda net, x: net.add(ops.Concat(1), net.convolution(x, 4, "other"), x),
    "split": lambda net, x: net.add_many(ops.Split(3, (1, 3)), x)[1],
    "flatten": lambda net, x: net.add(ops.Reshape((1, 1, 1, -1)), x),
    "space to depth": lambda net, x: net.add(ops.SpaceToDepth(2), x),
    "depthwise": lambda net, x: net.depthwise(x, "depthwise"),
    "residual": residual,
    "gate": gated,
    "square": lambda net, x: net.add(ops.Mul(), x, net.convolution(x, 4, "other")),
}
BLOCKING = {
    "tanh": lambda net, x: net.add(ops.Tanh(), x),
    "offset": lambda net, x: net.add(ops.Add(), x, net.normal(4)),
    "self": lambda net, x: net.add(ops.Mul(), x, x),
    "transpose": lambda net, x: net.add(ops.Transpose((0, 1, 3, 2)), x),
    "channel mean": lambda net, x: net.add(ops.Mean((3,), keep_dims=True), x),
    "filled pad": lambda net, x: net.add(
        ops.Pad(((0, 0), (1, 0), (0, 0), (0, 0))), x, net.normal()
    ),
}


@pytest.mark.parametrize("name", [*PASSING, *BLOCKING])
def test_grouped_channels_scale_without_changing_the_function(name):
    net = ConvNet()
    first = net.convolution(net.real("x", 1, 4, 4, 3), 4, "first", activation=ops.UNCLAMPED)
    graph = net.finish([net.convolution((PASSING | BLOCKING)[name](net, first), 2, "y")])
    numbers = group_channels(graph, pinned=())
    by_number = np.random.default_rng(0).uniform(0.2, 5, 100)
    by_number[PINNED] = 1

    scaled = scale_channels(graph, {value.name: by_number[each] for value, each in numbers.items()})

    batch = noise(graph, 2)
    assert_allclose(meaning(scaled, batch)["y"], meaning(graph, batch)["y"], atol=1e-5)
    if name != "square":
        assert (numbers[first] != PINNED).all() == (name in PASSING)


@pytest.mark.parametrize("channels", [1, 3, 4, 16, 39])
def test_channel_statistics_are_those_of_all_samples(channels):
    net = Net()
    graph = net.finish([net.add(ops.Neg(), net.real("x", 1, 6, 7, channels), name="y")])
    values = np.random.default_rng(0).normal(9, 2, (5, 1, 6, 7, channels)).astype(np.float32)
    parts = (open_samples({"x": each}, graph.input_types) for each in np.split(values, [2]))
    first, second = (observe_channels(graph, part, threads=2)["y"] for part in parts)

    seen = first.merge(second).scaled(np.full(channels, 2))

    by_sample = -2 * values.reshape(5, -1, channels)
    peaks, levels = np.abs(by_sample).max(1), np.sqrt(np.square(by_sample).mean(1))
    assert_array_equal([seen.low, seen.high], [by_sample.min((0, 1)), by_sample.max((0, 1))])
    assert_allclose(seen.variance, by_sample.var((0, 1)), rtol=1e-4)
    assert_allclose(seen.steadiness, peaks.mean(0) / peaks.max(0), rtol=1e-5)
    assert_allclose(seen.variety, levels.std(0) / levels.mean(0), rtol=1e-3)


def test_a_cursor_runs_each_node_once():
    graph, ran = separable(), []
    batch = noise(graph, 2)

    def load(part):
        ran.extend(node.layer for node in part.nodes)
        return SimpleNamespace(run=partial(meaning, part))

    cursor = Cursor(graph, batch, load)
    for node in graph.nodes[::2]:
        expected = meaning(graph.with_outputs({"x": node.input}), batch)["x"]
        assert_array_equal(cursor.read(node.input), expected)
    assert ran == ["first", "depthwise", "mix", "wide"]
    assert peak_bytes(graph) == 2 * 8 * 8 * 16 * 4


def ends_for(values, samples, room=None):
    below, above = ([Tail(-np.sort(-sign * values), np.ones(len(values)), 1)] for sign in (-1, 1))
    return least_error_range(below, above, INT8, samples, room=room)


def test_a_range_clips_a_long_tail_but_extends_a_few_values():
    rng = np.random.default_rng(0)
    many, few = rng.laplace(size=2_000_000), rng.normal(size=40)
    assert 8 < ends_for(many, 100)[1] < many.max()
    assert ends_for(many, 100, room=1.5)[1] >= 1.5 * many.max()
    assert 1.3 * few.max() < ends_for(few, 40)[1] < 4 * few.max()


def test_a_range_ends_where_values_pile_up():
    assert ends_for(np.random.default_rng(0).normal(3, 3, 9999).clip(0, 6), 50) == (0, 6)


def test_pixels_get_a_code_each():
    pixels = np.arange(3, 250, dtype=np.float32) / 255
    assert_allclose(range_for_levels(pixels, Interval(3 / 255, 249 / 255), INT8), (0, 1), atol=1e-6)
    assert range_for_levels(pixels**2, Interval(0, 1), INT8) is None
    assert range_for_levels(np.float32([0, 1, 2]), Interval(0, 2), INT8) is None
