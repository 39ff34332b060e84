"""Files that the real Keras writes compute what it does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from requant import ops
from requant.support.errors import ModelError, UnsupportedError
from tests.helpers.keras_models import (
    MODELS,
    keras_results,
    least_sqnr,
    read_graph,
    samples_for,
    seeded,
)


def check(model, paths, spread=1.0):
    samples = samples_for(seeded(model), spread)
    expected = keras_results(model, samples)
    for path in paths:
        model.save(path)
        figure, port = least_sqnr(path, samples, expected)
        assert figure >= 60, f"{path.name}: {port}"


@pytest.mark.parametrize("name", MODELS)
def test_layers_compute_as_in_keras(keras, name, tmp_path):
    check(MODELS[name](keras), [tmp_path / "model.keras", tmp_path / "model.h5"])


@pytest.mark.parametrize("name", ["MobileNetV2", "MobileNetV3Small"])
def test_whole_networks(keras, name, tmp_path):
    make = getattr(keras.applications, name)
    model = make(input_shape=(32, 32, 3), alpha=0.35, weights=None, classifier_activation=None)
    check(model, [tmp_path / "model.keras"], spread=100)


def test_a_batch_norm_folds_into_a_convolution_over_time(keras, tmp_path):
    n = keras.layers
    layers = [n.Conv1D(4, 3, name="conv"), n.BatchNormalization(), n.ReLU(), n.MaxPooling1D()]
    seeded(keras.Sequential([keras.Input((8, 3), name="x"), *layers])).save(tmp_path / "m.keras")
    graph = read_graph(tmp_path / "m.keras")
    assert [node.op.name for node in graph.nodes] == ["Reshape", "Conv2D", "MaxPool", "Reshape"]
    assert graph.open_batch == {"x"}


def test_stateful_layers_carry_their_states_from_call_to_call(keras, tmp_path):
    n, kept = keras.layers, {"stateful": True, "return_sequences": True}
    layers = [n.LSTM(4, **kept), n.Bidirectional(n.GRU(2, **kept)), n.SimpleRNN(3, stateful=True)]
    model = seeded(keras.Sequential([keras.Input((2, 3), batch_size=1, name="x"), *layers]))
    model.save(path := tmp_path / "m.keras")
    graph = read_graph(path)
    assert (list(graph.public_inputs), len(graph.states)) == (["x"], 5)
    states = {each.input: each.start(graph.inputs[each.input].type) for each in graph.states}
    for x in np.random.default_rng(0).normal(size=(3, 1, 2, 3)).astype(np.float32):
        results = ops.evaluate(graph, {"x": x, **states})
        assert_allclose(results[layers[-1].name], model(x), atol=1e-5)
        states = {each.input: results[each.output] for each in graph.states}
    wider = read_graph(path, input_shape={"x": (4, 1, 3)})
    assert {x.shape[0] for x in wider.inputs.values()} == {4}


def test_code_is_refused_by_name_and_can_be_cut_off(keras, tmp_path):
    class Dense(keras.layers.Layer):
        def call(self, x):
            return x

    n = keras.layers
    layers = [n.Dense(2, name="head"), n.Lambda(lambda x: x, name="code"), Dense(name="own")]
    path = tmp_path / "m.keras"
    keras.Sequential([keras.Input((3,)), *layers]).save(path)
    with pytest.raises(UnsupportedError, match="--outputs") as caught:
        read_graph(path)
    assert [each.layer for each in caught.value.refusals] == ["code", "own"]
    assert read_graph(path, outputs=("head",)).outputs["head"].shape == (1, 2)


def test_a_mask_is_refused_where_it_would_count(keras, tmp_path):
    n = keras.layers
    layers = [n.Embedding(5, 2, mask_zero=True), n.Dense(2, name="each"), n.GRU(2, name="gru")]
    keras.Sequential([keras.Input((3,)), *layers]).save(path := tmp_path / "m.keras")
    with pytest.raises(UnsupportedError, match=r"gru \(GRU\): .*mask_zero"):
        read_graph(path)
    assert read_graph(path, outputs=("each",)).outputs["each"].shape == (1, 3, 2)


def test_ports_are_named_by_their_layers_or_by_the_keys_of_a_dict(keras, tmp_path):
    a, b = keras.Input((2,), name="a"), keras.Input((3,), name="b")
    model = keras.Model({"b": b, "a": a}, {"wide": keras.layers.Dense(5)(a), "same": -b})
    model.save(path := tmp_path / "m.keras")
    graph = read_graph(path)
    widths = {port: x.shape[1] for port, x in {**graph.inputs, **graph.outputs}.items()}
    assert widths == {"a": 2, "b": 3, "wide": 5, "same": 3}


def test_an_open_length_must_be_given(keras, tmp_path):
    model = keras.Sequential([keras.Input((None, 3), name="x"), keras.layers.Conv1D(2, 3)])
    model.save(path := tmp_path / "m.keras")
    with pytest.raises(ModelError, match="--input-shape x=1,"):
        read_graph(path)
    (y,) = read_graph(path, input_shape={"x": (1, 9, 3)}).outputs.values()
    assert y.shape == (1, 7, 2)


def test_weights_alone_are_told_apart(keras, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.save_weights(path := tmp_path / "m.weights.h5")
    with pytest.raises(ModelError, match="weights alone"):
        read_graph(path)
