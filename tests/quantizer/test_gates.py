from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import requant
from requant import ops
from requant.analysis.diagnosis import worst_layers
from requant.analysis.explain import explain_tensor
from requant.data import open_samples
from requant.ir import DType, Model
from requant.lowering.arithmetics.xnnpack_limits import why_not_xnnpack
from requant.numerics.windows import Window
from requant.options import Effort
from requant.passes.batch import with_batch_size
from requant.quantizer.refine import search
from requant.quantizer.refine.balance import ActivationSummary, WeightSummary, with_zero_placed
from requant.quantizer.refine.gates import open_gates
from requant.quantizer.refine.observations import Observations
from requant.quantizer.refine.ranges import choose_ranges
from requant.quantizer.refine.trial import RefinementContext, Trial
from requant.solver import Candidate, Scheme
from requant.targets.base import WriteOptions
from requant.targets.catalog import TARGETS
from tests.helpers.nets import ConvNet, pictures
from tests.helpers.quantizing import meaning, noise, quantize

GAINS = np.array([150, *[1] * 7])
WIDENED = {"effort": Effort.DEFAULT, "min_sqnr": 38, "measure": True}


def batch_norm(net, x):
    x = net.add(ops.Mul(), net.add(ops.Abs(), x), net.constant(np.linspace(1, 2, 8)))
    return net.add(ops.Add(ops.RELU), x, net.normal(8, gain=0.1))


GATES = {
    "silu": lambda net, z: net.add(ops.Mul(), z, net.add(ops.Logistic(), z)),
    "hard swish": lambda net, z: net.add(ops.HardSwish(), z),
    "gelu": lambda net, z: net.add(ops.Gelu(), z),
    "batch norm": batch_norm,
}


def gated(kind, gains=GAINS):
    """One channel before the gate is far louder than the rest, and matters no more than they."""
    net = ConvNet()
    z = net.convolution(net.real("x", 1, 8, 8, 3), 8, "z", 3, ops.UNCLAMPED, gains)
    x = net.depthwise(GATES[kind](net, z), "depthwise", ops.UNCLAMPED, 1 / gains)
    return net.finish([net.convolution(x, 4, "y", activation=ops.UNCLAMPED)])


def refined(graph, **options):
    return quantize(graph, pictures(graph), effort=Effort.DEFAULT, min_sqnr=0, **options)


@pytest.mark.parametrize("kind", GATES)
def test_opened_gates_compute_the_same_at_any_rank_and_batch(kind):
    net = ConvNet()
    weights = net.normal(8, 5), net.normal(8)
    z = net.add(ops.FullyConnected(keep_dims=True), net.real("x", 1, 3, 5), *weights)
    graph = net.finish([net.add(ops.Neg(), GATES[kind](net, z), name="y")])
    graph = replace(graph, open_batch=frozenset("x"))

    opened = open_gates(graph, graph.by_name.keys()).graph

    assert sum(isinstance(node.op, ops.DepthwiseConv2D) for node in opened.nodes) == 1
    before, after = (with_batch_size(each, 4) for each in (graph, opened))
    batch, tolerance = noise(before, 8), 0.021 if kind == "gelu" else 1e-5
    assert_allclose(meaning(after, batch)["y"], meaning(before, batch)["y"], atol=tolerance)


@pytest.mark.parametrize("kind", GATES)
def test_a_loud_channel_before_a_gate_costs_the_others_little(kind):
    graph = gated(kind)
    outcome, unseen = refined(graph), pictures(graph, seed=1)
    assert quantize(graph, pictures(graph)).sqnr(graph, unseen) < 15
    assert outcome.sqnr(graph, unseen) > 25
    assert outcome.is_wholly_integer
    assert not any(why_not_xnnpack(n) for n in outcome.graph.nodes if n.op != ops.Abs())


@pytest.mark.parametrize("kind", ["silu", "hard swish", "gelu"])
@pytest.mark.parametrize("wide", ["z", "gate", "depthwise"])
def test_a_layer_in_float_does_not_stop_equalization(kind, wide, tmp_path):
    graph, recipe = gated(kind), tmp_path / "recipe.toml"
    name = graph.by_name["depthwise"].producer.input.name if wide == "gate" else wide
    recipe.write_text(f'version = 1\n[[layer]]\nmatch = "{name}"\nactivations = "float32"\n')
    outcome = refined(graph, recipe=recipe)
    assert outcome.graph.by_name[name].producer.inputs[0].dtype.is_float
    assert outcome.sqnr(graph, pictures(graph, seed=1)) > 25


@pytest.mark.parametrize("name", ["tflite-micro", "ethos-u", "tosa", "qnn", "hexagon-nn"])
def test_opened_gates_are_legal_on_other_targets(name):
    graph, target = gated("silu"), TARGETS[name]
    outcome = refined(graph, description=target.description)
    assert "through gates" in outcome.remarks.notes[-1]
    target.legalize(outcome.graph, WriteOptions())


@pytest.mark.parametrize("kind", GATES)
def test_compare_takes_the_factors_through_a_gate_for_no_error(kind):
    graph = gated(kind)
    comparison = requant.compare(Model((graph,)), refined(graph).quantized.model, pictures(graph))
    assert min(layer.sqnr_db for layer in comparison.layers) > 20
    assert worst_layers(comparison.layers)[0][0] > comparison.outputs[0].sqnr_db - 3


@pytest.mark.parametrize(("spread", "least", "most"), [(0, 1, 1), (0.8, 1.1, 3)])
def test_filled_ranges_keep_a_reserve_as_far_as_the_samples_differ(spread, least, most):
    net = ConvNet()
    hidden = net.convolution(net.real("x", 1, 8, 8, 3), 8, "hidden", 3, ops.UNCLAMPED)
    graph = net.finish([net.convolution(hidden, 4, "y")])
    levels = np.exp(spread * np.linspace(-2, 2, 16, dtype=np.float32))
    batch = {"x": noise(graph, 16)["x"] * levels.reshape(-1, 1, 1, 1, 1)}
    (problem,) = quantize(graph, batch).quantized.problems
    seen = Observations(open_samples(batch, graph.input_types))
    context = RefinementContext(seen, problem.options, frozenset())

    usual, filled = (
        choose_ranges(Trial(problem, is_filled=each), context).integer.by_name
        for each in (False, True)
    )

    assert least <= filled["hidden"].scale / usual["hidden"].scale <= most
    assert filled["y"].scale == usual["y"].scale


@pytest.mark.parametrize(("heeded", "depth"), [([1, 0], 2), ([0, 1], 1 / 8)])
def test_zero_lies_where_the_channel_that_matters_gets_all_codes(heeded, depth):
    def summary(numbers, low, high):
        storage, variance = Candidate(DType.INT8, Scheme.ASYMMETRIC), np.ones(len(low))
        return ActivationSummary(*map(np.array, (numbers, low, high)), variance, storage, ops.RELU)

    tensors = {"z": summary([1, 2], [-2, -1], [1, 8]), "y": summary([3], [-1], [1])}
    weights = np.reshape(heeded, (1, 1, 2))
    kernel = WeightSummary("z", "y", weights, weights, taps=1, highest=127, per_channel=True)

    placed = with_zero_placed(tensors, [kernel], gated={"z"})

    assert (placed["z"].depth, placed["y"].depth) == (pytest.approx(depth), None)


def test_a_good_model_gets_no_more_operators():
    graph = gated("silu", np.ones(8))
    assert refined(graph).operators == quantize(graph, pictures(graph)).operators


def test_operators_that_do_not_pay_are_not_added(monkeypatch):
    monkeypatch.setattr(search, "_PRICE_DB", 1000)
    graph = gated("silu")
    assert refined(graph).operators == quantize(graph, pictures(graph)).operators


def test_small_factors_of_a_squeeze_and_excite_fill_their_range():
    net = ConvNet()
    x = net.convolution(net.real("x", 1, 8, 8, 3), 8, "first", 3)
    sizes = np.array([6, *[0.03] * 7])
    squeezed = net.add(ops.Mean((1, 2), keep_dims=True), x)
    weights = net.constant(net.rng.normal(0, 0.1, (8, 1, 1, 8)) * sizes[:, None, None, None])
    excite = ops.Conv2D(Window((1, 1)), activation=ops.RELU6)
    factors = net.add(excite, squeezed, weights, net.constant(sizes))
    x = net.depthwise(net.add(ops.Mul(), x, factors), "depthwise", ops.UNCLAMPED, 1 / sizes)
    graph = net.finish([net.convolution(x, 4, "y", activation=ops.UNCLAMPED)])
    plain, outcome = quantize(graph, pictures(graph)), refined(graph)
    unseen = pictures(graph, seed=1)
    assert outcome.sqnr(graph, unseen) > plain.sqnr(graph, unseen) + 10
    assert outcome.operators == plain.operators


@pytest.mark.parametrize("kind", ["hard swish", "batch norm"])
def test_a_respelled_model_can_be_widened_and_explained(kind):
    graph = gated(kind)
    assert quantize(graph, pictures(graph), **WIDENED).sqnr(graph, pictures(graph, seed=1)) > 35
    quantized = refined(graph).quantized
    for name in (value.name for value in graph.values() if not value.is_constant):
        explanation = explain_tensor(quantized, name)
        assert "indices" not in explanation.reasons[0]
