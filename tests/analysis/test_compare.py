from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import requant
from requant import ops
from requant.analysis.diagnosis import worst_layers
from requant.ir import Model, Quantization, rebuild
from tests.helpers.example import MODEL, TEST, pictures, quantized
from tests.helpers.needs import corpus, need_package
from tests.helpers.quantizing import Net

X = np.random.default_rng(0).uniform(-1, 1, (64, 16)).astype(np.float32)


def figures(comparison):
    return [(each.operator, each.sqnr_db, each.own_sqnr_db) for each in comparison.layers]


def renamed(model):
    def visit(node, b):
        made = b.add_many(node.op, *map(b.mapped, node.inputs), like=[v.type for v in node.outputs])
        b.begin("other tool")  # the results then keep the names that were made up for them
        return made

    return model.map(lambda graph: rebuild(graph, visit))


def branches():
    b = Net()
    x = b.real("x", 1, 16)
    left, right = (b.dense(x, 8, name, gain) for name, gain in (("left", 1), ("right", 3)))
    return Model((b.finish([b.add(ops.Sub(), left, right, name="y")]),))


def test_layers_are_matched_by_structure_when_names_differ():
    source = branches()
    result = requant.quantize(source, X, effort="minmax").model
    swapped = result.map(lambda g: replace(g, nodes=(g.nodes[1], g.nodes[0], g.nodes[2])))
    other = requant.compare(source, renamed(swapped), X)
    assert [each.layer for each in other.layers] == ["x", "right", "left", "y"]
    assert "left" not in [each.name for each in other.layers]
    assert sorted(figures(other)) == sorted(figures(requant.compare(source, result, X)))


def test_figures_are_those_of_the_definitions():
    comparison = requant.compare(MODEL, quantized(), TEST)
    wanted = requant.run(MODEL, TEST)["probabilities"].astype(np.float64)
    found = requant.run(quantized(), TEST, dequantize=True)["probabilities"]
    sqnr = 10 * np.log10(wanted.var() / np.square(wanted - found).mean())
    assert comparison.outputs[0].sqnr_db == pytest.approx(sqnr)
    image = comparison.layers[0]
    assert (image.codes_used, image.clipped, image.observed) == (17 / 256, 0, (0, 16))

    brighter = pictures(200) * np.float32(2)
    image = requant.compare(MODEL, quantized(), brighter).layers[0]
    assert image.clipped == np.mean(brighter > 16)


def test_flipped_samples_are_listed():
    coarse = requant.quantize(MODEL, pictures(50) / 8, effort="minmax")
    top1 = requant.compare(MODEL, coarse, TEST).top1
    before, after = (requant.run(m, TEST)["probabilities"].argmax(1) for m in (MODEL, coarse))
    assert top1.flipped
    assert [flip.sample for flip in top1.flipped] == np.flatnonzero(before != after).tolist()


def test_a_layer_at_fault_is_told_from_those_after_it_and_its_cure_works(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('version = 1\n[[layer]]\nmatch = "conv2"\nrange = [0, 0.5]\n')
    comparison = requant.compare(MODEL, quantized(recipe=recipe), TEST)
    layers = {each.name: each for each in comparison.layers}
    assert layers["conv2"].own_sqnr_db < 10 < 35 < layers["dense"].own_sqnr_db
    assert layers["dense"].sqnr_db < 10
    finding = comparison.findings[0]
    assert (comparison.verdict, finding.layer) == ("poor", "conv2")
    assert "clipped" in finding.cause

    cure = tmp_path / "cure.toml"
    cure.write_text(f"version = 1\n{finding.recipe}")
    assert requant.compare(MODEL, quantized(recipe=cure), TEST).verdict == "good"


def test_lost_scores_are_found_beside_good_boxes_and_splitting_cures_them():
    b = Net()
    x = b.real("x", 1, 16)
    scores = b.add(ops.Logistic(), b.dense(x, 4), name="scores")
    head = b.add(ops.Concat(1), b.dense(x, 4, "boxes", gain=200), scores, name="head")
    source = Model((b.finish([head]),))
    comparison = requant.compare(source, requant.quantize(source, X, effort="minmax"), X)
    boxes, scores = comparison.outputs[0].parts
    assert scores.sqnr_db < 0 < 35 < boxes.sqnr_db
    assert comparison.verdict == "poor"
    assert comparison.findings[0].layer.startswith("scores")
    assert "--split-outputs" in comparison.findings[0].cure

    split = requant.quantize(source, X, effort="minmax", split_outputs=True)
    cured = requant.compare(source, split, X)
    assert (cured.verdict, len(cured.outputs)) == ("good", 2)


def test_the_layer_is_blamed_whose_error_reaches_the_output():
    b = Net()
    gains = np.r_[60, np.ones(15)]
    weights = b.rng.standard_normal((2, 16, 16)) / 4
    x = b.real("x", 1, 16)
    x = b.add(ops.FullyConnected(), x, b.constant(weights[0] * gains[:, None]), name="stem")
    x = b.add(ops.FullyConnected(), x, b.constant(weights[1] / gains), name="after")
    source = Model((b.finish([b.dense(x, 8, "y")]),))
    comparison = requant.compare(source, requant.quantize(source, X, effort="minmax"), X)
    _, stem = worst_layers(comparison.layers)[0]
    assert (stem.name, comparison.findings[0].layer) == ("stem", "stem")
    assert stem.output_sqnr_db == pytest.approx(comparison.outputs[0].sqnr_db, abs=2)
    assert stem.output_sqnr_db < 15 < 25 < stem.own_sqnr_db


def test_of_layers_that_each_ruin_the_output_the_earliest_is_blamed():
    layer = requant.compare(MODEL, quantized(), TEST).layers[1]
    costs = {"fair": 12.0, "early": -2.0, "poor": 3.0, "late": -16.0}
    layers = [replace(layer, name=name, output_sqnr_db=cost) for name, cost in costs.items()]
    assert [each.name for _, each in worst_layers(layers)] == ["early", "late", "poor", "fair"]


def test_clipping_what_an_operand_was_rounded_to_is_no_error():
    b = Net()
    x = b.real("x", 1, 16)
    source = Model((b.finish([b.add(ops.Mul(), x, b.constant(np.r_[0, np.ones(15)]), name="y")]),))
    samples = X * np.float32([200, *[1] * 15])  # a step of x is larger than any result
    comparison = requant.compare(
        source, requant.quantize(source, samples, effort="minmax"), samples
    )
    assert comparison.layers[1].own_sqnr_db > 35
    assert comparison.findings[0].layer == "x"


def test_a_regression_is_judged_by_its_rmse():
    b = Net()
    weights = b.normal(1, 16)
    y = b.add(ops.FullyConnected(), b.real("x", 1, 16), weights, b.constant([1000.0]), name="y")
    source = Model((b.finish([y]),))
    targets = requant.run(source, X)["y"].ravel() + np.resize([0.1, -0.1], len(X))
    plain, widened = (
        requant.compare(source, requant.quantize(source, X, effort=effort), {"x": X, "y": targets})
        for effort in ("minmax", "default")
    )
    assert plain.rmse.float == pytest.approx(0.1, abs=1e-3)
    assert (plain.verdict, plain.rmse.quantized > 0.5) == ("poor", True)
    assert (widened.verdict, widened.rmse.quantized < 0.11) == ("good", True)


@pytest.mark.parametrize(("classes", "advice"), [(2, "Check them"), (12, "--labels")])
def test_labels_that_the_float_model_misses_are_never_good(classes, advice):
    b = Net()
    source = Model((b.finish([b.dense(b.real("x", 1, 16), classes, "y")]),))
    answers = requant.run(source, X)["y"].argmax(axis=1)
    in_text_order = np.array(sorted(range(classes), key=str))[answers]
    labels = in_text_order if classes > 10 else np.arange(len(X)) % 2
    comparison = requant.compare(
        source, requant.quantize(source, X, effort="minmax"), X, labels=labels
    )
    assert comparison.verdict == "poor"
    assert advice in comparison.warnings[0]


def test_rescaled_channels_are_not_mistaken_for_error():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(8, 16)), rng.normal(size=(4, 8))

    def net(gains):
        b = Net()
        hidden = b.add(
            ops.FullyConnected(activation=ops.RELU),
            b.real("x", 1, 16),
            b.constant(first * gains[:, None]),
            name="hidden",
        )
        return Model(
            (b.finish([b.add(ops.FullyConnected(), hidden, b.constant(second / gains), name="y")]),)
        )

    equalized = requant.quantize(net(np.linspace(0.5, 2, 8)), X, effort="minmax")
    assert worst_layers(requant.compare(net(np.ones(8)), equalized, X).layers)[0][0] > 33


def test_what_a_sigmoid_ignores_is_no_error_but_what_it_heeds_is(tmp_path):
    b = Net()
    sums = b.dense(b.real("x", 1, 16), 32, "sums", gain=20)
    source = Model((b.finish([b.add(ops.Logistic(), sums)]),))

    def of_sums(**options):
        layers = requant.compare(source, requant.quantize(source, X, **options), X).layers
        return next(each for each in layers if each.name == "sums")

    narrowed = of_sums()
    assert narrowed.range[1] < 7
    assert (narrowed.clipped, narrowed.own_sqnr_db > 30) == (0, True)
    recipe = tmp_path / "narrow.toml"
    recipe.write_text('version = 1\n[[layer]]\nmatch = "sums"\nrange = [-2, 2]\n')
    assert of_sums(recipe=recipe).clipped > 0.5


def test_a_layer_that_is_zero_in_float_is_not_called_lost():
    b = Net()
    one = b.add(ops.Softmax(), b.dense(b.real("x", 1, 16), 1))
    zero = b.add(ops.Sub(), b.constant([[1.0]]), one, name="zero")
    source = Model((b.finish([b.add(ops.Add(), zero, b.inputs["x"])]),))
    comparison = requant.compare(source, requant.quantize(source, X, effort="minmax"), X)
    assert [each.own_sqnr_db for each in comparison.layers if each.name == "zero"] == [None]
    assert comparison.verdict == "good"


def test_weights_that_make_up_for_their_input_are_not_called_badly_rounded(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('version = 1\n[[layer]]\nmatch = "conv2"\nrange = [0, 2]\n')
    comparison = requant.compare(MODEL, quantized(recipe=recipe, effort="default"), TEST)
    assert [each.name for each in comparison.layers if each.is_refitted][-1] == "dense"
    assert comparison.findings[0].layer == "conv2"
    assert not any("Rounding its weights" in each.cause for each in comparison.findings)
    assert not any("default effort" in each.cure for each in comparison.findings)
    assert not any(each.is_refitted for each in requant.compare(MODEL, quantized(), TEST).layers)


def test_a_model_cut_before_its_softmax_is_held_against_the_logits():
    comparison = requant.compare(MODEL, quantized(outputs="dense"), pictures(32))
    (output,) = comparison.outputs
    assert output.sqnr_db == pytest.approx(comparison.layers[-1].sqnr_db, abs=0.1)
    assert output.sqnr_db > 35


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize(("target", "name"), [("qnn", "m.onnx"), ("tosa", "m.tosa")])
def test_each_format_shows_the_same_layers(tmp_path, target, name, activations):
    need_package("onnx" if target == "qnn" else "tosa_tools")
    quantized(target=target, activations=activations).save(tmp_path / name)
    found, wanted = (
        requant.compare(MODEL, each, pictures(32)).layers
        for each in (tmp_path / name, quantized(activations=activations))
    )
    assert [(x.name, x.operator) for x in found] == [(x.name, x.operator) for x in wanted]
    for ours, theirs in zip(found[:-1], wanted, strict=False):
        assert ours.sqnr_db == pytest.approx(theirs.sqnr_db, abs=1)
        assert ours.own_sqnr_db == pytest.approx(theirs.own_sqnr_db, abs=1)


@pytest.mark.parametrize("type", ["int8", "uint8"])
def test_codes_of_the_quantized_model_are_made_real_for_the_float_one(type):
    model = quantized(input_type=type)
    (port,) = model.summary.graphs[0].inputs
    codes = np.rint(pictures(32) / port.scale + port.zero_point).astype(type)
    real = (codes.astype(np.float32) - port.zero_point) * np.float32(port.scale)
    assert (
        requant.compare(MODEL, model, codes).outputs == requant.compare(MODEL, model, real).outputs
    )


def test_pixels_that_fit_a_uint8_input_stay_real_values():
    model, x = quantized(input_type="uint8"), pictures(32)
    assert x.dtype == np.uint8
    assert (
        requant.compare(MODEL, model, x).outputs == requant.compare(MODEL, model, x * 1.0).outputs
    )


def test_top1_comes_from_the_output_that_holds_the_classes():
    b = Net()
    x = b.real("x", 1, 16)
    source = Model((b.finish([b.dense(x, 4, "box"), b.dense(x, 9, "classes")]),))
    labels = requant.run(source, X)["classes"].argmax(axis=1)
    result = requant.quantize(source, X, effort="minmax")
    assert requant.compare(source, result, X, labels=labels).top1.float == 1


def test_one_score_tells_two_classes_and_no_more():
    b = Net()
    source = Model((b.finish([b.dense(b.real("x", 1, 16), 1, "logit")]),))
    result = requant.quantize(source, X, effort="minmax")
    labels = requant.run(source, X)["logit"] > 0
    assert requant.compare(source, result, X, labels=labels).top1.float == 1
    assert requant.compare(source, result, {"x": X, "y": np.arange(len(X))}).top1 is None


def test_renamed_ports_are_paired_around_those_that_kept_their_names():
    source = requant.load(MODEL, outputs=["conv1", "dense", "probabilities"])
    result = requant.quantize(source, pictures(32), effort="minmax").model
    first, second, third = result.graph().outputs.values()
    other = result.graph().with_outputs({"probabilities": third, "a": second, "b": first})
    outputs = requant.compare(source, Model((other,)), pictures(32)).outputs
    assert min(each.sqnr_db for each in outputs) > 30


def test_models_given_the_wrong_way_round_get_a_warning():
    (warning,) = requant.compare(quantized(), MODEL, pictures(8)).warnings
    assert "float one first" in warning


def test_the_parts_of_a_layer_that_another_tool_left_apart_make_one_row():
    def net(is_apart):
        b = Net()
        grid = ops.FakeQuant(Quantization.per_tensor(1 / 16, 0), -128, 127)
        held = partial(b.add, grid) if is_apart else lambda x: x
        product = held(b.dense(held(b.real("x", 1, 16)), 8, "product"))
        normal = held(b.add(ops.Mul(), product, b.constant(np.full(8, 2.0)), name="normal"))
        return Model((b.finish({"y": held(b.dense(normal, 4, "y"))}),))

    layers = requant.compare(net(False), net(True), X).layers
    assert [each.name for each in layers] == ["x", "normal", "y"]
    assert min(each.own_sqnr_db for each in layers) > 20


def test_an_open_shape_is_fixed_for_both_models_of_one_format(tmp_path):
    need_package("onnx")
    from tests.helpers.onnx_models import save_model

    path = save_model(tmp_path, "float[1, n] x", "y = Tanh(x)")
    (output,) = requant.compare(path, path, X, input_shape={"x": (1, 16)}).outputs
    assert output.largest_error == 0


def test_what_a_trained_input_range_clips_is_no_error():
    b = Net()
    grid = ops.FakeQuant(Quantization.per_tensor(1 / 255, -128), -128, 127)
    source = Model((b.finish([b.dense(b.add(grid, b.real("x", 1, 16)), 4, "y")]),))
    comparison = requant.compare(source, requant.quantize(source, X, effort="minmax"), X)
    assert comparison.verdict == "good"
    assert comparison.layers[0].sqnr_db > 100


@pytest.mark.parametrize("name", ["m.tflite", "m.tosa"])
def test_an_integer_model_does_not_differ_from_itself(tmp_path, name):
    need_package("tosa_tools")
    requant.convert(quantized(), tmp_path / name)
    comparison = requant.compare(tmp_path / name, tmp_path / name, pictures(64) * 1.0)
    assert {each.sqnr_db for each in comparison.outputs + comparison.layers} == {200}


def test_a_model_from_another_training_gets_a_warning():
    def trained(seed):
        b = Net()
        b.rng = np.random.default_rng(seed)
        return Model((b.finish([b.dense(b.real("x", 1, 16), 16, "y")]),))

    other = requant.quantize(trained(1), X, effort="minmax")
    assert not requant.compare(trained(1), other, X).warnings
    (warning,) = requant.compare(trained(2), other, X).warnings
    assert "weights are unrelated" in warning


def test_models_that_do_not_belong_together_are_refused():
    with pytest.raises(requant.ModelError, match="inputs differ"):
        requant.compare(branches(), quantized(), X)


def test_resnet8_beside_its_publishers_int8_model():
    models = (corpus(f"models/resnet8_cifar10{end}.tflite") for end in ("", "_ref_int8"))
    comparison = requant.compare(*models, corpus("samples/cifar10/eval.npz"))
    assert round(100 * comparison.top1.float, 1) == 87.0
    assert len(comparison.layers) == 17
    assert min(each.sqnr_db for each in comparison.layers) > 20


def test_mobilenet_v1_at_minmax_leads_to_the_layer_that_magnifies_error():
    source, x = (
        corpus("models/mobilenet_v1_025_224.tflite"),
        np.load(corpus("samples/imagenet/calib.npz"))["x"][:8] / 127.5 - 1,
    )
    comparison = requant.compare(source, requant.quantize(source, x, effort="minmax"), x)
    findings = {each.layer.split("/")[-2]: each for each in comparison.findings}
    assert (comparison.verdict, next(iter(findings))) == ("poor", "Conv2d_2_depthwise")
    finding = findings["Conv2d_1_pointwise"]
    assert "steady shift" in finding.cause
    assert "default effort" in finding.cure
