from unittest.mock import Mock

import numpy as np
import pytest

import requant
from requant import ops
from requant.ir import DType, Model
from requant.options import Effort
from requant.quantizer import pipeline
from requant.support.errors import ModelError, UnsupportedError
from requant.targets.tflite import LITERT, MICRO
from tests.helpers.quantizing import Net, meaning, noise, quantize, sqnr_db


def regression(gains=1.0, offsets=0.0):
    net = Net()
    hidden = net.dense(net.real("x", 1, 8), 16, "hidden", activation=ops.RELU)
    weights = net.constant(net.rng.standard_normal((3, 16)) * np.reshape(gains, (-1, 1)))
    bias = net.constant(np.zeros(3) + offsets)
    return net.finish([net.add(ops.FullyConnected(), hidden, weights, bias, name="y")])


def detector():
    net = Net()
    x = net.real("x", 1, 8)
    scores = net.add(ops.Logistic(), net.dense(x, 2, "logits", gain=3), name="scores")
    return net.finish([net.add(ops.Concat(1), net.dense(x, 4, "boxes", 200), scores, name="y")])


def mixed_units():
    net, units = Net(), np.array([1e5, 1, 1e-2, 1], np.float32)
    normal = net.add(ops.Mul(), net.real("x", 1, 4), net.constant(1 / units), name="normal")
    graph = net.finish([net.dense(net.dense(normal, 16, "hidden"), 3, "y")])
    return graph, lambda seed: {"x": noise(graph, 128, seed=seed)["x"] * units}


def by_default(graph, batch=None, target=LITERT, **options):
    batch = batch or noise(graph, 128)
    return quantize(graph, batch, target.description, effort=Effort.DEFAULT, **options)


def worst_column(outcome, graph, batch=None):
    batch = batch or noise(graph, 200, seed=1)
    wanted, found = meaning(graph, batch)["y"][:, 0], outcome.run(batch)["y"][:, 0]
    means = wanted.mean(axis=0)
    return min(map(sqnr_db, (wanted - means).T, (found - means).T))


def reported(outcome):
    return outcome.quantized.measurements[0].outputs[0]


@pytest.mark.parametrize("graph", [regression(offsets=[500, 510, 490]), detector()])
@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, DType.FLOAT32), ({"integer_only": True}, DType.INT16), ({"target": MICRO}, DType.INT16)],
)
def test_a_port_widens_to_the_cheapest_type(graph, options, dtype):
    outcome = by_default(graph, **options)
    assert outcome.graph.outputs["y"].dtype is dtype
    assert outcome.graph.inputs["x"].dtype is DType.INT8
    assert worst_column(outcome, graph) >= 25
    assert any(f"Widened to {dtype}: the output y" in note for note in outcome.remarks.notes)


def test_an_output_widens_before_the_only_refinement(monkeypatch):
    monkeypatch.setattr(pipeline, "refine", refine := Mock(wraps=pipeline.refine))
    assert by_default(regression(offsets=[500, 510, 490]))["y"].dtype is DType.FLOAT32
    assert refine.call_count == 1


def test_unlike_columns_need_float_and_are_refused_without_it():
    graph = regression(gains=[1e4, 1, 1e-2])
    outcome = by_default(graph, target=MICRO)
    assert (worst_column(outcome, graph) >= 25, outcome["hidden"].dtype) == (True, DType.INT8)
    with pytest.raises(ModelError, match=r"(?s)y \(column 2\).*Leave out --integer-only"):
        by_default(graph, integer_only=True)
    assert reported(by_default(graph, integer_only=True, min_sqnr=0)).sqnr_db < 3


@pytest.mark.parametrize("input_type", [None, DType.FLOAT32])
def test_an_input_of_mixed_units_widens_up_to_its_normalization(input_type):
    graph, samples = mixed_units()
    outcome = by_default(graph, samples(0), input_type=input_type)
    assert (outcome.graph.inputs["x"].dtype, outcome["hidden"].dtype) == (DType.FLOAT32, DType.INT8)
    assert worst_column(outcome, graph, samples(1)) >= 25


def test_a_named_type_never_changes():
    graph = regression(offsets=5000)
    with pytest.raises(ModelError, match="Leave out --output-type"):
        by_default(graph, output_type=DType.INT8)
    assert by_default(graph, output_type=DType.INT16)["y"].dtype is DType.INT16


@pytest.mark.parametrize("options", [{"effort": "minmax"}, {"activations": "int8"}])
def test_plain_options_get_only_a_verdict(options):
    graph = regression(offsets=5000)
    summary = requant.quantize(Model((graph,)), noise(graph), **options).summary
    assert summary.graphs[0].outputs[0].dtype == "int8"
    assert summary.errors[0].outputs[0].sqnr_db < 10
    assert any("too little to be of use" in note for note in summary.notes)


def test_a_sound_model_is_left_alone():
    outcome = by_default(regression())
    assert {value.dtype for value in outcome.graph.values()} == {DType.INT8, DType.INT32}


def test_the_figure_is_from_samples_that_set_no_range():
    net = Net()
    graph = net.finish([net.dense(net.real("x", 1, 8), 8, "y")])
    # Each sample is an outlier in its own way, so all others leave it clipped.
    batch = {"x": (np.eye(8, dtype=np.float32) * 2 ** np.arange(8, dtype=np.float32))[:, None]}
    figures = [
        reported(quantize(graph, {"x": np.roll(batch["x"], shift, 0)}, measure=True)).sqnr_db
        for shift in range(8)
    ]
    assert min(figures) < 10 < 30 < quantize(graph, batch).sqnr(graph, batch)


def test_with_few_samples_none_is_held_out_and_a_constant_has_no_ratio():
    net = Net()
    graph = net.finish([net.dense(net.dense(net.real("x", 1, 8), 8), 1, "y")])
    (measurement,) = by_default(graph, noise(graph, 1)).quantized.measurements
    assert (measurement.held_out, measurement.samples) == (False, 1)
    assert measurement.outputs[0].sqnr_db is None


def test_a_class_number_is_judged_by_its_scores():
    net = Net()
    graph = net.finish([net.add(ops.ArgMax(1), net.dense(net.real("x", 1, 8), 50), name="y")])
    outcome = by_default(graph)
    assert (outcome.is_wholly_integer, 30 < reported(outcome).sqnr_db < 50) == (True, True)


def test_a_logarithm_in_float_has_its_own_range(tmp_path):
    net = Net()
    graph = net.finish([net.add(ops.Log(), net.real("x", 1, 64), name="y")])
    batch = {"x": np.exp(noise(graph, low=-12, high=0)["x"])}
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('version = 1\n[[layer]]\nmatch = "y"\nactivations = "float32"\n')
    outcome = quantize(graph, batch, recipe=recipe, input_type=DType.FLOAT32)
    assert outcome.graph.outputs["y"].dtype is DType.INT8
    assert outcome.sqnr(graph, batch) > 45


def test_a_layer_without_an_int16_kernel_is_spelled_out_to_widen():
    net = Net()
    gate = net.add(ops.HardSwish(), net.dense(net.real("x", 1, 8), 16, gain=4), name="gate")
    graph = net.finish([net.dense(gate, 8, "y")])
    plain = quantize(graph, noise(graph, 256), activations=DType.INT16, measure=True)
    goal = reported(plain).sqnr_db - 1
    outcome = quantize(graph, noise(graph, 256), min_sqnr=goal, integer_only=True)
    assert outcome["gate"].dtype is DType.INT16
    assert "HardSwish" not in outcome.operators


def test_integer_only_refuses_a_layer_that_has_only_a_float_kernel():
    net = Net()
    x, weights = net.real("x", 1, 4, 4, 2), net.real("weights", 2, 3, 3, 2)
    graph = net.finish([net.conv(x, weights, net.normal(2))])
    with pytest.raises(UnsupportedError, match="leave --integer-only out"):
        quantize(graph, noise(graph), integer_only=True)


@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_a_saved_recipe_gives_the_widened_model_again(tmp_path, target):
    graph, recipe = detector(), tmp_path / "recipe.toml"
    first, second = tmp_path / "first.tflite", tmp_path / "second.tflite"
    requant.quantize(Model((graph,)), noise(graph), first, target=target, save_recipe=recipe)
    requant.quantize(Model((graph,)), noise(graph), second, recipe=recipe)
    assert "port-type" in recipe.read_text()
    assert first.read_bytes() == second.read_bytes()
