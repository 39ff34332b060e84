"""Sums of squares, of signals that are now loud and now quiet."""

import numpy as np
import pytest

import requant
from requant import ops
from requant.ir import DType, Model
from requant.targets.tflite import LITERT, MICRO
from tests.helpers.quantizing import Net, noise, quantize


def magnitude(last=None):
    b = Net()
    squares = [b.add(ops.Square(), b.real(name, 1, 64)) for name in ("re", "im")]
    power = b.add(ops.Add(), b.add(ops.Add(), *squares), b.constant(1e-9), name="power")
    return b.finish([b.add(last or ops.Sqrt(), power, name="y")])


def energy():
    b = Net()
    squares = b.add(ops.Square(), b.real("x", 1, 4, 64))
    return b.finish([b.add(ops.Tanh(), b.add(ops.Mean((2,)), squares, name="power"), name="y")])


def with_a_burst(graph):
    batch = noise(graph)
    for values in batch.values():
        values[0] *= 12
    return batch


@pytest.mark.parametrize("target", [LITERT, MICRO], ids=lambda target: target.name)
@pytest.mark.parametrize("make", [magnitude, energy])
def test_quiet_passages_survive_a_burst(make, target):
    graph = make()
    wide = quantize(graph, with_a_burst(graph), target.description)
    narrow = quantize(graph, with_a_burst(graph), target.description, given={"activations"})
    ports = *wide.graph.inputs.values(), *wide.graph.outputs.values()
    assert wide.is_wholly_integer == narrow.is_wholly_integer
    assert {port.dtype for port in ports} == {DType.INT8}
    assert (wide["power"].dtype, narrow["power"].dtype) == (DType.INT16, DType.INT8)
    assert wide.sqnr(graph, noise(graph, 4)) > narrow.sqnr(graph, noise(graph, 4)) + 10


def test_a_steady_energy_stays_in_int8():
    graph = energy()
    assert quantize(graph, noise(graph))["power"].dtype is DType.INT8


@pytest.mark.parametrize("last", [ops.Sqrt(), ops.Rsqrt(), ops.Log()], ids=lambda op: op.name)
def test_compare_follows_errors_that_would_leave_a_function_s_domain(last):
    graph = magnitude(last)
    model, batch = Model((graph,)), with_a_burst(graph)
    result = requant.quantize(model, batch, activations="int8", effort="minmax")
    costs = [each.output_sqnr_db for each in requant.compare(model, result, batch).layers]
    assert len(costs) > 4
    assert np.min(costs) > -30


def test_a_saved_recipe_gives_the_same_model(tmp_path):
    graph, recipe = magnitude(), tmp_path / "recipe.toml"
    model, batch = Model((graph,)), with_a_burst(graph)
    requant.quantize(model, batch, tmp_path / "a.tflite", effort="minmax", save_recipe=recipe)
    requant.quantize(model, batch, tmp_path / "b.tflite", recipe=recipe)
    assert 'port-type = "int8"' in recipe.read_text()
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()
