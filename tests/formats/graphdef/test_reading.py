import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import requant
from requant import ops
from requant.analysis.inventory import computes_in_float
from requant.targets.tflite.runtimes import LITERT_LIBRARY
from tests.helpers.graphdefs import GraphDef
from tests.helpers.needs import corpus

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1, 6, 5, 4)).astype(np.float32)
FILTER = RNG.normal(size=(3, 2, 4, 2))
GAMMA, BETA, MEAN, VARIANCE = RNG.uniform(0.5, 2, (4, 2))


def windows(x, padding, kernel=(3, 2), strides=(2, 1)):
    """[batch, row, column, channel, kernel row, kernel column]"""
    padded = np.pad(x, ((0, 0), *padding, (0, 0)))
    return np.lib.stride_tricks.sliding_window_view(padded, kernel, (1, 2))[
        :, :: strides[0], :: strides[1]
    ]


def result(g, tmp_path, x=X, **options):
    (only,) = requant.run(
        g.save(tmp_path / "g.pb"), x, **{"keep_layout": False, **options}
    ).values()
    return only


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_explicit_padding_and_batch_norm_in_either_layout(tmp_path, layout):
    order = ["NHWC".index(axis) for axis in layout]
    g = GraphDef()
    x = g.input(*X.transpose(order).shape)
    paddings = np.array([(0, 0), (2, 0), (0, 1), (0, 0)])[order].ravel().tolist()
    strides = np.array([1, 2, 1, 1])[order].tolist()
    y = g.add(
        "Conv2D",
        x,
        FILTER,
        strides=strides,
        padding="EXPLICIT",
        explicit_paddings=paddings,
        data_format=layout,
    )
    y = g.add("BiasAdd", y, BETA, data_format=layout)
    g.add(
        "FusedBatchNormV3",
        y,
        GAMMA,
        BETA,
        MEAN,
        VARIANCE,
        is_training=False,
        epsilon=0.5,
        data_format=layout,
    )

    convolved = np.einsum("nrcikl,klio->nrco", windows(X, [(2, 0), (0, 1)]), FILTER) + BETA
    wanted = (convolved - MEAN) / np.sqrt(VARIANCE + 0.5) * GAMMA + BETA
    assert_allclose(result(g, tmp_path), wanted, atol=1e-5)
    assert_allclose(result(g, tmp_path, keep_layout=True), wanted.transpose(order), atol=1e-5)
    assert [
        node.op.name
        for node in requant.load(tmp_path / "g.pb").graph().nodes
        if node.op.name != "Pad"
    ] == ["Conv2D"]


def test_a_depthwise_filter_with_a_multiplier_keeps_its_trained_ranges(tmp_path):
    g = GraphDef()
    ranges = np.array([1.27, 2.54])
    weights = g.add("FakeQuantWithMinMaxVarsPerChannel", FILTER, -ranges, ranges, narrow_range=True)
    g.add("DepthwiseConv2dNative", g.input(*X.shape), weights, strides=[1, 2, 1, 1], padding="SAME")
    snapped = np.clip(np.rint(FILTER / (ranges / 127)), -127, 127) * (ranges / 127)
    wanted = np.einsum("nrcikl,klim->nrcim", windows(X, [(0, 1), (0, 1)]), snapped)
    assert_allclose(result(g, tmp_path), wanted.reshape(1, 3, 5, 8), atol=1e-5)
    (node,) = requant.quantize(tmp_path / "g.pb", X).model.graph().nodes
    assert_allclose(node.inputs[1].quantization.scales, [0.01, 0.02] * 4, rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (
            lambda g, x: g.add(
                "StridedSlice",
                x,
                [0, 0, -1],
                [0, 0, 0],
                [1, -2, 1],
                ellipsis_mask=1,
                begin_mask=2,
                end_mask=2,
                shrink_axis_mask=4,
            ),
            X[..., ::-2, -1],
        ),
        (lambda g, x: g.add("Slice", x, [0, 1, 2, 0], [-1, 2, -1, 3]), X[:, 1:3, 2:, :3]),
        (lambda g, x: g.add("Neg", g.add("SplitV", x, [1, -1], -1) + ":1"), -X[..., 1:]),
        (lambda g, x: g.add("Neg", g.add("Unpack", x, axis=2) + ":3"), -X[:, :, 3]),
        (lambda g, x: g.add("Pack", x, g.add("Abs", x), axis=-1), np.stack([X, abs(X)], -1)),
        (lambda g, x: g.add("ConcatV2", x, g.add("Relu", x), 1), np.hstack([X, X.clip(0)])),
        (lambda g, x: g.add("Mean", x, [-2, 1], keep_dims=True), X.mean((1, 2), keepdims=True)),
        (lambda g, x: g.add("ClipByValue", x, -0.5, 0.25), X.clip(-0.5, 0.25)),
        (lambda g, x: g.add("Softplus", x), np.logaddexp(X, 0)),
        (lambda g, x: g.add("Selu", x), 1.05070099 * np.where(X < 0, 1.67326324 * np.expm1(X), X)),
        (
            lambda g, x: g.add("Mul", x, g.add("Erfc", g.add("Mul", x, -(0.5**0.5)))),
            2 * ops.Gelu().evaluate(X),
        ),
        (lambda g, x: g.add("LeakyRelu", x), np.maximum(X, 0.2 * X)),
        (lambda g, x: g.add("SelectV2", g.add("Less", x, 0.0), x, 1.0), np.where(X < 0, X, 1)),
        (
            lambda g, x: g.add(
                "MaxPool", x, ksize=[1, 3, 2, 1], strides=[1, 2, 1, 1], padding="VALID"
            ),
            windows(X, [(0, 0)] * 2).max((4, 5)),
        ),
    ],
)
def test_operators(tmp_path, build, wanted):
    g = GraphDef()
    build(g, g.input(*X.shape))
    assert_allclose(result(g, tmp_path), wanted, atol=1e-6)


def test_shape_arithmetic_folds_and_the_batch_stays_open(tmp_path):
    g = GraphDef()
    x = g.input(-1, 6, 5, 4)
    batch = g.add("StridedSlice", g.add("Shape", x), [0], [1], [1], shrink_axis_mask=1)
    weights = RNG.normal(size=(120, 3))
    g.add("MatMul", g.add("Reshape", x, g.add("Pack", batch, 120)), weights)
    assert_allclose(result(g, tmp_path), X.reshape(1, -1) @ weights, atol=1e-4)
    assert requant.load(tmp_path / "g.pb").graph().open_batch == {"x"}


def test_all_unreadable_nodes_are_listed_and_can_be_cut_off(tmp_path):
    g = GraphDef()
    x = g.add("Reshape", g.add("Mfcc", g.input(9), name="front"), X.shape, name="features")
    y = g.add("Conv2D", x, FILTER, strides=[1, 2, 1, 1], padding="VALID", name="conv")
    g.add("TopKV2", y, 1, name="back")
    with pytest.raises(
        requant.UnsupportedError, match="Candidates for --inputs: features"
    ) as caught:
        requant.load(g.save(tmp_path / "g.pb"))
    assert [each.layer for each in caught.value.refusals] == ["front", "back"]
    wanted = np.einsum("nrcikl,klio->nrco", windows(X, [(0, 0)] * 2), FILTER)
    assert_allclose(result(g, tmp_path, inputs=["features"], outputs=["conv:0"]), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda g, x: g.add("FakeQuantWithMinMaxVars", x, -1.0, g.add("Max", x, [0, 1, 2, 3])),
            "range is not constant",
        ),
        (lambda g, x: g.add("FusedBatchNorm", x, *np.ones((4, 4))), "training mode"),
        (lambda g, x: g.add("Mul", x, g.add("VariableV2")), "not frozen"),
        (lambda g, x: g.add("Relu", g.add("Less", x, x)), "not on bool"),
        (lambda g, x: g.add("FakeQuantWithMinMaxArgs", g.add("ArgMax", x, 1)), "must be float"),
        (lambda g, x: g.add("BroadcastTo", x, [1] * 64), "do not broadcast"),
        (lambda g, x: g.add("Mul", x, "absent"), "nothing computes 'absent'"),
        (
            lambda g, x: g.add("Neg", g.add("Mul", x, "loop", name="loop")),
            "nothing computes 'loop' before",
        ),
        (lambda g, x: g.add("Mul", x, g.add("Fill", [2**20, 2**20], 1.0)), "over the limit"),
        (lambda g, x: g.add("Mul", x, g.input(1, -1, -1, 4, name="z")), "--input-shape z="),
        (
            lambda g, x: g.add("Conv2D", x, FILTER, strides=[1, 0, 1, 1], padding="SAME"),
            "impossible",
        ),
    ],
)
def test_refusals_name_the_cause(tmp_path, build, message):
    g = GraphDef()
    build(g, g.input(*X.shape))
    with pytest.raises(requant.ModelError, match=message):
        requant.load(g.save(tmp_path / "g.pb"))


@pytest.mark.parametrize("name", ["raw_fakequant", "tfmot_qat"])
def test_a_trained_graph_needs_no_samples_and_follows_tensorflow(tmp_path, name):
    source, path = requant.load(corpus(f"models/{name}.pb")), tmp_path / "int8.tflite"
    recorded = np.load(corpus(f"samples/qat/{name}.npz"))
    requant.quantize(source, output=path)
    graph = requant.load(path).graph()
    assert not any(map(computes_in_float, graph.nodes))
    snaps = [n for n in source.graph().nodes if isinstance(n.op, ops.FakeQuant)]
    trained = {scale for node in snaps for scale in node.op.grid.scales}
    assert {value.scale for value in graph.values() if not value.is_constant} <= trained

    (x,), (y,) = graph.inputs.values(), graph.outputs.values()
    codes = x.quantization.quantize(recorded["x"][:, None], x.dtype)
    (found,) = LITERT_LIBRARY.load(path.read_bytes(), graph).run({"x": codes}).values()
    wanted = y.quantization.quantize(recorded["tensorflow_output"], y.dtype)
    assert np.abs(found[:, 0].astype(int) - wanted).max() <= 2


def test_micro_speech_from_its_features_on(tmp_path):
    source, path = corpus("models/micro_speech_qat_fakequant.pb"), tmp_path / "int8.tflite"
    with pytest.raises(requant.ModelError, match="Candidates for --inputs: Reshape_2"):
        requant.load(source)
    features = RNG.uniform(0, 26, (4, 49, 40, 1))
    (graph,) = requant.quantize(source, features, path, inputs=["Reshape_2"]).summary.graphs
    assert_array_equal(graph.float_layers, ())
    assert requant.verify(path).passed


def test_an_exponent_of_higher_rank_broadcasts(tmp_path):
    g = GraphDef()
    g.add("Pow", g.input(*X.shape), np.full((1,) * 5, 2.0))
    assert_allclose(result(g, tmp_path), np.square(X)[None], rtol=1e-6, strict=True)


def test_a_cut_at_a_copy_serves_the_readers_of_its_original(tmp_path):
    g = GraphDef()
    features = g.add("Reshape", g.add("Mfcc", g.input(9)), X.shape)
    g.add("Mul", g.add("Identity", features, name="copy"), g.add("Abs", features))
    assert_array_equal(result(g, tmp_path, inputs=["copy"]), X * abs(X))


def test_a_further_result_that_requant_lacks_is_refused(tmp_path):
    g = GraphDef()
    norm = g.add("FusedBatchNorm", g.input(*X.shape), *np.ones((4, 4)), is_training=False, name="n")
    g.add("Neg", f"{norm}:1")
    with pytest.raises(requant.UnsupportedError, match="further output n:1 is not supported"):
        requant.load(g.save(tmp_path / "g.pb"))
