import numpy as np
import pytest

from requant import ops
from requant.ir import DType, Quantization, TensorType, format_graph
from requant.numerics.windows import Window
from requant.ops import Span
from requant.passes import simplify
from tests.helpers.quantizing import Net
from tests.helpers.rewriting import names, rewritten


def simplified(b, result, **options):
    return rewritten(b, result, simplify, **options)


def convolved(b, x=None, **options):
    x = x or b.real("x", 1, 6, 7, 3)
    return b.add(ops.Conv2D(Window((3, 3)), **options), x, b.normal(5, 3, 3, 3), name="conv")


def test_batch_norm_and_activation_fold_into_the_layer_which_keeps_its_name():
    b = Net()
    x = convolved(b)
    for op in (ops.Sub(), ops.Div(), ops.Mul(), ops.Add()):
        x = b.add(op, x, b.normal(1, 1, 5))
    x = b.add(ops.Minimum(), b.constant(6.0), b.add(ops.RELU, x), name="out")
    graph = simplified(b, x)
    assert format_graph(graph).splitlines()[1] == (
        "%out = Conv2D<activation=Clamp<low=0, high=6>, window=3x3>"
        "(%x, float32[5, 3, 3, 3], float32[5]): float32[1, 4, 5, 5]"
    )
    assert [node.layer for node in graph.nodes] == ["conv"]


def test_depthwise_weights_are_scaled_along_their_last_axis():
    b = Net()
    x = b.add(ops.DepthwiseConv2D(Window((2, 2))), b.real("x", 1, 4, 4, 2), b.normal(1, 2, 2, 4))
    assert names(simplified(b, b.add(ops.Sub(), b.normal(4), x))) == ["DepthwiseConv2D"]


@pytest.mark.parametrize(
    "obstacle", ["activation", "second reader", "varies by column", "enlarges"]
)
def test_a_factor_stays_where_folding_it_would_be_wrong(obstacle):
    b = Net()
    conv = convolved(b, activation=ops.RELU if obstacle == "activation" else ops.UNCLAMPED)
    shape = {"varies by column": (5, 1), "enlarges": (2, 1, 1, 5)}.get(obstacle, (5,))
    x = b.add(ops.Mul(), conv, b.normal(*shape))
    x = b.add(ops.Add(), x, conv) if obstacle == "second reader" else x
    assert "Mul" in names(simplified(b, x))


def test_input_scaling_is_absorbed_but_an_offset_is_not():
    b = Net()
    centred = b.add(ops.Sub(), b.real("x", 1, 6, 7, 3), b.constant(2.0))
    x = convolved(b, b.add(ops.Div(), centred, b.constant(127.5)))
    assert names(simplified(b, x)) == ["Sub", "Conv2D"]


def test_a_run_of_constant_arithmetic_is_one_mul_and_one_add():
    b = Net()
    x = b.real("x", 2, 3)
    for op in (ops.Add(), ops.Mul(), ops.Sub(), ops.Div(), ops.Add(ops.RELU)):
        x = b.add(op, x, b.normal(3))
    assert names(simplified(b, x)) == ["Mul", "Add"]


def test_clamps_that_do_not_overlap_give_a_constant_value():
    b = Net()
    x = b.add(ops.Clamp(2.0, 3.0), b.add(ops.RELU_N1_TO_1, b.real("x", 9)))
    assert [node.op for node in simplified(b, x).nodes] == [ops.Clamp(2.0, 2.0)]


def _gate(b, x, shift=3.0):
    return b.add(ops.RELU6, b.add(ops.Add(), x, b.constant(shift)))


def _times(b, x, y):
    return b.add(ops.Mul(), x, b.constant(y) if isinstance(y, float) else y)


@pytest.mark.parametrize(
    "spell",
    [
        lambda b, x: b.add(ops.Div(), _times(b, x, _gate(b, x)), b.constant(6.0)),
        lambda b, x: _times(b, _times(b, _gate(b, x), 0.16667), x),
        lambda b, x: _times(b, _times(b, x, 1 / 6), _gate(b, x)),
        lambda b, x: _times(
            b, x, b.add(ops.Add(ops.Clamp(0, 1)), _times(b, x, 1 / 6), b.constant(0.5))
        ),
    ],
)
def test_hard_swish_is_recognized(spell):
    b = Net()
    assert names(simplified(b, spell(b, convolved(b)))) == ["Conv2D", "HardSwish"]


def test_a_gate_that_only_resembles_hard_swish_stays():
    b = Net()
    x = b.real("x", 20)
    assert names(simplified(b, _times(b, x, _gate(b, x, shift=2.5)))) == ["Add", "Mul"]


def test_prelu_is_recognized_as_keras_spells_it():
    b = Net()
    x = convolved(b)
    below = _times(b, b.normal(5), b.add(ops.RELU, b.add(ops.Neg(), x)))
    assert names(simplified(b, b.add(ops.Add(), b.add(ops.RELU, x), below))) == ["Conv2D", "Prelu"]


@pytest.mark.parametrize(("bound", "is_leaky"), [(0.0, True), (0.5, False)])
def test_a_scaled_minimum_beside_a_relu_is_leaky_only_if_they_meet_at_zero(bound, is_leaky):
    b = Net()
    x = b.real("x", 20)
    below = _times(b, b.add(ops.Minimum(), x, b.constant(bound)), 0.25)
    graph = simplified(b, b.add(ops.Sub(), b.add(ops.RELU, x), below))
    assert ([node.op for node in graph.nodes] == [ops.LeakyRelu(-0.25)]) == is_leaky


@pytest.mark.parametrize(("slope", "expected"), [(0.1, ["LeakyRelu"]), (2.0, ["Mul", "Maximum"])])
def test_a_maximum_with_a_multiple_is_leaky_only_below_one(slope, expected):
    b = Net()
    x = b.real("x", 20)
    assert names(simplified(b, b.add(ops.Maximum(), _times(b, x, slope), x))) == expected


MARGINS = ((0, 0), (2, 0), (1, 2), (0, 0))


@pytest.mark.parametrize(
    ("pool", "fill", "amounts", "is_fused"),
    [
        (None, 0.0, MARGINS, True),
        (None, 1.0, MARGINS, False),
        (None, 0.0, ((1, 0), *MARGINS[1:]), False),
        (ops.MaxPool(Window((3, 3))), -3.4e38, MARGINS, True),
        (ops.MaxPool(Window((3, 3))), 0.0, MARGINS, False),
        (ops.MaxPool(Window((2, 2))), -3.4e38, MARGINS, False),
        (ops.AveragePool(Window((3, 3))), 0.0, MARGINS, False),
    ],
)
def test_a_pad_is_fused_only_where_its_fill_has_no_effect(pool, fill, amounts, is_fused):
    b = Net()
    padded = b.add(ops.Pad(amounts), b.real("x", 1, 6, 7, 3), b.constant(fill))
    graph = simplified(b, b.add(pool, padded) if pool else convolved(b, padded))
    assert ("Pad" not in names(graph)) == is_fused


def test_space_to_batch_becomes_dilation_and_then_batch_norm_folds():
    b = Net()
    x = b.add(ops.SpaceToBatch((2, 3), ((2, 3), (3, 5))), b.real("x", 1, 9, 10, 3))
    x = b.add(ops.BatchToSpace((2, 3), ((0, 1), (0, 2))), convolved(b, x))
    (node,) = simplified(b, b.add(ops.Mul(), x, b.normal(5)), open_batch=["x"]).nodes
    assert node.op.window == Window((3, 3), dilation=(2, 3), padding=((2, 2), (3, 3)))


def test_a_dilated_sequence_convolution_is_fused_across_its_reshapes():
    b = Net()
    x = b.add(ops.SpaceToBatch((4,), ((4, 4),)), b.real("x", 1, 16, 2))
    x = b.add(
        ops.Conv2D(Window((1, 3))), b.add(ops.Reshape((-1, 1, 6, 2)), x), b.normal(3, 1, 3, 2)
    )
    x = b.add(ops.BatchToSpace((4,), ((0, 0),)), b.add(ops.Reshape((-1, 4, 3)), x))
    x = b.add(ops.RELU, b.add(ops.Add(), x, b.normal(3)))
    assert names(simplified(b, x, open_batch=["x"])) == ["Reshape", "Conv2D", "Reshape"]


@pytest.mark.parametrize("transpose", [False, True])
def test_a_product_with_a_constant_matrix_is_a_dense_layer(transpose):
    b = Net()
    matrix = b.normal(1, 6, 4) if transpose else b.normal(4, 6)
    x = b.add(ops.BatchMatMul(transpose_b=transpose), b.real("x", 2, 3, 4), matrix)
    assert names(simplified(b, b.add(ops.Add(), x, b.normal(6)))) == ["FullyConnected"]


def test_movement_is_merged():
    b = Net()
    x = b.real("x", 2, 3, 8)
    for op in (
        ops.Transpose((1, 2, 0)),
        ops.Transpose((2, 0, 1)),
        ops.Slice((Span(), Span(0, 9), Span(step=-1))),
        ops.Slice((Span(), Span(1), Span(1, None, 3))),
        ops.Reshape((4, 3)),
        ops.Tile((1, 1)),
        ops.Reshape((12,)),
    ):
        x = b.add(op, x)
    assert names(simplified(b, x)) == ["Slice", "Reshape"]


def test_what_does_nothing_only_to_a_batch_of_one_stays():
    b = Net()
    x = b.add(ops.Abs(), b.add(ops.Reshape((1, -1)), b.real("x", 1, 4)))
    assert names(simplified(b, x, open_batch=["x"])) == ["Reshape", "Abs"]


def test_stored_weights_become_floats():
    b = Net()
    grid = Quantization.per_channel([0.5, 0.0, 0.125], axis=0)
    codes = b.constant(b.rng.integers(-127, 127, (3, 3)), DType.INT8, grid)
    halves = b.add(ops.Dequantize(), b.constant(b.rng.random(3), DType.FLOAT16))
    x = b.add(ops.FullyConnected(), b.real("x", 1, 3), codes, halves)
    graph = simplified(b, b.add(ops.FullyConnected(), x, b.add(ops.Dequantize(), codes)))
    assert names(graph) == ["FullyConnected"] * 2
    assert {value.dtype for value in graph.values()} == {DType.FLOAT32}


def test_integer_layers_are_left_as_they_are():
    b = Net()
    coarse, fine = (TensorType(DType.INT8, (4,), Quantization.per_tensor(s)) for s in (1, 0.01))
    x = b.input("x", coarse)
    x = b.add(ops.RELU, b.add(ops.Quantize(), b.add(ops.Add(), x, x), like=fine))
    graph = b.finish([b.add(ops.Quantize(), x, like=coarse)])
    assert format_graph(simplify(graph)) == format_graph(graph)


def test_equal_nodes_are_computed_once():
    b = Net()
    x = b.real("x", 4)
    y = b.add(ops.Maximum(), b.add(ops.Tanh(), x), b.add(ops.Tanh(), x))
    assert names(simplified(b, y)) == ["Tanh", "Maximum"]


def test_a_deep_graph_needs_no_recursion():
    b = Net()
    x = b.real("x", 1, 2)
    for _ in range(700):
        x = b.add(ops.RELU6, b.add(ops.Add(), b.dense(x, 2), b.constant(np.ones(2))))
    assert names(simplified(b, x)) == ["FullyConnected"] * 700
