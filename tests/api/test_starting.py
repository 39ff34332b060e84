"""Compiled models in the cache."""

import subprocess
import sys
import typing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import requant
from requant import ops
from requant.api import starting
from requant.diagnostics import warn
from requant.ir import Builder, DType, Model, Quantization, TensorType
from tests.support.engines import assert_same
from tests.support.example import MODEL, pictures, quantized

X = pictures(20).astype(np.float32)


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("REQUANT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def path(tmp_path, models):
    quantized().save(tmp_path / "int8.tflite")
    return tmp_path / "int8.tflite"


def assert_runs_as_if_loaded(path, like=None, **options):
    found = requant.Executor(path, like, **options)
    expected = requant.Executor(requant.load(path, **options), like)
    assert (found.inputs, found.outputs) == (expected.inputs, expected.outputs)
    for port, codes in expected.run(X).items():
        assert_array_equal(found.run(X)[port], codes, strict=True)


def test_a_second_process_neither_reads_nor_plans(path, tmp_path):
    expected = requant.Executor(path).run(X)["probabilities"]
    np.save(tmp_path / "x.npy", X)
    script = (
        "import sys, requant; requant.run(*sys.argv[1:]);"
        "print({'ai_edge_litert', 'requant.ops', 'requant.execute.plan'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, path, tmp_path / "x.npy", tmp_path / "y.npz"]
    assert subprocess.check_output(command, text=True) == "set()\n"
    assert_array_equal(np.load(tmp_path / "y.npz")["probabilities"], expected, strict=True)


def test_whatever_changes_the_results_gets_an_entry_of_its_own(path, models, monkeypatch):
    assert_runs_as_if_loaded(path)
    assert_runs_as_if_loaded(path, "tflite-micro")
    assert_runs_as_if_loaded(path, outputs=["conv2"])
    quantized(per_tensor=True).save(path)
    assert_runs_as_if_loaded(path)
    monkeypatch.setattr(starting, "_installation", lambda: "a later release")
    assert_runs_as_if_loaded(path)
    assert_runs_as_if_loaded(path)
    assert len(list(models.iterdir())) == 5


def test_a_damaged_entry_costs_only_time(path, models):
    requant.Executor(path)
    (entry,) = models.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-1000] + bytes(1000))
    assert_runs_as_if_loaded(path)
    assert entry.read_bytes() == whole


def test_a_file_that_changes_meanwhile_is_not_kept(path, models, monkeypatch):
    def portable(*arguments, real=starting.portable):
        quantized(per_tensor=True).save(path)
        return real(*arguments)

    monkeypatch.setattr(starting, "portable", portable)
    requant.Executor(path)
    assert not models.exists()


def test_warnings_are_given_every_time(path, monkeypatch):
    def portable(*arguments, real=starting.portable):
        warn("mind this")
        return real(*arguments)

    for stand_in in (portable, None):
        monkeypatch.setattr(starting, "portable", stand_in)
        with pytest.warns(requant.RequantWarning, match="mind this"):
            requant.Executor(path)


@pytest.mark.parametrize("dtype", ["int8", "int64", "bool", "float16", "float32"])
def test_outputs_that_no_layer_computes(dtype):
    b, codes = Builder(), TensorType(DType.INT8, (1, 4), Quantization.per_tensor(0.5))
    x, beside = b.input("x", codes), b.input("beside", TensorType(DType(dtype), (1, 3)))
    b.input("unused", codes)
    y, stored = b.add(ops.RELU, x), np.array([0, 1, 1], dtype)
    graph = b.finish({"y": y, "again": y, "passed": beside, "stored": b.constant(stored)})
    given = np.array([[1, -2, 3, -4], [5, 6, -7, 8]], np.int8)
    passed = np.array([[1, 0, 1], [0, 0, 1]], dtype)
    found = requant.Executor(Model((graph,))).run({"x": given, "beside": passed, "unused": given})
    expected = {"y": given.clip(0), "again": given.clip(0), "passed": passed}
    assert_same(found, expected | {"stored": np.stack([stored, stored])})


def test_a_float_model_is_not_kept(models):
    assert_runs_as_if_loaded(MODEL)
    assert not models.exists()


@pytest.mark.parametrize("function", [requant.Executor.__init__, requant.Executor.run, requant.run])
def test_annotations_resolve_though_their_modules_load_late(function):
    assert "return" in typing.get_type_hints(function)
