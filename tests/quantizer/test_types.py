"""Options, mixed types, falling back to float, and what a recipe can demand."""

import math
from dataclasses import replace

import numpy as np
import pytest

from requant import ops
from requant.formats.tflite import write_tflite
from requant.ir import DType, Model, Quantization, TensorType
from requant.legalize import Limit, Limits
from requant.options import Effort, QuantizeOptions
from requant.quantizer.application import apply_solution
from requant.quantizer.pipeline import quantize_model
from requant.quantizer.rules import LayerTypes, operand_anchor
from requant.solver import Anchor, Fixed, Range, Salience
from requant.support.diagnostics import collect_remarks
from requant.support.errors import ModelError, UnsupportedError, UsageError
from requant.targets.tflite import LITERT, MICRO
from tests.helpers.quantizing import BOTH_WIDTHS, Net, noise, quantize

INT4, INT8, INT16, FLOAT32 = DType.INT4, DType.INT8, DType.INT16, DType.FLOAT32


def chain():
    b = Net()
    first = b.dense(b.real("x", 1, 16), 16, "first", activation=ops.RELU)
    second = b.dense(first, 16, "second")
    moved = b.add(ops.Transpose((1, 0)), b.add(ops.Reshape((2, 8)), second), name="moved")
    return b.finish([b.dense(b.add(ops.Tanh(), moved, name="tanh"), 4, "last")])


GRAPH = chain()
BATCH = noise(GRAPH)


def declining(*classes, in_float=False):
    limit = Limit(classes, lambda node: in_float or node.input.is_quantized, "no kernel")
    return replace(LITERT.description, limits=Limits([limit]))


def test_plain_ranges_give_the_textbook_scales():
    outcome = quantize(GRAPH, BATCH)
    x, weights, _ = outcome["first"].producer.inputs
    magnitudes = np.abs(GRAPH.nodes[0].inputs[1].array).max(axis=1)
    assert x.scale == pytest.approx(np.ptp(BATCH["x"]) / 255, rel=1e-6)
    np.testing.assert_allclose(weights.quantization.scales, magnitudes / 127, rtol=1e-6)
    assert outcome["first"].zero_point == -128


def test_the_same_input_gives_the_same_bytes():
    first, second = (quantize(GRAPH, BATCH, threads=n).quantized.model for n in (1, 2))
    assert write_tflite(first) == write_tflite(second)


@pytest.mark.parametrize("activations", BOTH_WIDTHS, ids=str)
@pytest.mark.parametrize(
    ("option", "holds"),
    [
        ("per_tensor", lambda grid: grid.axis is None),
        ("symmetric", lambda grid: not any(grid.zero_points)),
        ("power_of_two", lambda grid: all(math.log2(s).is_integer() for s in grid.scales)),
    ],
)
def test_an_option_holds_for_every_tensor(option, holds, activations):
    outcome = quantize(GRAPH, BATCH, activations=activations, **{option: True})
    assert all(holds(value.quantization) for value in outcome.graph.values())
    assert outcome.sqnr(GRAPH, BATCH) > 25


def test_sixteen_bits_have_wide_biases_and_no_zero_points():
    outcome = quantize(GRAPH, BATCH, activations=INT16)
    assert [each.dtype for each in outcome["first"].producer.inputs] == [INT16, INT8, DType.INT64]
    assert all(value.zero_point == 0 for value in outcome.graph.values())


@pytest.mark.parametrize("activations", BOTH_WIDTHS, ids=str)
@pytest.mark.parametrize("port", [FLOAT32, INT8, DType.UINT8, INT16], ids=str)
def test_ports_take_the_type_asked_for_and_keep_their_names(port, activations):
    outcome = quantize(GRAPH, BATCH, activations=activations, input_type=port, output_type=port)
    ports = [*outcome.graph.inputs.values(), *outcome.graph.outputs.values()]
    assert [(each.name, each.dtype) for each in ports] == [("x", port), ("last", port)]
    assert outcome.sqnr(GRAPH, BATCH) > 30


def test_layers_of_other_widths_are_joined_by_requantizes():
    wide = {"second": LayerTypes(INT16), "tanh": LayerTypes(INT16), "last": LayerTypes(INT8, INT4)}
    outcome = quantize(GRAPH, BATCH).solved_again(types=wide)

    assert [outcome[name].dtype for name in ("first", "moved", "last")] == [INT8, INT16, INT8]
    assert outcome["last"].producer.inputs[1].dtype is INT4
    assert outcome.operators.count("Quantize") == 2
    assert outcome.sqnr(GRAPH, BATCH) > 20


def test_micro_gets_one_scale_for_dense_int4_weights():
    outcome = quantize(GRAPH, BATCH, MICRO.description).solved_again(
        types={"second": LayerTypes(INT8, INT4), "last": LayerTypes(INT16, INT4)}
    )
    second, last = (outcome[name].producer.inputs[1] for name in ("second", "last"))
    assert (second.dtype, second.quantization.axis, last.dtype) == (INT4, None, INT8)
    assert any("keeps int8 weights" in each for each in outcome.remarks.notes)


def test_a_layer_without_a_kernel_stays_in_float_and_is_reported():
    outcome = quantize(GRAPH, BATCH, declining(ops.Tanh))
    assert outcome.operators[-4:] == ["Dequantize", "Tanh", "Quantize", "FullyConnected"]
    assert outcome.remarks.warnings == ["Tanh stays in float (no kernel): tanh."]
    assert outcome.sqnr(GRAPH, BATCH) > 30


def test_what_moves_between_float_layers_is_not_rounded():
    in_float = dict.fromkeys(["second", "tanh"], LayerTypes(FLOAT32))
    outcome = quantize(GRAPH, BATCH).solved_again(types=in_float)
    assert outcome["moved"].dtype is FLOAT32
    assert outcome.operators.count("Dequantize") == 1


def test_a_float_port_beside_a_float_layer_is_not_rounded():
    outcome = quantize(GRAPH, BATCH, declining(ops.FullyConnected), input_type=FLOAT32)
    assert outcome.operators[0] == "FullyConnected"


@pytest.mark.parametrize(("asked", "expected"), [(None, FLOAT32), (INT8, INT8)], ids=str)
def test_the_results_of_a_foreign_detector_stay_float_unless_asked(asked, expected):
    b = Net()
    detector = ops.Opaque("Detector", ((1, 4),), ((1, 4), (1,)), payload=None)
    graph = b.finish(b.add_many(detector, b.dense(b.real("x", 1, 8), 4), names=["boxes", "count"]))
    options = QuantizeOptions(output_type=asked)
    with collect_remarks() as remarks:
        quantized = quantize_model(Model((graph,)), None, declining(), options, assume=(-1, 1))

    result = quantized.model.graph()
    assert [node.op.name for node in result.nodes[:3]] == [
        "FullyConnected",
        "Dequantize",
        "Detector",
    ]
    assert {value.dtype for value in result.outputs.values()} == {expected}
    assert remarks.warnings[0].startswith("Detector stays in float")


def test_float16_activations_are_refused():
    b = Net()
    graph = b.finish([b.add(ops.Cast(FLOAT32), b.input("x", TensorType(DType.FLOAT16, (1, 4))))])
    with pytest.raises(ModelError, match="computes in float16: x"):
        quantize(graph, None)


def test_a_target_without_float_refuses_every_such_layer():
    with pytest.raises(UnsupportedError) as caught:
        quantize(GRAPH, BATCH, declining(ops.FullyConnected, in_float=True))
    assert [each.layer for each in caught.value.refusals] == ["first", "second", "last"]


def test_a_type_that_the_target_lacks_is_a_wrong_call():
    with pytest.raises(UsageError, match="cannot take --weights int4"):
        quantize(GRAPH, BATCH, replace(LITERT.description, weights=(INT8,)), weights=INT4)


def test_weights_that_are_not_finite_are_refused_by_layer():
    b = Net()
    y = b.add(ops.FullyConnected(), b.real("x", 1, 2), b.constant([[1, np.nan]]), name="dense")
    graph = b.finish([y])
    with pytest.raises(ModelError, match=r"dense .* holds NaN"):
        quantize(graph, noise(graph))


def test_a_comparison_of_large_values_gets_a_kernel_that_can_take_them():
    b = Net()
    graph = b.finish([b.add(ops.Compare(ops.Relation.LESS), b.real("a", 1, 9), b.real("b", 1, 9))])
    batch = noise(graph, high=1000)
    (found,) = quantize(graph, batch).run(batch).values()
    assert np.mean(found == (batch["a"] < batch["b"])) > 0.98


def test_the_spread_of_channel_scales_is_kept_within_the_targets():
    outcome = quantize(GRAPH, BATCH, replace(LITERT.description, min_channel_ratio=0.9))
    scales = outcome["first"].producer.inputs[1].quantization.scales
    assert min(scales) == pytest.approx(0.9 * max(scales))
    assert outcome.sqnr(GRAPH, BATCH) > 30


def test_a_recipe_decides_unless_the_kernel_does():
    exact = Quantization.per_tensor(0.03, -100)
    facts = (
        Fixed(Anchor("first"), exact, Salience.RECIPE, why="the recipe"),
        Range(Anchor("moved"), -1, 1.55, Salience.RECIPE, why="the recipe"),
        Range(Anchor("tanh"), -2, 2, Salience.RECIPE, why="the recipe"),
    )
    outcome = quantize(GRAPH, BATCH).solved_again(facts=facts)

    assert "Quantize" not in outcome.operators
    assert outcome["first"].quantization == exact
    assert outcome["second"].quantization == Quantization.per_tensor(0.01, -28)
    (warning,) = outcome.remarks.warnings
    assert warning.startswith("tanh: it has scale 0.0078125")


def test_no_range_is_spent_where_the_next_layer_saturates():
    plain = quantize(GRAPH, noise(GRAPH, low=-20, high=20))
    options = replace(plain.quantized.problems[0].options, effort=Effort.DEFAULT)
    assert plain["second"].scale * 255 > 20
    assert plain.solved_again(options=options)["second"].scale * 255 == pytest.approx(
        6.24, abs=0.01
    )


def test_no_range_is_spent_where_a_silu_is_shut():
    b = Net()
    x = b.real("x", 1, 64)
    graph = b.finish([b.add(ops.Mul(), b.add(ops.Logistic(), x), x)])
    batch = noise(graph, low=-80, high=10)
    plain = quantize(graph, batch)
    options = replace(plain.quantized.problems[0].options, effort=Effort.DEFAULT)
    assert plain.solved_again(options=options).sqnr(graph, batch) > plain.sqnr(graph, batch) + 6


def test_fitted_codes_replace_rounded_ones():
    quantized = quantize(GRAPH, BATCH).quantized
    (problem,), (solution,) = quantized.problems, quantized.solutions
    codes = {operand_anchor(problem.graph.by_name["last"].producer, 2): np.arange(4)}
    bias = apply_solution(problem, solution, codes).by_name["last"].producer.inputs[2]
    assert (bias.dtype, bias.array.tolist()) == (DType.INT32, [0, 1, 2, 3])


def test_a_kernel_that_clips_what_was_seen_is_reported():
    b = Net()
    graph = b.finish([b.add(ops.LogSoftmax(), b.real("x", 1, 8), name="y")])
    assert not quantize(graph, noise(graph)).remarks.warnings
    (warning,) = quantize(graph, noise(graph, high=50)).remarks.warnings
    assert "is clipped to -15.9375 to 0" in warning
