"""Every operator is lowered or refused, and so is every layer that breaks a limit."""

import numpy as np
import pytest

import requant
from requant import ops
from requant.ir import Builder, DType, Model, Quantization, TensorType
from requant.numerics.windows import Window
from requant.support.diagnostics import collect_remarks
from requant.support.errors import UnsupportedError, UsageError
from requant.targets.hexagon import HEXAGON_NN, Simulator, to_hexagon
from requant.targets.hexagon.limits import HEXAGON_LIMITS
from tests.helpers.cases import CASES, case, constant, data, float_graph
from tests.helpers.cases_integer import Scheme, code_samples, integer_graph
from tests.helpers.hexagon import constant_inputs, distance_from_litert, largest_gap, op_names
from tests.helpers.quantizing import Net, noise, quantize

X = data(1, 9, 8, 6)
DEEP = data(1, 9, 8, 40)


def same(kernel, stride=(1, 1), dilation=(1, 1)):
    return Window(kernel, stride, dilation).same((9, 8))


def conv(name, window, x=X, channels=4):
    return case(
        name,
        ops.Conv2D(window),
        x,
        constant(channels, *window.kernel, x.shape[3]),
        constant(channels),
    )


def depthwise(name, window, x=X):
    depth = x.shape[3]
    return case(
        name, ops.DepthwiseConv2D(window), x, constant(1, *window.kernel, depth), constant(depth)
    )


def transposed(name, window, size):
    return case(
        name, ops.TransposeConv2D(window, size), X, constant(3, *window.kernel, 6), constant(3)
    )


ODD_PADDING = Window((3, 3), (2, 2), padding=((1, 1), (1, 1)))

CURED = [
    conv("stride_5", same((3, 3), (5, 4))),
    conv("patches", Window((4, 4), (4, 4)), data(1, 8, 12, 3)),
    conv("dilated_and_strided", same((3, 3), (2, 2), (2, 3))),
    conv("odd_padding", ODD_PADDING),
    conv("far_padding", same((11, 3))),
    conv("special_kernel", same((3, 3)), data(1, 9, 8, 2), channels=2),
    depthwise("depthwise_stride_3", same((3, 3), (3, 3))),
    depthwise("depthwise_1x1", Window((1, 1))),
    depthwise("depthwise_2x2", same((2, 2))),
    depthwise("depthwise_4x6", Window((4, 6), (2, 2))),
    depthwise("depthwise_9_wide", same((1, 9))),
    depthwise("depthwise_deep", same((5, 5), (2, 2)), DEEP),
    depthwise("depthwise_grown_deep", same((4, 4), (2, 2)), DEEP),
    transposed("transposed_unstrided", Window((3, 3), padding=((1, 1), (0, 0))), (9, 10)),
    transposed("transposed_dilated", Window((2, 2), (2, 2), (2, 2)), (19, 17)),
    transposed("transposed_with_gaps", Window((1, 2), (3, 3)), (27, 24)),
    case("max_pool_odd_padding", ops.MaxPool(ODD_PADDING), X),
    case("max_pool_13", ops.MaxPool(same((13, 13))), X),
    case("average_pool_odd_padding", ops.AveragePool(ODD_PADDING), X),
    case("half_pixel_twice", ops.ResizeBilinear((18, 16), half_pixel=True), X),
    case("half_pixel_nearest", ops.ResizeNearest((13, 5), half_pixel=True), X),
    case("reversal", ops.Slice((ops.Span(), ops.Span(step=-1), ops.Span(5, 1, -2), ops.Span())), X),
    case("five_axes", ops.Transpose((0, 1, 3, 4, 2)), data(1, 3, 5, 4, 2)),
]

REFUSED = [
    (transposed("wide_stride", Window((4, 4), (4, 4)), (36, 32)), "strides up to 3"),
    (transposed("wide_padding", Window((1, 1), padding=((1, 1), (0, 0))), (7, 8)), "its kernel"),
    (case("lopsided", ops.AveragePool(Window((3, 3), padding=((2, 0), (0, 0)))), X), "SAME or"),
    (case("half_pixel", ops.ResizeBilinear((13, 5), half_pixel=True), X), "whole factor"),
    (case("steep", ops.Softmax(), data(2, 9, low=-3e4, high=3e4)), "between 0 and 88"),
    (case("long", ops.Softmax(), data(1, 70_000)), "65,536"),
    (case("scattered", ops.Add(), data(2, 1, 2, 1, 2), data(1, 2, 1, 2, 1)), "four axes"),
    (case("product", ops.BatchMatMul(), data(3, 4), data(4, 2)), "no 8-bit kernel"),
]

DECLINED = (ops.BatchMatMul, ops.Div, ops.Compare, ops.Select, ops.LogSoftmax, ops.Cast)
NEED_MORE = {
    "bilinear_half_pixel",
    "bilinear_down_half_pixel",
    "gather_embedding",
    "gather_batched",
    "top_k",
}
LITERT_IS_COARSER = (ops.ResizeBilinear, ops.SquaredDifference)


@pytest.mark.parametrize(
    ("each", "dtype"),
    [(each, dtype) for each in CASES + CURED for dtype in each.types if dtype.bits == 8],
    ids=str,
)
def test_a_layer_is_within_a_code_of_litert_or_refused(each, dtype):
    graph = integer_graph(each, Scheme(dtype))
    if isinstance(each.op, DECLINED) or each.name in NEED_MORE:
        assert [refusal.layer for refusal in HEXAGON_NN.refusals(graph)] == [each.name]
    else:
        distance = distance_from_litert(graph, to_hexagon(graph), code_samples(each, graph, 3))
        assert distance <= (2 if isinstance(each.op, LITERT_IS_COARSER) else 1)


@pytest.mark.parametrize("each", CURED[:-2], ids=str)
def test_the_cured_layers_break_a_limit(each):
    (node,) = integer_graph(each).nodes
    assert HEXAGON_LIMITS.why(node)


@pytest.mark.parametrize(("each", "reason"), REFUSED, ids=str)
def test_a_refusal_names_the_layer_and_the_reason(each, reason):
    with pytest.raises(UnsupportedError, match=f"{each.name} .*{reason}"):
        to_hexagon(integer_graph(each))


@pytest.mark.parametrize("scheme", [None, Scheme(DType.INT16)], ids=["float", "int16"])
def test_other_types_are_refused(scheme):
    each = conv("layer", same((3, 3)))
    with pytest.raises(UnsupportedError, match=r"layer .*8-bit codes"):
        to_hexagon(integer_graph(each, scheme) if scheme else float_graph(each))


def codes(scale, zero_point=0, shape=()):
    return TensorType(DType.INT8, shape, Quantization.per_tensor(scale, zero_point))


def dense(scales, bias, output_scale=0.05):
    b = Builder()
    b.layer = "dense"
    rows = np.random.default_rng(0).integers(-127, 128, (len(scales), 16))
    weights = b.constant(rows, DType.INT8, Quantization.per_channel(scales, 0))
    grid = Quantization.per_channel(0.02 * np.array(scales), 0)
    operands = b.input("x", codes(0.02, 5, (4, 16))), weights, b.constant(bias, DType.INT32, grid)
    return b.finish({"y": b.add(ops.FullyConnected(), *operands, like=codes(output_scale))})


def any_codes(graph):
    rng = np.random.default_rng(1)
    return {p: rng.integers(-128, 128, (8, *x.shape), np.int8) for p, x in graph.inputs.items()}


@pytest.mark.parametrize(
    ("scales", "bias"),
    [([0.01, 1e-7, 0.0], [100, 10**9, 0]), ([1e-7, 2e-7], [2 * 10**9, 2 * 10**9])],
    ids=["under the floor", "bias at the limit"],
)
def test_small_scales_are_raised_and_keep_their_meaning(scales, bias):
    graph = dense(scales, bias)
    with collect_remarks() as remarks:
        lowered = to_hexagon(graph)
    assert "dense: 2 of" in remarks.warnings[0]
    assert constant_inputs(lowered, lowered.operations[1])[12].min() >= 1 / 1024
    assert distance_from_litert(graph, lowered, any_codes(graph)) <= 1


def test_a_bias_of_zeros_has_an_empty_range():
    graph = dense([0.01, 0.004], [0, 0])
    lowered = to_hexagon(graph)
    assert not any(map(np.any, constant_inputs(lowered, lowered.operations[1])[7:10]))
    assert distance_from_litert(graph, lowered, any_codes(graph)) <= 1


def test_a_largest_scale_of_zero_is_refused():
    with pytest.raises(UnsupportedError, match=r"dense .*largest weight scale is zero"):
        to_hexagon(dense([0.0, 0.0], [1, 2]))


def test_computed_weights_are_refused():
    b = Builder()
    x, weights = b.input("x", codes(0.1, 0, (1, 4))), b.input("w", codes(0.1, 0, (3, 4)))
    with pytest.raises(UnsupportedError, match="must be constant"):
        to_hexagon(b.finish([b.add(ops.FullyConnected(), x, weights, like=codes(1))]))


def test_a_mean_with_a_fine_scale_is_computed_coarser():
    b = Builder()
    mean = b.add(ops.Mean((1,)), b.input("x", codes(0.09, 0, (1, 4, 9))), like=codes(0.01))
    graph = b.finish([mean])
    with collect_remarks() as remarks:
        lowered = to_hexagon(graph)
    assert op_names(lowered)[:2] == ["QuantizedMean_8", "Requantize_8to8"]
    assert "cannot reach the scale 0.01" in remarks.warnings[0]
    assert distance_from_litert(graph, lowered, any_codes(graph)) <= 2


def test_a_function_that_litert_lacks_gets_the_nearest_codes():
    b = Builder()
    graph = b.finish([b.add(ops.Square(), b.input("x", codes(1, 0, (256,))), like=codes(64, -128))])
    (found,) = (
        Simulator(to_hexagon(graph)).run({"x": np.arange(256, dtype=np.uint8)[None]}).values()
    )
    assert largest_gap(found[0], np.minimum(((np.arange(256) - 128) ** 2 + 32) // 64, 255)) == 0


def test_the_solver_keeps_channel_scales_above_the_floor():
    b = Net()
    weights = b.rng.standard_normal((3, 16)) * [[1], [1e-2], [1e-6]]
    graph = b.finish([b.add(ops.FullyConnected(), b.real("x", 1, 16), b.constant(weights))])
    outcome = quantize(graph, noise(graph), HEXAGON_NN.description)
    (layer,) = outcome.graph.nodes
    scales = layer.inputs[1].quantization.scales
    assert min(scales) == max(scales) / 1024
    with collect_remarks() as remarks:
        lowered = to_hexagon(outcome.graph)
    assert not remarks.warnings
    written = constant_inputs(lowered, lowered.operations[1])[1]
    assert largest_gap(written[0, 0].T, layer.inputs[1].array.astype(int) + 128) == 0


def test_ports_are_uint8_and_nothing_else_can_be_asked():
    model = Model((dense([0.01, 0.02], [1, 2]),))
    summary = requant.convert(model, target="hexagon-nn").summary
    assert "plus 128" in summary.notes[0]
    with pytest.raises(UsageError, match="ports are uint8"):
        requant.convert(model, target="hexagon-nn", input_type="float32")
