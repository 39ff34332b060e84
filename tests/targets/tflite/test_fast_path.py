import numpy as np
import pytest

import requant
from requant import ops
from requant.ir import Builder, DType, Model, Quantization, TensorType
from requant.lowering import XNNPACK_LIMITS
from requant.numerics.windows import Window
from requant.passes import set_io_types
from requant.targets.tflite.fast_path import FAST_PATH
from requant.targets.tflite.runtimes import DEFAULT_LITERT_LIBRARY, LITERT_LIBRARY, MICRO_LIBRARY
from tests.helpers.judging import assert_agrees, coded, observe
from tests.helpers.nets import ConvNet, pictures
from tests.helpers.rewriting import names

SHAPE = (1, 16, 16, 4)
CODES = np.random.default_rng(0).permuted(np.tile(np.arange(-128, 128), (4, 1)), axis=1)
CODES = CODES.T.astype(np.int8).reshape(SHAPE)
"""Every code in every channel."""

SLOW = {"Prelu", "HardSwish", "AveragePool", "Clamp"}


def layer(op, source, result, slopes=None):
    b = Builder()
    b.layer = "layer"
    operands = [b.input("x", TensorType(DType.INT8, SHAPE, Quantization.per_tensor(*source)))]
    if slopes is not None:
        operands.append(b.constant(slopes, DType.INT8, Quantization.per_tensor(0.013, 9)))
    return b.finish([b.add(op, *operands, like=coded(DType.INT8, *result), name="y")])


def check_rounding(graph, slack=0.0):
    """On each runtime as predicted; on the default one, the nearest code but for a real `slack`."""
    (node,), fast = graph.nodes, FAST_PATH.legalize(graph)
    assert not XNNPACK_LIMITS.refusals(fast)
    assert {each.layer for each in fast.nodes} == {"layer"}
    assert fast.output_types == graph.output_types

    x, y = node.input.quantization.dequantize(CODES), node.output
    ends = y.quantization.dequantize(np.array([-128, 127]))
    ideal = node.op.evaluate(x, *map(ops.real_values, node.inputs[1:])).clip(*ends)
    in_float = set_io_types(fast, DType.FLOAT32, DType.FLOAT32)
    found = observe(in_float, {"x": x[None]}, DEFAULT_LITERT_LIBRARY)["y"][0]
    assert np.abs(found - ideal).max() <= 0.501 * y.scale + slack
    for judge in (DEFAULT_LITERT_LIBRARY, LITERT_LIBRARY, MICRO_LIBRARY):
        assert_agrees(fast, {"x": CODES[None]}, judge)


@pytest.mark.parametrize(
    ("source", "result", "slopes"),
    [
        ((0.05, 20), (0.031, -40), [-128, 9, 30, 127]),
        ((2**-4, -128), (2**-3, 0), [-128, 9, 30, 127]),
        ((0.05, 127), (0.07, 3), CODES[0]),
        ((0.05, -7), (0.05, -7), [30]),
    ],
)
def test_prelu_gives_the_nearest_code_for_any_slopes(source, result, slopes):
    check_rounding(layer(ops.Prelu(), source, result, slopes))


@pytest.mark.parametrize("op", [ops.RELU, ops.RELU6])
@pytest.mark.parametrize("result", [(0.1, 5), (0.037, -100)])
def test_a_lone_relu_gives_the_nearest_code(op, result):
    check_rounding(layer(op, (0.1, 5), result))


@pytest.mark.parametrize(
    ("source", "result"), [((0.02, 20), (0.009, -86)), ((2**-2, -3), (2**-3, -125))]
)
def test_hard_swish_adds_only_the_rounding_of_its_gate(source, result):
    check_rounding(layer(ops.HardSwish(), source, result), slack=3 * 0.5 / 255)


@pytest.mark.parametrize(
    "op",
    [
        ops.AveragePool(Window((16, 16))),
        ops.AveragePool(Window((2, 2), (2, 2)).same((16, 16))),
        ops.AveragePool(Window((5, 3), (2, 1)), activation=ops.RELU),
    ],
)
def test_an_average_gives_the_nearest_code(op):
    check_rounding(layer(op, (0.1, 5), (0.1, 5)))


@pytest.mark.parametrize(
    ("op", "scale"),
    [
        (ops.AveragePool(Window((3, 3)).same((16, 16))), 0.1),
        (ops.AveragePool(Window((8, 8), (8, 8))), 0.1),
        (ops.AveragePool(Window((16, 16)), activation=ops.RELU), 0.1),
        (ops.HardSwish(), 10),
    ],
)
def test_a_layer_stays_where_another_form_would_be_wrong_or_no_faster(op, scale):
    graph = layer(op, (scale, 5), (scale, 5))
    assert names(FAST_PATH.legalize(graph)) == [op.name]


def network(open_batch=()):
    net = ConvNet()
    x = net.convolution(net.real("x", 1, 8, 8, 3), 8, "first", 3, ops.UNCLAMPED)
    x = net.add(ops.Prelu(), x, net.normal(8, gain=0.3), name="prelu")
    x = net.convolution(x, 8, "second", 3, ops.UNCLAMPED, gains=4)
    x = net.add(ops.Sub(), net.add(ops.RELU, x, name="relu"), x, name="rest")
    x = net.add(ops.HardSwish(), x, name="swish")
    x = net.convolution(x, 8, "third", gains=np.geomspace(1, 0.02, 8))
    x = net.add(ops.AveragePool(Window((2, 2), (2, 2))), x, name="pool")
    x = net.depthwise(x, "fourth", gains=np.geomspace(1, 50, 8))
    x = net.add(ops.AveragePool(Window((4, 4))), x, name="mean")
    return Model((net.finish([x], open_batch=open_batch),))


X = pictures(network().graph())


@pytest.mark.parametrize("open_batch", [(), ["x"]])
def test_quantize_stays_inside_xnnpack(open_batch, tmp_path):
    result = requant.quantize(network(open_batch), X, tmp_path / "model.tflite")
    written = requant.load(tmp_path / "model.tflite").graph()
    assert not result.summary.outside_xnnpack
    assert SLOW.isdisjoint(names(written))
    assert written.open_batch == set(open_batch)


@pytest.mark.parametrize(
    "options",
    [
        {"integer_only": True},
        {"power_of_two": True},
        {"target": "tflite-micro"},
        {"target": "ethos-u"},
        {"target": "qnn"},
    ],
)
def test_other_hardware_gets_the_plain_operators(options):
    result = requant.quantize(network(), X, effort="minmax", **options)
    assert {"Prelu", "AveragePool", "Clamp"} <= set(names(result.model.graph()))


def test_a_saved_recipe_gives_the_same_file(tmp_path):
    first, second, recipe = (tmp_path / name for name in ("a.tflite", "b.tflite", "recipe.toml"))
    requant.quantize(network(), X, first, save_recipe=recipe, min_sqnr=30)
    requant.quantize(network(), X, second, recipe=recipe)
    assert first.read_bytes() == second.read_bytes()


def test_convert_leaves_a_quantized_model_as_it_is(tmp_path):
    plain = requant.quantize(network(), X, effort="minmax", integer_only=True).model
    requant.convert(plain, tmp_path / "model.tflite")
    assert set(names(requant.load(tmp_path / "model.tflite").graph())) >= SLOW


@pytest.mark.parametrize("effort", ["minmax", "default"])
def test_compare_shows_the_layers_of_the_float_model(effort, tmp_path):
    source, path = network(), tmp_path / "model.tflite"
    requant.quantize(source, X, path, effort=effort)
    layers = requant.compare(source, path, X).layers[1:]
    expected = [(node.layer, node.op.name) for node in source.graph().nodes]
    assert [(each.name, each.operator) for each in layers] == expected
    for each in (each for each in layers if each.operator in SLOW):
        assert each.own_sqnr_db > each.rounding_sqnr_db - 1
    assert min(each.sqnr_db for each in layers) > 15
