"""What we write means in LiteRT what it means to us, and reads back as it was."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from requant.ir import DType, Graph, Model, Node, format_graph, verify
from requant.numerics.quantization import nudged_grid
from requant.numerics.windows import Window
from requant.passes import simplify
from tests.helpers.cases import (
    BY_NAME,
    CASES,
    PICTURE,
    ROWS,
    case,
    constant,
    float_graph,
    float_samples,
)
from tests.helpers.cases_integer import TYPED_CASES, Scheme, code_samples, integer_graph
from tests.helpers.needs import corpus
from tests.helpers.tflite_files import operators, random_inputs, run, unpacked

UNEVEN = Window((3, 3), (2, 2), padding=((2, 0), (1, 2)))
SPREAD = Window((2, 2), (2, 2), dilation=(2, 1))
ODD_CLAMP = ops.Clamp(-0.5, 1.25)

RESPELLED = [
    case("uneven_conv", ops.Conv2D(UNEVEN), PICTURE, constant(2, 3, 3, 5)),
    case("uneven_depthwise", ops.DepthwiseConv2D(UNEVEN), PICTURE, constant(1, 3, 3, 5)),
    case("uneven_max_pool", ops.MaxPool(UNEVEN), PICTURE),
    case("uneven_average_pool", ops.AveragePool(UNEVEN, ops.RELU), PICTURE),
    case("cropped", ops.TransposeConv2D(UNEVEN, (14, 9)), PICTURE, constant(2, 3, 3, 5)),
    case(
        "spread_and_enlarged", ops.TransposeConv2D(SPREAD, (19, 13)), PICTURE, constant(2, 2, 2, 5)
    ),
    case("four_bit_range", ops.FakeQuant(*nudged_grid(-1, 2, 4, narrow_range=True)), ROWS),
    case("wide_range", ops.FakeQuant(*nudged_grid(-1, 2, 16, narrow_range=False)), ROWS),
    case("channel_ranges", ops.FakeQuant(*nudged_grid([-1, -2, 0], [3, 1, 2], 8, False, 0)), ROWS),
    case("wide_channels", ops.FakeQuant(*nudged_grid([-1, -2, 0], [3, 1, 2], 12, False, 0)), ROWS),
    case("odd_clamp", ODD_CLAMP, ROWS),
    case("odd_activation", ops.Add(ODD_CLAMP), ROWS, ROWS),
    case("reversed", ops.Slice((ops.Span(step=-1), ops.Span(-2, -(2**63), -4))), ROWS),
]


def written(graph):
    return write_tflite(Model((graph,)))


@pytest.mark.parametrize("case", CASES + RESPELLED, ids=str)
def test_litert_computes_what_a_float_graph_means(case):
    graph, sample = float_graph(case), {p: x[0] for p, x in float_samples(case, 1).items()}
    data = written(graph)
    again = verify(read_tflite(data).graph())
    for delegate in (False, True):
        results = run(data, *sample.values(), delegate=delegate)
        for theirs, ours in zip(results, ops.evaluate(graph, sample).values(), strict=True):
            assert_allclose(theirs, ours, atol=1e-4)
    assert written(again) == data


@pytest.mark.parametrize(("case", "dtype"), TYPED_CASES, ids=str)
def test_an_integer_graph_reads_back_as_it_was(case, dtype):
    graph = integer_graph(case, Scheme(dtype, power_of_two=True))
    again = read_tflite(written(graph)).graph()
    assert not any(isinstance(node.op, ops.Opaque) for node in again.nodes)
    for name, value in graph.by_name.items():
        assert again.by_name[name].type == value.type
        assert_array_equal(again.by_name[name].data, value.data)


@pytest.mark.parametrize(
    "scheme", [Scheme(weights=DType.INT4), Scheme(DType.INT16, bias=DType.INT32)]
)
@pytest.mark.parametrize("name", ["conv", "dense"])
def test_narrow_weights_and_biases_reach_the_kernel(name, scheme):
    graph = integer_graph(BY_NAME[name], scheme)
    x = code_samples(BY_NAME[name], graph, 1)["x0"][0]
    result = graph.outputs["y0"]
    real = ops.evaluate(graph, {"x0": graph.inputs["x0"].quantization.dequantize(x)})["y0"]
    expected = result.quantization.quantize(real, result.dtype)
    assert np.abs(run(written(graph), x)[0].astype(int) - expected).max() <= 1
    assert format_graph(read_tflite(written(graph)).graph()) == format_graph(graph)


@pytest.mark.parametrize(
    ("name", "scheme", "builtin", "version", "runtime"),
    [
        ("conv", None, "CONV_2D", 1, "1.5.0"),
        ("conv", Scheme(), "CONV_2D", 3, "1.14.0"),
        ("conv", Scheme(DType.INT16), "CONV_2D", 1, "2.3.0"),
        ("conv", Scheme(DType.INT16, bias=DType.INT32), "CONV_2D", 8, "2.15.0"),
        ("conv", Scheme(weights=DType.INT4), "CONV_2D", 7, "2.13.0"),
        ("conv", Scheme(DType.INT16, weights=DType.INT4), "CONV_2D", 7, "2.19.0"),
        ("dense", Scheme(weights=DType.INT4, per_channel=False), "FULLY_CONNECTED", 10, "2.13.0"),
        ("dense", Scheme(weights=DType.INT4), "FULLY_CONNECTED", 10, "2.19.0"),
        ("conv_grouped", Scheme(), "CONV_2D", 6, "2.9.0"),
        ("depthwise_dilated", None, "DEPTHWISE_CONV_2D", 2, "1.12.0"),
        ("dense", Scheme(), "FULLY_CONNECTED", 4, "1.14.0"),
        ("dense", Scheme(DType.INT16, weights=DType.INT4), "FULLY_CONNECTED", 13, "2.19.0"),
        ("dense_keeping_axes", Scheme(), "FULLY_CONNECTED", 5, "2.0.0"),
        ("transposed_relu", Scheme(), "TRANSPOSE_CONV", 4, "2.13.0"),
        ("add", Scheme(DType.INT16), "ADD", 3, "2.4.0"),
        ("bilinear_half_pixel", Scheme(), "RESIZE_BILINEAR", 3, "2.2.0"),
        ("pad_with_value", Scheme(), "PADV2", 2, "1.14.0"),
        ("broadcast", None, "BROADCAST_TO", 2, "2.5.0"),
    ],
)
def test_each_operator_gets_its_lowest_version(name, scheme, builtin, version, runtime):
    data = written(integer_graph(BY_NAME[name], scheme) if scheme else float_graph(BY_NAME[name]))
    assert operators(data) == [(builtin, version)]
    assert read_tflite(data).metadata["min_runtime_version"].rstrip(b"\0") == runtime.encode()


def test_a_clamp_is_dropped_only_where_the_type_implies_it():
    graph = integer_graph(
        case("add", ops.Add(ops.Clamp(-100.0, 0.5)), ROWS, ROWS), Scheme(spread=1)
    )
    (node,) = graph.nodes
    narrow = Node.producing(node.op, node.inputs, [("y", node.input.type)], "add")  # about -4 to 4
    graph = Graph(graph.inputs, (narrow,), {"y": narrow.output})
    assert [name for name, _ in operators(written(graph))] == ["ADD", "MINIMUM"]


def test_weights_are_aligned():
    data = written(integer_graph(BY_NAME["conv"]))
    start = np.frombuffer(data, np.uint8).ctypes.data
    stored = [each.data for each in unpacked(data).buffers[1:]]
    assert [(each.ctypes.data - start) % 16 for each in stored] == [0, 0, 0]


def _real_models():
    return sorted(corpus("models").glob("*.tflite"))


def test_every_real_model_computes_the_same_after_a_round_trip():
    for path in _real_models():
        model = read_tflite(path.read_bytes(), path.name)
        inputs = random_inputs(model.graph(), batch=2)
        before, after = (
            run(d, *inputs, delegate=True) for d in (path.read_bytes(), write_tflite(model))
        )
        for old, new in zip(before, after, strict=True):
            assert_array_equal(new, old, path.name)


def test_every_real_float_model_computes_the_same_when_simplified():
    for path in _real_models():
        model = read_tflite(path.read_bytes(), path.name)
        if any(value.is_quantized for value in model.graph().values()):
            continue
        simple = model.map(simplify).map(verify)
        assert simple.graph().open_batch == model.graph().open_batch
        inputs = random_inputs(model.graph(), batch=2)
        before, after = (
            run(d, *inputs, delegate=True) for d in (path.read_bytes(), write_tflite(simple))
        )
        for old, new in zip(before, after, strict=True):
            assert np.abs(new - old).max() <= 1e-5 * np.abs(old).max(), path.name
