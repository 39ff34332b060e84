"""Quantization-aware models keep what they were trained with."""

import numpy as np
import pytest

from requant import ops
from requant.ir import DType, Quantization, TensorType
from requant.numerics.windows import Window
from requant.support.errors import ModelError, SamplesError
from tests.helpers.quantizing import Net, meaning, noise, quantize


def trained(low, high, bits=8):
    lowest, highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    scale = (high - low) / (highest - lowest)
    grid = Quantization.per_tensor(scale, round(lowest - low / scale))
    return ops.FakeQuant(grid, lowest, highest)


def trained_weights(b, bits=8):
    weights, highest = b.normal(6, 8, gain=0.3), 2 ** (bits - 1) - 1
    grid = Quantization.per_channel(0.9 * np.abs(weights.array).max(axis=1) / highest, 0)
    return b.add(ops.FakeQuant(grid, -highest, highest), weights, name="w")


def dense_net(inner, weight_bits=8, weights=None):
    b = Net()
    x = b.add(trained(-1, 1), b.real("x", 1, 8))
    w = weights(b) if weights else trained_weights(b, weight_bits)
    y = b.add(ops.FullyConnected(), x, w, b.normal(6, gain=0.1), name="dense")
    return b.finish([b.add(inner, y, name="y")])


def steps_from_float(outcome, graph):
    batch = noise(graph, count=100)
    return np.abs(outcome.run(batch)["y"] - meaning(graph, batch)["y"]) / outcome["y"].scale


def test_a_fully_annotated_model_needs_no_samples_and_keeps_every_grid():
    graph = dense_net(trained(-1, 2))
    outcome = quantize(graph, None)
    snap = graph.by_name["w"].producer

    assert outcome.operators == ["FullyConnected"]
    assert not outcome.remarks.warnings
    assert outcome["x"].quantization == trained(-1, 1).grid
    assert outcome["y"].quantization == trained(-1, 2).grid
    assert outcome["w"].quantization == snap.op.grid
    assert np.array_equal(outcome["w"].array, snap.op.codes(snap.input.array))
    assert steps_from_float(outcome, graph).max() < 1.01


def test_samples_do_not_move_a_trained_grid():
    graph = dense_net(trained(-0.25, 0.25))
    outcome = quantize(graph, noise(graph, low=-5, high=5))
    assert outcome.operators == ["FullyConnected"]
    assert outcome["y"].quantization == trained(-0.25, 0.25).grid


@pytest.mark.parametrize("bits", [2, 4, 7, 12, 15])
def test_any_width_keeps_its_step_and_its_ends(bits):
    inner = trained(-0.25, 0.5, bits)
    graph = dense_net(inner)
    outcome = quantize(graph, None)

    assert outcome["y"].dtype is (DType.INT8 if bits <= 8 else DType.INT16)
    assert outcome["y"].scale == inner.grid.scale
    assert not outcome.remarks.warnings
    found, expected = outcome.run(noise(graph))["y"], meaning(graph, noise(graph))["y"]
    assert (found.min(), found.max()) == (expected.min(), expected.max())
    assert steps_from_float(outcome, graph).max() < 1.01 + (bits > 12)


def test_four_bit_weights_are_stored_in_four_bits():
    graph = dense_net(trained(-1, 2), weight_bits=4)
    outcome = quantize(graph, None)
    assert outcome["w"].dtype is DType.INT4
    assert steps_from_float(outcome, graph).max() < 1.01


def test_asymmetric_weights_change_only_in_the_channels_that_must():
    snap = trained(-0.5, 2.05)
    values = np.float32([[0.3], [2], [-0.4], [1.27], [1.28], [0]]).repeat(8, axis=1)
    graph = dense_net(trained(-9, 9), weights=lambda b: b.add(snap, b.constant(values), name="w"))
    outcome = quantize(graph, None)

    kept = np.array(outcome["w"].quantization.scales) == snap.grid.scale
    assert kept.tolist() == [True, False, True, True, False, True]
    (warning,) = outcome.remarks.warnings
    assert warning.endswith("127 steps of zero:\n  w (-0.5 to 2.05): in 2 of 6 channels")


def test_a_trained_scale_stays_while_the_bias_fits_at_all():
    def with_bias(codes):
        b = Net()
        x, grid = trained(-1, 1), Quantization.per_channel([1e-7, 1e-2], 0)
        w = b.add(ops.FakeQuant(grid, -127), b.constant([[1e-6] * 4, [1] * 4]), name="w")
        bias = b.constant([codes * x.grid.scale * 1e-7, 0])
        y = b.add(ops.FullyConnected(), b.add(x, b.real("x", 1, 4)), w, bias)
        graph = b.finish([b.add(trained(-4, 4), y, name="y")])
        outcome = quantize(graph, None)
        assert steps_from_float(outcome, graph).max() < 1.01
        return outcome["w"].quantization == grid, outcome.remarks.warnings

    assert with_bias(2**31 / 1.0001) == (True, [])
    is_kept, (warning,) = with_bias(2**31 - 1000)
    assert is_kept
    assert "its bias is cut by up to 7.2e-06 in 1 of 2 channels" in warning
    is_kept, (warning, _) = with_bias(2**31 * 1.01)
    assert not is_kept
    assert "the bias of FullyConnected" in warning


@pytest.mark.parametrize("option", ["symmetric", "power_of_two"])
def test_a_grid_that_an_option_rules_out_is_reported(option):
    outcome = quantize(dense_net(trained(-1, 2)), None, **{option: True})
    assert any("\n  y (-1 to 2): from scale" in each for each in outcome.remarks.warnings)
    assert outcome["y"].scale * (127 - outcome["y"].zero_point) >= 1.99


@pytest.mark.parametrize(("bits", "options"), [(16, {}), (8, {"symmetric": True})])
def test_a_range_still_clamps_when_its_grid_had_to_change(bits, options):
    graph = dense_net(trained(0, 0.5, bits))
    found = quantize(graph, None, **options).run(noise(graph))["y"]
    assert (found.min(), found.max()) == (0, pytest.approx(0.5))


def test_the_tensors_without_a_range_are_listed():
    b = Net()
    hidden = b.dense(b.add(trained(-1, 1), b.real("x", 1, 8)), 8, "hidden", activation=ops.RELU6)
    moved = b.add(ops.Reshape((2, 4)), b.dense(hidden, 8, "annotated"))
    graph = b.finish([b.add(trained(-3, 3), moved), b.dense(b.real("other", 1, 8), 2, "last")])
    with pytest.raises(SamplesError, match="no trained range:\n  other\n  hidden\n  last\n"):
        quantize(graph, None)
    assert quantize(graph, noise(graph))["x"].quantization == trained(-1, 1).grid


def test_trained_ranges_that_meet_in_a_concatenation_are_requantized():
    b = Net()
    grids = {"box": trained(0, 8), "score": trained(0, 1)}
    parts = [b.add(grid, b.real(name, 1, 8), name=f"{name}/q") for name, grid in grids.items()]
    graph = b.finish([b.add(trained(0, 4), b.add(ops.Concat(1), *parts), name="y")])
    outcome = quantize(graph, None)

    assert outcome.operators == ["Quantize", "Quantize", "Concat"]
    assert all(outcome[name].quantization == each.grid for name, each in grids.items())
    assert outcome["y"].quantization == trained(0, 4).grid
    assert any("requantized: box/q, score/q." in each for each in outcome.remarks.notes)


@pytest.mark.parametrize(
    ("grid", "operators"),
    [(trained(0, 1), ["Logistic"]), (trained(0, 0.6), ["Logistic", "Quantize"])],
)
def test_a_kernels_grid_replaces_only_a_trained_one_that_is_nearly_the_same(grid, operators):
    b = Net()
    gate = b.add(ops.Logistic(), b.add(trained(-1, 1), b.real("x", 1, 8)))
    graph = b.finish([b.add(grid, gate, name="y")])
    outcome = quantize(graph, None)

    assert outcome.operators == operators
    assert (outcome["y"].quantization == grid.grid) == (not outcome.remarks.warnings)
    assert steps_from_float(outcome, graph).max() < 1.5


def test_an_average_is_taken_before_its_narrower_range_clips():
    b = Net()
    x = b.add(trained(-1, 1), b.real("x", 1, 4, 4, 3))
    mean = b.add(ops.AveragePool(Window((4, 4))), x)
    graph = b.finish([b.add(trained(-0.5, 0.5), mean, name="y")])
    assert steps_from_float(quantize(graph, None), graph).max() < 2.01


def test_the_inside_of_a_composed_layer_takes_its_range_from_the_trained_ones():
    b = Net()
    x = b.add(trained(-1, 1), b.real("x", 1, 8))
    b.layer = "gate"
    y = b.add(ops.Mul(), b.add(ops.Exp(), b.add(ops.Square(), x)), x)
    b.layer = "range"
    graph = b.finish([b.add(trained(-3, 3), y, name="y")])
    assert steps_from_float(quantize(graph, None), graph).max() < 2.01


def test_a_quantized_input_of_a_float_model_keeps_its_grid():
    b = Net()
    port = TensorType(DType.UINT8, (1, 8), Quantization.per_tensor(1 / 128, 128))
    graph = b.finish([b.dense(b.add(ops.Dequantize(), b.input("x", port)), 4, "y")])
    codes = port.quantization.quantize(noise(graph)["x"], DType.UINT8)
    outcome = quantize(graph, {"x": codes}, input_type=DType.INT8)

    assert outcome.operators == ["FullyConnected"]
    assert outcome["x"].quantization == Quantization.per_tensor(1 / 128, 0)


def test_an_integer_model_is_refused():
    integer = quantize(dense_net(trained(-1, 2)), None, input_type=DType.FLOAT32).graph
    with pytest.raises(ModelError, match="quantized already"):
        quantize(integer, noise(integer))
