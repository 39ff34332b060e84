import numpy as np
import pytest
from numpy.testing import assert_allclose

from requant import ops
from requant.ir import Builder, DType, Quantization, TensorType, rebuild, verify
from requant.numerics.windows import Window
from requant.passes.layout import TO_NCHW, TO_NHWC, propagate_layout, settle_layout
from requant.support.diagnostics import collect_remarks


class Net:
    """A channels-first model as a reader leaves it: transposes round each convolution."""

    def __init__(self, *shape, seed=0):
        self.b = Builder()
        self.random = np.random.default_rng(seed)
        self.x = self.b.input("x", TensorType(DType.FLOAT32, shape))
        self.add = self.b.add

    def constant(self, *shape):
        return self.b.constant(self.random.normal(size=shape))

    def conv(self, x, channels):
        weights = self.constant(channels, 1, 1, x.shape[1])
        y = self.add(ops.Conv2D(Window((1, 1))), self.add(ops.Transpose(TO_NHWC), x), weights)
        return self.add(ops.Transpose(TO_NCHW), y)

    def finish(self, y, **options):
        return self.b.finish({"y": y}, **options)


def transposes(graph):
    return [node for node in graph.nodes if isinstance(node.op, ops.Transpose)]


def run(graph, x):
    def visit(node, b):
        return b.add_many(node.op, *map(b.mapped, node.inputs))

    sized = rebuild(graph, visit, {"x": TensorType(DType.FLOAT32, x.shape)})
    return ops.evaluate(sized, {"x": x})["y"]


def settled(graph, *, picture_out, batch=None):
    """The graph with NHWC ports, checked against the source."""
    new = verify(settle_layout(graph, keep_layout=False))
    shape = graph.inputs["x"].shape
    x = np.random.default_rng(1).normal(size=(batch or shape[0], *shape[1:])).astype(np.float32)
    expected = run(graph, x)
    expected = expected.transpose(TO_NHWC) if picture_out else expected
    assert_allclose(run(new, x.transpose(TO_NHWC)), expected, rtol=1e-4, atol=1e-4)
    return new


def test_a_residual_block_with_a_gate_keeps_no_transpose():
    n = Net(1, 3, 4, 5)
    a = n.conv(n.add(ops.Sub(), n.x, n.constant(3, 1, 1)), 6)
    squeezed = n.add(ops.Mean((2, 3)), a)
    gate = n.add(ops.FullyConnected(), squeezed, n.constant(6, 6))
    gated = n.add(ops.Mul(), n.add(ops.Reshape((1, 6, 1, 1)), gate), a)
    left, right = n.b.add_many(ops.Split(1, (2, 4)), n.add(ops.Add(), gated, a))
    joined = n.add(ops.Concat(1), right, n.add(ops.RELU, left))
    y = n.conv(n.add(ops.Pad(((0, 0), (0, 1), (1, 0), (0, 2))), joined), 2)
    assert transposes(settled(n.finish(y), picture_out=True)) == []


def test_a_detector_head_that_ends_channels_last_keeps_no_transpose():
    n = Net(1, 3, 4, 5)
    heads = [n.add(ops.Reshape((1, 7, -1)), n.conv(n.x, 7)) for _ in range(2)]
    y = n.add(ops.Transpose((0, 2, 1)), n.add(ops.Concat(2), *heads))
    assert transposes(settled(n.finish(y), picture_out=False)) == []


def test_a_channel_shuffle_moves_only_channels():
    n = Net(1, 3, 4, 5)
    groups = n.add(ops.Reshape((1, 2, 3, 4, 5)), n.add(ops.Concat(1), n.x, n.conv(n.x, 3)))
    mixed = n.add(ops.Reshape((1, 6, 4, 5)), n.add(ops.Transpose((0, 2, 1, 3, 4)), groups))
    (shuffle,) = transposes(settled(n.finish(n.conv(mixed, 2)), picture_out=True))
    assert (shuffle.input.shape, shuffle.op.order) == ((20, 2, 3), (0, 2, 1))


def test_trained_dense_weights_absorb_the_transpose_before_a_flatten():
    n = Net(1, 3, 4, 5)
    flat = n.add(ops.Reshape((-1, 40)), n.conv(n.x, 2))
    flat = n.add(ops.FakeQuant(Quantization.per_tensor(0.05)), flat)
    grid = Quantization.per_channel([0.01, 0.02, 0.03], axis=0)
    weights = n.add(ops.FakeQuant(grid), n.constant(3, 40))
    graph = n.finish(n.add(ops.FullyConnected(), flat, weights), open_batch=["x"])
    new = settled(graph, picture_out=False, batch=5)
    assert transposes(new) == []
    assert new.open_batch == {"x"}
    assert new.nodes[-1].inputs[1].producer.op.grid == grid


def test_a_dense_layer_reads_joined_and_scaled_pictures_as_they_lie():
    n = Net(1, 3, 4, 5)
    parts = [n.add(ops.Reshape((1, -1)), n.conv(n.x, channels)) for channels in (2, 3)]
    joined = n.add(ops.Concat(1), parts[0], n.constant(1, 7), parts[1])
    scaled = n.add(ops.Tanh(), n.add(ops.Sub(), n.constant(107), joined))
    y = n.add(ops.FullyConnected(), scaled, n.constant(4, 107))
    assert transposes(settled(n.finish(y), picture_out=False)) == []


def test_a_dense_layer_writes_a_picture_as_it_is_wanted():
    n = Net(1, 3, 4, 5)
    code = n.add(ops.Mean((2, 3)), n.conv(n.x, 6))
    grid = Quantization.per_channel(np.linspace(0.01, 0.1, 24), axis=0)
    weights = n.add(ops.FakeQuant(grid), n.constant(24, 6))
    flat = n.add(ops.RELU, n.add(ops.FullyConnected(), code, weights, n.constant(24)))
    y = n.conv(n.add(ops.Reshape((1, 4, 2, 3)), flat), 2)
    assert transposes(settled(n.finish(y), picture_out=True)) == []


def test_per_channel_ranges_follow_their_axis():
    n = Net(1, 3, 4, 5)
    snap = ops.FakeQuant(Quantization.per_channel([0.1, 0.2], axis=1))
    new = settled(n.finish(n.add(snap, n.conv(n.x, 2))), picture_out=True)
    assert new.nodes[-1].op.grid.axis == 3


def test_moved_ports_keep_their_names_and_are_reported():
    n = Net(1, 3, 4, 5)
    graph = n.finish(n.add(ops.RELU, n.conv(n.x, 2), name="result"))
    with collect_remarks() as remarks:
        new = settle_layout(graph, keep_layout=False)
    assert (new.inputs["x"].name, new.outputs["y"].name) == ("x", "result")
    assert remarks.notes[0].startswith(
        "Pictures were read as NHWC: x [1, 4, 5, 3], y [1, 4, 5, 2]."
    )


def test_kept_ports_cost_one_transpose_each():
    n = Net(1, 3, 4, 5)
    y = n.add(ops.Add(), n.conv(n.conv(n.x, 4), 3), n.x)
    new = settle_layout(n.finish(y), keep_layout=True)
    assert new.inputs["x"].shape == new.outputs["y"].shape == (1, 3, 4, 5)
    assert len(transposes(new)) == 2


def test_a_batch_that_a_reshape_fixes_is_closed_with_a_warning():
    n = Net(1, 3, 4, 5)
    graph = n.finish(n.add(ops.Reshape((1, 40)), n.conv(n.x, 2)), open_batch=["x"])
    with collect_remarks() as remarks:
        assert propagate_layout(graph).open_batch == set()
    assert "fixed at 1" in remarks.warnings[0]


def random_step(n, x, earlier):
    random, rank = n.random, x.rank
    axis = int(random.integers(rank))
    match random.integers(13):
        case 0 | 1 | 2:
            return n.add(ops.Transpose(tuple(random.permutation(rank).tolist())), x)
        case 3 if rank > 2 and axis:
            return n.add(ops.Reshape((*x.shape[: axis - 1], -1, *x.shape[axis + 1 :])), x)
        case 4 if rank < 6:
            part = next(k for k in (2, 3, 1) if x.shape[axis] % k == 0)
            return n.add(ops.Reshape((*x.shape[:axis], part, -1, *x.shape[axis + 1 :])), x)
        case 5:
            fitting = [y for y in earlier if y.shape == x.shape[rank - y.rank :]]
            return n.add(ops.Sub(), fitting[random.integers(len(fitting))], x)
        case 6:
            return n.add(ops.Mul(), x, n.constant(*x.shape[axis:]))
        case 7 if rank > 2:
            return n.add(ops.Mean((axis,), bool(random.integers(2))), x)
        case 8:
            return n.add(ops.Concat(axis), x, n.add(ops.Tanh(), x))
        case 9 if 2 < rank < 6:
            indices = random.integers(x.shape[axis], size=(2,) * random.integers(3))
            return n.add(ops.Gather(axis), x, n.b.constant(indices))
        case 11:
            return n.add(ops.FullyConnected(keep_dims=True), x, n.constant(6, x.shape[-1]))
        case 10:
            lower = n.add(ops.Sum((0,)), x)
            return n.add(ops.Add(), x, lower)
    return n.add(ops.Softmax(), x)


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_keep_their_meaning(seed):
    n = Net(2, 6, 1, 4, seed=seed)
    values = [n.x]
    for _ in range(14):
        values.append(random_step(n, values[-1], values))
    graph = n.finish(values[-1])
    x = n.random.normal(size=n.x.shape).astype(np.float32)
    assert_allclose(run(verify(propagate_layout(graph)), x), run(graph, x), rtol=1e-3, atol=1e-4)
