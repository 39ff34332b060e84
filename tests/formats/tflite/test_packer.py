"""Our packer against the builder of the flatbuffers library, byte for byte."""

import flatbuffers
import numpy as np
import pytest

from requant.formats.tflite import packer, write_tflite
from requant.formats.tflite.container import unpack
from requant.formats.tflite.packer import Packer
from requant.formats.tflite.schema import tfl
from requant.ir import Model
from requant.support.errors import ModelError
from tests.helpers.cases import CASES, float_graph
from tests.helpers.needs import corpus


def assert_packs_alike(table):
    builder, ours = flatbuffers.Builder(), Packer()
    builder.Finish(table.Pack(builder), b"TFL3")
    assert ours.finish(table.Pack(ours), b"TFL3") == builder.Output()


def test_each_operator():
    for case in CASES:
        assert_packs_alike(unpack(write_tflite(Model((float_graph(case),)))))


@pytest.mark.parametrize("name", ["dtln_int8_lstm", "mp_face_detection_full_sparse", "mnist_lstm"])
def test_real_files(name):
    assert_packs_alike(unpack(corpus(f"models/{name}.tflite").read_bytes()))


def test_every_number_in_the_schema():
    for name, kind in vars(tfl).items():
        if isinstance(kind, type) and name.endswith("T"):
            table = kind()
            numbers = {k: type(v)(not v) for k, v in vars(table).items() if np.isscalar(v)}
            vars(table).update(numbers)
            assert_packs_alike(table)


@pytest.mark.parametrize("values", [[], [3], [1, -2, 2**40], np.array([5, 6], ">i8")])
def test_vectors_and_text(values):
    grid = tfl.QuantizationParametersT(zeroPoint=values, scale=[0.5, 3.0])
    assert_packs_alike(tfl.TensorT(name="größe", shape=[2], quantization=grid))


def test_a_file_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(packer, "MAX_FILE_BYTES", 100)
    with pytest.raises(ModelError, match="over TFLite's limit"):
        write_tflite(Model((float_graph(CASES[0]),)))
