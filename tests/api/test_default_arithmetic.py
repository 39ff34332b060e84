"""A model is predicted as its target runs it, unless `like` says otherwise."""

import pytest

import requant
from requant.cli import texts
from requant.formats.tflite import recorded_target, write_tflite
from requant.ir import DType, Model
from requant.targets.catalog import find_target
from tests.helpers.cases import BY_NAME
from tests.helpers.cases_integer import Scheme, code_samples, integer_graph
from tests.helpers.engines import assert_same

CASE = BY_NAME["add"]
GRAPH = integer_graph(CASE, Scheme(power_of_two=True), seed=1)
BATCH = code_samples(CASE, GRAPH)


@pytest.mark.parametrize(
    ("target", "like", "unlike"),
    [
        (None, "litert", "litert-reference"),
        ("litert", "litert", "litert-reference"),
        ("tflite-micro", "tflite-micro", "litert"),
        ("ethos-u", "tflite-micro", "litert"),
    ],
)
def test_a_file_is_predicted_for_the_target_that_it_records(target, like, unlike, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(write_tflite(Model((GRAPH,))))
    if target:
        requant.convert(requant.convert(path, target="tflite-micro"), path, target=target)

    assert recorded_target(requant.load(path)) == target
    found = requant.run(path, BATCH)
    assert_same(found, requant.run(path, BATCH, like=like))
    assert (found["y0"] != requant.run(path, BATCH, like=unlike)["y0"]).any()


def test_the_layers_that_leave_xnnpack_are_listed(tmp_path):
    model = Model((integer_graph(BY_NAME["conv"], Scheme(weights=DType.INT4)),))
    line = "conv (Conv2D): XNNPACK's convolutions take no int4 weights."

    assert line in "\n".join(texts.summary(requant.convert(model).summary, tmp_path))
    assert line in "\n".join(texts.inspection(requant.inspect(model, target="litert")))
    assert requant.convert(model, target="tflite-micro").summary.outside_xnnpack == ()
    assert requant.convert(Model((GRAPH,))).summary.outside_xnnpack == ()


@pytest.mark.parametrize("target", ["qnn", "hexagon-nn"])
def test_a_stand_in_does_not_depend_on_the_machine(target):
    assert find_target(target).like == "litert-reference"
