"""Damaged and hostile Keras files get a message."""

import copy
import random
import zipfile
from contextlib import suppress

import h5py
import numpy as np
import pytest

from requant.formats.keras import parser
from requant.support.errors import ModelError
from tests.helpers.keras_files import functional, input_layer, layer, reading, save_archive, save_h5
from tests.helpers.keras_models import read_graph

WINDOW = {"kernel_size": [2], "strides": [1], "padding": "same"}
MODEL = functional(
    "m",
    [
        input_layer("x", 4, 2),
        layer("Conv1D", "conv", reading("x"), filters=2, activation="relu", **WINDOW),
        layer("ZeroPadding1D", "pad", reading("conv"), padding=[0, 0]),
        layer("Add", "add", reading("x", "pad")),
        layer("TimeDistributed", "each", reading("add"), layer=layer("Softmax", "s", axis=-1)),
        layer("SimpleRNN", "rnn", reading("each"), units=2, activation="tanh", use_bias=False),
        layer("TFOpLambda", "f", ["rnn", 0, 0, {"shape": [-1, 2]}], function="reshape"),
    ],
)
WEIGHTS = {
    "conv": {"kernel": np.ones((2, 2, 2)), "bias": [0, 1]},
    "rnn": {"kernel": np.eye(2), "recurrent": np.eye(2)},
}
BIAS = "model_weights/conv/bias"


@pytest.fixture
def path(tmp_path):
    return save_h5(tmp_path / "m.h5", MODEL, **WEIGHTS)


def link(file, other):
    file[BIAS] = h5py.ExternalLink(other, BIAS)


def external(file, other):
    file.create_dataset(BIAS, (2,), "f4", external=[(other, 0, 8)])


def virtual(file, other):
    layout = h5py.VirtualLayout((2,), "f4")
    layout[:] = h5py.VirtualSource(other, BIAS, (2,))
    file.create_virtual_dataset(BIAS, layout)


@pytest.mark.parametrize(
    ("store", "message"),
    [
        (link, "is a link"),
        (external, "in another file"),
        (virtual, "in another file"),
        (lambda file, _: file.create_dataset(BIAS, (2**40,), "f4", chunks=(8,)), "claims more"),
        (lambda file, _: file.create_dataset(BIAS, (2,), "f4", compression=1), "is compressed"),
        (lambda file, _: file.create_dataset(BIAS, (3,), "f4"), "do not fit"),
        (lambda file, _: None, "lacks the weights bias"),
    ],
)
def test_weights_must_lie_plainly_in_the_file(path, store, message):
    other = save_h5(path.with_name("other.h5"), MODEL, **WEIGHTS)
    with h5py.File(path, "r+") as file:
        del file[BIAS]
        store(file, str(other))
    with pytest.raises(ModelError, match=message):
        read_graph(path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: " " * 2**27, "would unpack to"),
        (lambda: "[" * 10**5, "nested too deeply"),
        (lambda: "{", "damaged"),
        (lambda: layer("Net", "m"), r"own class, Net.*model\.export"),
        (lambda: functional("m", [input_layer("x", 2**20, 2**20)]), "over the limit"),
    ],
)
def test_hostile_configurations(tmp_path, config, message):
    with pytest.raises(ModelError, match=message):
        read_graph(save_archive(tmp_path / "m.keras", config(), {}, zipfile.ZIP_DEFLATED))


def test_models_that_call_each_other_twice_do_not_multiply_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(parser, "MAX_NODES", 1000)
    inner = layer("Identity", "inner")
    for _ in range(40):
        inner["inbound_nodes"] = [reading("x"), reading("x")]
        inner = functional("inner", [input_layer("x", 1), inner], last_call=1)
    with pytest.raises(ModelError, match="over the limit of 1,000"):
        read_graph(save_h5(tmp_path / "m.h5", inner))


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


@pytest.mark.filterwarnings("ignore::requant.RequantWarning")
def test_any_wrong_setting_is_read_or_explained(path):
    assert read_graph(path).outputs["f"].shape == (1, 2)
    rng = random.Random(0)
    for _ in range(100):
        model = copy.deepcopy(MODEL)
        holder, key = rng.choice(list(places(model)))
        holder[key] = rng.choice([None, -1, 0, 2**70, 0.5, "x", "Dense", [], [[1]], {}, True])
        with suppress(ModelError):
            read_graph(save_h5(path, model, **WEIGHTS))


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_any_damage_is_read_or_explained(path, suffix):
    if suffix == ".keras":
        path = save_archive(path.with_suffix(suffix), MODEL, {}, zipfile.ZIP_DEFLATED)
    rng, data = random.Random(0), path.read_bytes()
    for _ in range(30):
        damaged = bytearray(data)
        for _ in range(4):
            damaged[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(damaged)
        with suppress(ModelError):
            read_graph(path)
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(ModelError, match="damaged"):
        read_graph(path)
