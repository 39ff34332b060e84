from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.formats.tflite import write_tflite
from requant.ir import DType, Quantization, TensorType
from requant.numerics.windows import Window
from requant.options import Effort
from requant.quantizer.recipe import read_recipe
from requant.quantizer.refine import search
from requant.quantizer.refine.trial import Refinement, Score
from requant.solver import Anchor, Range, Salience
from requant.support.errors import ModelError
from requant.targets.tflite import MICRO
from tests.helpers.nets import ConvNet, pictures, separable
from tests.helpers.quantizing import Net, noise, quantize


def refined(graph, batch, **options):
    """With the activations' type named, so that the floor widens nothing."""
    defaults = {"effort": Effort.DEFAULT, "given": frozenset({"activations"})}
    return quantize(graph, batch, **defaults | options)


def notes(outcome):
    return "\n".join(outcome.remarks.notes)


@pytest.mark.parametrize(
    ("spread", "options", "gain"),
    [
        (1, {}, 1),
        (1000, {}, 10),
        (100, {"per_tensor": True}, 15),
        (1, {"activations": DType.INT16}, 10),
        (1, {"weights": DType.INT4}, 10),
        (1000, {"symmetric": True, "power_of_two": True}, 10),
        (1000, {"description": MICRO.description}, 10),
    ],
)
def test_refinement_beats_minmax_on_unseen_samples(spread, options, gain):
    graph = separable(spread)
    batch, unseen = pictures(graph), pictures(graph, seed=1)
    plain, outcome = quantize(graph, batch, **options), refined(graph, batch, **options)
    assert outcome.sqnr(graph, unseen) > plain.sqnr(graph, unseen) + gain
    assert outcome.operators == plain.operators
    assert "on 16 held-out samples" in notes(outcome)


def test_refinement_is_the_same_on_any_number_of_threads():
    graph = separable(100)
    one, three = (refined(graph, pictures(graph), threads=count) for count in (1, 3))
    assert write_tflite(one.quantized.model) == write_tflite(three.quantized.model)


def test_a_recipe_that_asks_for_the_former_greatest_effort_gets_the_default(tmp_path):
    (tmp_path / "recipe.toml").write_text("version = 1\neffort = 'max'")
    assert read_recipe(tmp_path / "recipe.toml").options.effort is Effort.DEFAULT


def assert_is_minmax(outcome, graph, batch):
    plain = quantize(graph, batch)
    assert write_tflite(outcome.quantized.model) == write_tflite(plain.quantized.model)


def test_too_few_samples_fall_back_to_minmax():
    graph = separable(100)
    outcome = refined(graph, pictures(graph, 7))
    assert_is_minmax(outcome, graph, pictures(graph, 7))
    assert "with 7, there are too few samples" in notes(outcome)


def harm(trial, context):
    return trial.with_facts([Range(Anchor("mix"), 0, 0.01, Salience.PROPOSED, why="it harms")])


def fail(trial, context):
    raise ModelError("it cannot be done.\nAdvice.")


def test_a_harmful_method_leaves_minmax(monkeypatch):
    monkeypatch.setattr(search, "STAGES", [search.SearchStage(Refinement("harm", harm))])
    graph = separable()
    outcome = refined(graph, pictures(graph))
    assert_is_minmax(outcome, graph, pictures(graph))
    assert "was not clearly better on 16 held-out samples" in notes(outcome)


def test_a_gain_that_could_be_chance_leaves_minmax(monkeypatch):
    graph = separable(100)
    assert "Kept:" in notes(refined(graph, pictures(graph)))
    monkeypatch.setattr(search, "_CHANCE_DB", 100)
    assert_is_minmax(refined(graph, pictures(graph)), graph, pictures(graph))


def test_only_methods_that_help_are_kept(monkeypatch):
    others = map(search.SearchStage, (Refinement("harm", harm), Refinement("failure", fail)))
    monkeypatch.setattr(search, "STAGES", [search.STAGES[1], *others])
    graph = separable(100)
    outcome = refined(graph, pictures(graph))
    assert outcome["mix"].scale > 0.001
    assert "Kept: equalization +" in notes(outcome)
    assert "Did not help: harm." in notes(outcome)
    assert "went without failure, as it cannot be done." in notes(outcome)


@pytest.mark.parametrize(("removed", "is_kept"), [(0.1, True), (0.99, False)])
def test_a_slight_loss_is_weighed_against_the_noise_that_stays(monkeypatch, removed, is_kept):
    clip, fit = Refinement("clip", harm), Refinement("fit", harm)
    monkeypatch.setattr(search, "STAGES", [search.SearchStage(clip), search.SearchStage(fit)])

    def score(plan):
        return Score(-10 * np.log10([1 + 0.02 * (clip in plan) - removed * (fit in plan)]))

    cache = SimpleNamespace(is_poor=False, chance=0, trial=tuple, score=score)
    cache.merit, cache.beats_minmax = lambda plan: score(plan).merit, lambda plan: fit in plan
    assert search._search(cache) == (clip if is_kept else search.NOTHING, fit)


def test_channels_that_reach_a_relu6_keep_their_clamp():
    net = ConvNet()
    gains = np.array([40, 30, 20, 0.1, 0.05, 0.03])
    x = net.convolution(net.real("x", 1, 8, 8, 3), 6, "first", 3, ops.RELU6, gains)
    x = net.depthwise(x, "depthwise", ops.UNCLAMPED, 1 / np.minimum(gains, 6))
    graph = net.finish([net.convolution(x, 4, "y", activation=ops.UNCLAMPED)])
    outcome = refined(graph, pictures(graph))
    before, after = (
        each.by_name["first"].producer.inputs[2].array
        for each in (graph, outcome.quantized.problems[0].graph)
    )
    assert_array_equal(after[:3], before[:3])
    assert (after[3:] > 4 * before[3:]).all()
    assert outcome.sqnr(graph, pictures(graph, seed=1)) > 30


def test_trained_weights_and_ranges_never_move():
    net = Net()
    x = net.dense(net.real("x", 1, 16), 16, name="free")
    x = net.add(ops.FakeQuant(Quantization.per_tensor(0.02, 3)), x, name="trained")
    weights = net.add(
        ops.FakeQuant(Quantization.per_tensor(0.01), -127), net.normal(16, 16, gain=0.3)
    )
    x = net.add(ops.FullyConnected(), x, weights, net.normal(16), name="kept")
    graph = net.finish([net.dense(x, 4, name="y")])
    options = {"activations": DType.INT8, "weights": DType.INT4}
    plain, outcome = (
        quantize(graph, noise(graph, 200), **options),
        refined(graph, noise(graph, 200), **options),
    )
    assert "Kept:" in notes(outcome)
    for before, after in zip(
        plain["kept"].producer.inputs, outcome["kept"].producer.inputs, strict=True
    ):
        assert after.type == before.type
        assert_array_equal(after.data, before.data)


def test_shared_weights_stay_shared():
    net = Net()
    shared, x = net.normal(16, 16, gain=0.25), net.dense(net.real("x", 1, 16), 16)
    for name in ("a", "b"):
        x = net.add(ops.FullyConnected(activation=ops.RELU), x, shared, net.normal(16), name=name)
    graph = net.finish([net.dense(x, 4)])
    outcome = refined(graph, noise(graph, 200), activations=DType.INT16)
    assert "fitting +" in notes(outcome)
    assert_array_equal(*(outcome[name].producer.inputs[1].array for name in ("a", "b")))


def test_a_classifier_of_tokens_is_scored_on_its_logits():
    net = Net()
    tokens = net.input("tokens", TensorType(DType.INT32, (1, 6)))
    x = net.add(ops.Gather(0), net.normal(20, 8), tokens)
    logits = net.dense(net.dense(net.add(ops.Reshape((1, 48)), x), 16), 5, name="logits")
    graph = net.finish([net.add(ops.ArgMax(1), net.add(ops.Softmax(), logits))])
    batch = {"tokens": np.random.default_rng(0).integers(0, 20, (400, 1, 6), np.int32)}
    assert "SQNR of the logits on 64" in notes(refined(graph, batch, activations=DType.INT16))


def test_constant_samples_do_no_harm():
    graph = separable(100)
    batch = {"x": np.zeros((16, 1, 8, 8, 3), np.float32)}
    assert refined(graph, batch).sqnr(graph, batch) >= quantize(graph, batch).sqnr(graph, batch)


def test_layers_after_a_float_one_and_rows_within_channels_are_refined(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text("version = 1\n[[layer]]\nmatch = 'float'\nactivations = 'float32'")
    net = Net()
    x = net.dense(net.real("x", 1, 12), 12, "float")
    x = net.dense(net.dense(x, 12), 12)
    x = net.add(ops.FullyConnected(), x, net.normal(8, 4), net.normal(8))
    graph = net.finish([net.dense(x, 4)])
    outcome = refined(graph, noise(graph, 200), weights=DType.INT4, recipe=recipe)
    assert not outcome.is_wholly_integer
    assert "Kept:" in notes(outcome)
    assert "went without" not in notes(outcome)


def colour_net():
    """Half of its first channels answer to brightness, and half to differences of colour."""
    net = ConvNet()
    colours = np.float32([[1, 1, 1]] * 4 + [[1, -1, 0], [0, 1, -1], [-1, 0, 1], [-1, 1, 0]]) / 2
    weights = (colours + net.rng.normal(0, 0.02, colours.shape)).reshape(8, 1, 1, 3)
    op, x = ops.Conv2D(Window((1, 1)), activation=ops.RELU), net.real("x", 1, 8, 8, 3)
    x = net.add(op, x, net.constant(weights), net.constant(np.zeros(8)), name="first")
    x = net.convolution(net.depthwise(x, "depthwise"), 16, "mix")
    return net.finish([net.convolution(x, 4, "y", activation=ops.UNCLAMPED)])


NARROW = {
    "grey": lambda x: x[..., :1].repeat(3, -1),
    "one scene": lambda x: x[0] + 0.02 * x,
    "one colour cast": lambda x: 0.2 * x + np.float32([0.8, -0.8, 0]),
}


@pytest.mark.parametrize("kind", NARROW)
def test_narrow_samples_leave_other_inputs_no_worse_than_minmax(kind):
    graph = colour_net()
    batch, ordinary = {"x": NARROW[kind](pictures(graph)["x"])}, pictures(graph, seed=1)
    plain, outcome = quantize(graph, batch), refined(graph, batch)
    assert outcome.sqnr(graph, ordinary) > plain.sqnr(graph, ordinary) - 1


def test_outputs_get_more_room_from_one_scene_than_from_many():
    graph = separable(100)

    def room(batch):
        outcomes = (each(graph, batch, weights=DType.INT4) for each in (refined, quantize))
        return np.divide(*(each["logits"].scale for each in outcomes))

    many = pictures(graph)
    assert 1 < room(many) < 1.5 < room({"x": NARROW["one scene"](many["x"])})


@pytest.mark.parametrize("count", [4, 64])
def test_int16_tensors_keep_their_headroom_whatever_the_search_finds(count, monkeypatch):
    monkeypatch.setattr(search, "STAGES", [search.SearchStage(Refinement("harm", harm))])
    graph = separable()
    batch = pictures(graph, count)
    plain, outcome = (each(graph, batch, activations=DType.INT16) for each in (quantize, refined))
    assert "Fell back" in notes(outcome)
    assert outcome["mix"].scale >= 1.99 * plain["mix"].scale
