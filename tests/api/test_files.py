"""What the functions write, and what they must leave alone."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import requant
from tests.helpers.example import CALIBRATION, MODEL, TEST, pictures, quantized
from tests.helpers.needs import need_package


def test_no_output_takes_the_place_of_an_input_or_of_another_output(tmp_path):
    model, samples = (shutil.copy(each, tmp_path) for each in (MODEL, TEST))
    link, output = tmp_path / "link.tflite", tmp_path / "out.tflite"
    link.symlink_to(model)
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
