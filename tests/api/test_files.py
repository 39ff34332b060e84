"""What the functions write, and what they must leave alone."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import requant
from tests.helpers.example import CALIBRATION, MODEL, TEST, pictures, quantized
from tests.helpers.needs import make_link, need_package, needs_full_device, posix_only


def test_no_output_takes_the_place_of_an_input_or_of_another_output(tmp_path):
    model, samples = (shutil.copy(each, tmp_path) for each in (MODEL, TEST))
    link, output = tmp_path / "link.tflite", tmp_path / "out.tflite"
    make_link(link, model)
    for call in (
        lambda: requant.quantize(model, samples, link),
        lambda: requant.quantize(model, samples, output, report=output),
        lambda: requant.convert(model, model),
        lambda: requant.run(model, samples, samples),
        lambda: requant.compare(model, quantized(), samples, report=model),
        lambda: requant.explain(model, "conv1", samples, graphviz=samples),
    ):
        with pytest.raises(requant.OutputError, match="it is also an"):
            call()
    assert {each.name for each in tmp_path.iterdir()} == {MODEL.name, TEST.name, link.name}
    assert link.read_bytes() == MODEL.read_bytes()


@needs_full_device
@pytest.mark.parametrize("failing", ["output", "report", "save_recipe"])
def test_where_one_file_cannot_be_written_none_is(tmp_path, failing):
    paths = {key: tmp_path / key for key in ("output", "report", "save_recipe")}
    paths[failing] = "/dev/full"
    with pytest.raises(requant.OutputError, match="/dev/full"):
        requant.quantize(MODEL, pictures(8), target="litert", effort="minmax", **paths)
    assert not list(tmp_path.iterdir())


def test_a_recipe_saved_from_numpy_values_can_be_read(tmp_path):
    first, second, recipe = (tmp_path / name for name in ("a.tflite", "b.tflite", "r.toml"))
    options = {"mean": np.float32([0.1]), "std": np.float32(3), "input_type": np.uint8}
    shapes = {"image": np.array([2, 8, 8, 1])}
    requant.quantize(
        MODEL,
        CALIBRATION,
        first,
        save_recipe=recipe,
        effort="minmax",
        input_shape=shapes,
        **options,
    )
    requant.quantize(MODEL, CALIBRATION, second, recipe=recipe)
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(("target", "name"), [("hexagon-nn", "folder"), ("qnn", "model.onnx")])
def test_a_result_runs_as_the_files_that_it_saves(tmp_path, target, name):
    need_package("onnx")
    result = quantized(target=target, outputs="conv1")
    result.save(tmp_path / name)
    x = pictures(4).astype(np.float32)
    found = requant.run(result, x)["conv1"]
    assert_array_equal(found, requant.run(tmp_path / name, x)["conv1"], strict=True)
    (port,) = result.summary.graphs[0].outputs
    assert (found.dtype, found.shape[1:]) == (port.dtype, port.shape[1:])


def test_a_hexagon_folder_is_told_what_can_be_done_with_it(tmp_path):
    quantized(target="hexagon-nn").save(tmp_path)
    with pytest.raises(requant.ModelError, match=r"only on a Hexagon DSP.*requant compare"):
        requant.verify(tmp_path)
    with pytest.raises(requant.ModelError, match="only run and compare take"):
        requant.inspect(tmp_path)
    with pytest.raises(requant.UsageError, match="Leave --outputs out"):
        requant.run(tmp_path, TEST, outputs=["conv1"])


def test_no_output_takes_the_place_of_what_is_read_indirectly(tmp_path):
    need_package("onnx")
    import onnx

    sample, recipe, model = tmp_path / "0.npy", tmp_path / "r.toml", tmp_path / "m.onnx"
    np.save(sample, pictures(2))
    recipe.write_text("version = 1")
    quantized(target="qnn").save(model)
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights")
    for call in (
        lambda: requant.run(MODEL, tmp_path, sample),
        lambda: requant.run(model, TEST, tmp_path / "weights"),
        lambda: requant.quantize(MODEL, TEST, recipe=recipe, save_recipe=recipe),
    ):
        with pytest.raises(requant.OutputError, match="it is also an input"):
            call()


@pytest.mark.parametrize(
    ("target", "output", "victim", "contents"),
    [
        ("tflite-micro", "main.h", "main.h", b"int mine;"),
        ("litert", "other.tflite", "other.tflite", MODEL.read_bytes()),
        ("hexagon-nn", ".", "model.c", b"int mine;"),
        ("hexagon-nn", ".", "graph.json", b"{}"),
        ("c", ".", "CMakeLists.txt", b"project(mine)"),
    ],
    ids=["header", "float model", "source", "data", "build"],
)
def test_only_requants_own_files_are_written_again(tmp_path, target, output, victim, contents):
    result = quantized(target=target)
    (tmp_path / victim).write_bytes(contents)
    with pytest.raises(requant.OutputError, match=f"{victim}: .* requant did not write"):
        result.save(tmp_path / output)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [contents]
    (tmp_path / victim).unlink()
    result.save(tmp_path / output)
    result.save(tmp_path / output)


def test_results_can_be_thrown_away():
    (found,) = requant.run(MODEL, pictures(3), os.devnull).values()
    assert len(found) == 3


def command(folder, prelude):
    script = f"{prelude}; from requant.cli import main; main()"
    arguments = ["run", MODEL, "--samples", "../x.npy", "-o", "y.npz"]
    np.save(folder / "x.npy", pictures(40))
    (folder / "out").mkdir()
    call = [sys.executable, "-B", "-c", script, *arguments]
    done = subprocess.run(call, cwd=folder / "out", capture_output=True, text=True)
    assert not list((folder / "out").iterdir())
    return done


@posix_only
def test_a_full_disk_gives_one_message(tmp_path):
    done = command(tmp_path, "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100, 100))")
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1
    assert "Free some space" in done.stderr


@posix_only
def test_a_hangup_while_writing_leaves_nothing(tmp_path):
    hang_up = "shutil.copyfileobj = lambda *_: signal.raise_signal(signal.SIGHUP)"
    prelude = f"import shutil, signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); {hang_up}"
    assert command(tmp_path, prelude).returncode == 128 + signal.SIGHUP
