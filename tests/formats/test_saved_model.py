"""TensorFlow is no dependency, so what needs it is skipped where it is absent, in CI too."""

import subprocess
import sys

import numpy as np
import pytest

import requant
from requant import ops
from requant.formats.loading import stored_bytes
from requant.support import extras

SAVE = """
import sys, tensorflow as tf
module = tf.Module()
module.gain = tf.Variable([2.0, 3.0])
module.run = tf.function(lambda x: x * module.gain, [tf.TensorSpec([1, 2], name="x")])
tf.saved_model.save(module, sys.argv[1], module.run)
"""


@pytest.mark.skipif(not extras.is_installed("tensorflow"), reason="TensorFlow is not installed")
def test_it_goes_through_tensorflows_converter(tmp_path):
    subprocess.run([sys.executable, "-c", SAVE, tmp_path], check=True)
    (y,) = ops.evaluate(requant.load(tmp_path).graph(), {"x": np.float32([[1, -1]])}).values()
    assert y.tolist() == [[2, -3]]


@pytest.mark.parametrize("name", ["", "saved_model.pb"])
def test_the_missing_package_is_named(tmp_path, monkeypatch, name):
    monkeypatch.setattr(extras, "is_installed", lambda package: False)
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12")
    with pytest.raises(requant.MissingExtraError, match="pip install tensorflow"):
        requant.load(tmp_path / name)


@pytest.mark.parametrize("name", ["", "saved_model.pb"])
def test_its_weights_count_in_its_size_and_are_no_place_for_an_output(tmp_path, name):
    weights = tmp_path / "variables" / "variables.data-00000-of-00001"
    weights.parent.mkdir()
    weights.write_bytes(bytes(100))
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12")
    assert stored_bytes(tmp_path / name) == 103
    with pytest.raises(requant.OutputError, match="it is also an input"):
        requant.run(tmp_path / name, np.zeros((1, 2), np.float32), weights)
