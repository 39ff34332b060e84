import numpy as np
import pytest

from requant import ops
from requant.formats.tflite import write_tflite
from requant.ir import DType
from requant.options import Effort
from requant.quantizer.recipe import Recipe, format_recipe
from requant.support.errors import ModelError, SamplesError
from requant.targets.tflite import MICRO
from tests.helpers.nets import pictures, separable
from tests.helpers.quantizing import Net, noise, quantize


def layers(outcome):
    return [node for node in outcome.graph.nodes if isinstance(node.op, ops.Weighted)]


def with_weights(outcome, dtype):
    return [node.layer for node in layers(outcome) if node.inputs[1].dtype is dtype]


def computing_in(outcome, dtype):
    return [node.layer for node in layers(outcome) if node.output.dtype is dtype]


def test_first_depthwise_and_sensitive_layers_stay_int8():
    graph = separable()
    outcome = quantize(graph, pictures(graph), weights=DType.INT4)
    assert with_weights(outcome, DType.INT8) == ["first", "depthwise", "logits"]
    assert with_weights(outcome, DType.INT4) == ["mix", "wide"]
    assert "These very sensitive layers keep int8 weights: logits." in outcome.remarks.notes


def with_a_bottleneck():
    """One channel of `loud` is 300 times the others, and `after` ignores it."""
    net = Net()
    x = net.dense(net.dense(net.real("x", 1, 8), 16, "a"), 16, "b")
    gains = np.r_[300, np.ones(15)]
    weights = net.rng.standard_normal((2, 16, 16)) / 4
    x = net.add(ops.FullyConnected(), x, net.constant(weights[0] * gains[:, None]), name="loud")
    x = net.add(ops.FullyConnected(), x, net.constant(weights[1] * (gains == 1)), name="after")
    return net.finish([net.dense(x, 8, "y")])


@pytest.mark.parametrize(
    ("goal", "wide"), [(-20, []), (20, ["loud", "after"])], ids=["met already", "one tensor"]
)
def test_only_the_layers_that_matter_are_widened(goal, wide):
    graph = with_a_bottleneck()
    outcome = quantize(graph, noise(graph, 128), min_sqnr=goal, integer_only=True)
    assert computing_in(outcome, DType.INT16) == wide
    assert outcome.is_wholly_integer
    assert outcome.sqnr(graph, noise(graph, 200, seed=1)) >= goal


def test_weights_are_widened_from_int4():
    graph = separable()
    plain = quantize(graph, pictures(graph), weights=DType.INT4, measure=True)
    goal = plain.quantized.measurements[0].outputs[0].sqnr_db + 6
    outcome = quantize(graph, pictures(graph), weights=DType.INT4, min_sqnr=goal)
    assert len(with_weights(outcome, DType.INT4)) < len(with_weights(plain, DType.INT4))
    unseen = pictures(graph, seed=1)
    assert outcome.sqnr(graph, unseen) > plain.sqnr(graph, unseen) + 6


def test_on_litert_layers_widen_to_float():
    graph = with_a_bottleneck()
    outcome = quantize(graph, noise(graph, 128), min_sqnr=20)
    assert computing_in(outcome, DType.FLOAT32) == ["loud", "after"]
    assert not computing_in(outcome, DType.INT16)


def test_elsewhere_float_is_the_last_resort():
    graph = with_a_bottleneck()
    outcome = quantize(graph, noise(graph), MICRO.description, min_sqnr=44)
    assert computing_in(outcome, DType.FLOAT32)
    assert not computing_in(outcome, DType.INT8)
    assert outcome.sqnr(graph, noise(graph, 200, seed=1)) >= 44


def test_a_goal_out_of_reach_says_what_can_be_had():
    graph = with_a_bottleneck()
    with pytest.raises(ModelError, match=r"out of reach.* keeps [34]\d\.\d dB"):
        quantize(graph, noise(graph), min_sqnr=50, integer_only=True)


def test_a_goal_needs_samples():
    with pytest.raises(SamplesError, match="nothing to measure on"):
        quantize(with_a_bottleneck(), None, min_sqnr=30)


def test_the_choice_as_a_recipe_gives_the_same_model(tmp_path):
    graph, path = separable(), tmp_path / "recipe.toml"
    options = {"weights": DType.INT4, "effort": Effort.DEFAULT}
    chosen = quantize(graph, pictures(graph, 16), min_sqnr=52, **options).quantized
    path.write_text(format_recipe(Recipe(layers=chosen.layers)))
    named = frozenset({"activations"})
    again = quantize(graph, pictures(graph, 16), recipe=path, given=named, **options).quantized
    assert len(chosen.layers) > 3
    assert write_tflite(again.model) == write_tflite(chosen.model)
