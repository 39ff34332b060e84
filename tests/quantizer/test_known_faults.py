"""The inputs on which quantizers are known to go wrong."""

from dataclasses import replace

import numpy as np
import pytest

from requant import ops
from requant.data import open_samples
from requant.formats.tflite import write_tflite
from requant.ir import DType, Model, Signature, TensorType
from requant.legalize import Limits
from requant.numerics.windows import Window
from requant.options import Effort, QuantizeOptions
from requant.quantizer.pipeline import quantize_model
from requant.support.diagnostics import collect_remarks
from requant.targets.tflite import LITERT, MICRO
from tests.helpers.quantizing import BOTH_WIDTHS, Net, meaning, noise, quantize

pytestmark = pytest.mark.parametrize("activations", BOTH_WIDTHS, ids=str)


def check(graph, batch, activations, least_sqnr=30, **options):
    outcome = quantize(graph, batch, activations=activations, **options)
    assert outcome.is_wholly_integer
    grids = [value.quantization for value in outcome.graph.values() if value.is_quantized]
    assert min(min(grid.scales) for grid in grids) >= np.finfo(np.float32).tiny
    assert outcome.sqnr(graph, batch) >= least_sqnr
    return outcome


@pytest.mark.parametrize("per_tensor", [False, True])
def test_dead_channels_keep_their_bias(activations, per_tensor):
    b = Net()
    weights = b.normal(4, 3, 3, 3).array * np.float32([1, 1e-9, 0, 1e-30]).reshape(4, 1, 1, 1)
    bias = [0.1, 5, -4, 0]
    y = b.conv(b.real("x", 1, 6, 6, 3), b.constant(weights), b.constant(bias), "y")
    graph = b.finish([y])
    outcome = check(graph, noise(graph), activations, per_tensor=per_tensor)

    found = outcome.run(noise(graph))["y"][..., 1:]
    assert np.abs(found - bias[1:]).max() <= outcome["y"].scale * 2


def test_a_layer_of_nothing_but_tiny_weights_keeps_its_bias(activations):
    b = Net()
    y = b.add(ops.FullyConnected(), b.real("x", 1, 8), b.normal(3, 8, gain=1e-12), b.normal(3))
    graph = b.finish([y])
    check(graph, noise(graph), activations, per_tensor=True)


def test_a_tensor_that_is_always_zero_does_no_harm(activations):
    b = Net()
    x = b.real("x", 1, 8)
    dead = b.add(
        ops.FullyConnected(activation=ops.RELU), x, b.normal(8, 8), b.constant([-99.0] * 8)
    )
    graph = b.finish([b.add(ops.Add(), b.dense(dead, 8), x)])
    check(graph, noise(graph), activations)


def test_a_long_dot_product_fits_its_accumulator(activations):
    depth = 80_000
    b = Net()
    y = b.add(ops.FullyConnected(), b.real("x", 1, depth), b.constant(np.ones((2, depth))))
    graph = b.finish([y])
    check(graph, noise(graph, count=2, low=0.99), activations)


def test_shared_weights_and_bias_get_a_copy_for_each_need(activations):
    b = Net()
    weights, bias = b.normal(4, 8), b.normal(4)
    graph = b.finish([b.add(ops.FullyConnected(), b.real(n, 1, 8), weights, bias) for n in "ab"])
    batch = noise(graph)
    batch["b"] *= 100
    first, second = check(graph, batch, activations).graph.nodes

    assert first.inputs[1] is second.inputs[1]
    for x, w, own in (first.inputs, second.inputs):
        products = x.scale * np.array(w.quantization.scales)
        np.testing.assert_allclose(own.quantization.scales, products, rtol=1e-7)


def test_a_constant_operand_takes_its_range_from_its_values(activations):
    b = Net()
    graph = b.finish([b.add(ops.Add(), b.real("x", 1, 3), b.constant([10.0, 20, 51], name="c"))])
    outcome = check(graph, noise(graph), activations)
    np.testing.assert_allclose(ops.real_values(outcome["c"]), [10, 20, 51], atol=1e-3)


def test_a_pad_value_shares_the_scale_of_the_result(activations):
    b = Net()
    pad = ops.Pad(((0, 0), (1, 1)))
    graph = b.finish([b.add(pad, b.real("x", 1, 5), b.constant(3.0, name="fill"), name="y")])
    outcome = check(graph, noise(graph), activations)
    assert outcome["fill"].quantization == outcome["y"].quantization == outcome["x"].quantization


@pytest.mark.parametrize("sentinel", [-1e4, -3.4e38, -np.inf])
def test_a_sentinel_before_a_max_pool_becomes_the_lowest_code(activations, sentinel):
    b = Net()
    pad = ops.Pad(((0, 0), (2, 0), (0, 2), (0, 0)))
    padded = b.add(pad, b.real("x", 1, 6, 6, 2), b.constant(sentinel))
    graph = b.finish([b.add(ops.MaxPool(Window((3, 3), (2, 2))), padded)])
    outcome = check(graph, noise(graph, low=-3), activations, least_sqnr=40)
    fills = [node.inputs[1] for node in outcome.graph.nodes if isinstance(node.op, ops.Pad)]
    assert all(fill.array == activations.lowest for fill in fills)


def test_a_limit_that_is_never_reached_sets_no_range(activations):
    b = Net()
    graph = b.finish([b.add(ops.Minimum(), b.real("x", 1, 2), b.constant([0.5, 3e38]))])
    check(graph, noise(graph), activations, least_sqnr=40)


def test_a_huge_fill_that_does_matter_is_reported(activations):
    b = Net()
    padded = b.add(ops.Pad(((0, 0), (1, 0))), b.real("x", 1, 5), b.constant(-1e9), name="padded")
    graph = b.finish([padded])
    (warning,) = quantize(graph, noise(graph), activations=activations).remarks.warnings
    assert warning.startswith("padded: its part 0, x")


def test_a_constant_output_is_quantized_too(activations):
    b = Net()
    graph = b.finish([b.dense(b.real("x", 1, 8), 4), b.normal(1, 4)])
    check(graph, noise(graph), activations)


def detector_head():
    b = Net()
    x = b.real("x", 1, 16)
    boxes = b.dense(x, 8, "boxes", gain=200, activation=ops.RELU)
    scores = b.add(ops.Logistic(), b.dense(x, 4, gain=3), name="scores")
    return b.finish({"head": b.add(ops.Concat(1), boxes, scores, name="joined")})


def test_a_fixed_scale_is_requantized_where_it_meets_a_wider_one(activations):
    graph = detector_head()
    outcome = check(graph, noise(graph), activations)
    assert outcome.operators.count("Quantize") == 1
    if activations is DType.INT16:
        assert not outcome.remarks.warnings
    else:
        (warning,) = outcome.remarks.warnings
        assert "joined: its part 1, scores" in warning
        assert "--split-outputs" in warning


def test_split_outputs_gives_each_part_its_own_scale(activations):
    graph = detector_head()
    batch = noise(graph)
    outcome = quantize(graph, batch, activations=activations, split_outputs=True)
    found, expected = outcome.run(batch), meaning(graph, batch)["head"]

    assert list(found) == ["head_0", "head_1"]
    assert not outcome.remarks.warnings
    np.testing.assert_allclose(found["head_1"], expected[..., 8:], atol=0.02)


def test_a_tensor_keeps_its_own_scale_for_its_other_readers(activations):
    b = Net()
    x = b.real("x", 1, 16)
    small = b.dense(x, 8, "small")
    joined = b.add(ops.Concat(1), small, b.dense(x, 8, gain=100))
    graph = b.finish([b.dense(joined, 4), b.dense(small, 4)])
    check(graph, noise(graph), activations)


@pytest.mark.parametrize("op", [ops.Rsqrt(), ops.Log(), ops.Sqrt()], ids=lambda op: op.name)
def test_an_operand_stays_inside_its_domain(activations, op):
    b = Net()
    graph = b.finish([b.add(op, b.real("x", 1, 64), name="y")])
    outcome = quantize(graph, noise(graph, low=1e-6, high=4), activations=activations)
    step = outcome["x"].scale * (op != ops.Sqrt())

    found = outcome.run({"x": np.float32([[[-1, 0, step, 1] * 16]])})["y"].ravel()
    assert found[0] == found[1] == found[2]
    assert found[3] == pytest.approx(op.evaluate(np.float32(1)), abs=2 * outcome["y"].scale)


def test_an_epsilon_that_no_code_holds_does_not_set_a_range(activations):
    b = Net()
    x = b.real("x", 4, 16)
    variance = b.add(ops.Mean((1,), True), b.add(ops.Square(), x))
    scale = b.add(ops.Rsqrt(), b.add(ops.Add(), variance, b.constant(1e-12)))
    graph = b.finish([b.add(ops.Mul(), x, scale)])
    batch = noise(graph)
    batch["x"][:, 0] = 0
    check(graph, batch, activations)


def test_a_difference_that_vanishes_gets_a_scale_that_its_kernel_can_reach(activations):
    b = Net()
    x = b.real("x", 1, 8)
    graph = b.finish([b.add(op, x, x) for op in (ops.SquaredDifference(), ops.Sub())])
    batch = noise(graph, high=200)
    found = quantize(graph, batch, activations=activations).run(batch)
    assert not any(each.any() for each in found.values())


def test_a_comparison_does_not_inherit_a_scale_that_it_cannot_take(activations):
    b = Net()
    small, _ = b.add_many(ops.Split(1, (4, 4)), b.real("x", 1, 8))
    graph = b.finish([b.add(ops.Compare(ops.Relation.LESS), small, b.constant(25.0), name="y")])
    batch = {
        "x": np.tile(np.float32([0, 50, 0, 50, 0, 0, 0, 1.5 * 2**activations.bits]), (2, 1, 1))
    }
    found = quantize(graph, batch, activations=activations).run(batch)["y"]
    assert np.array_equal(found, batch["x"][..., :4] < 25)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_divisor_never_rounds_to_zero(activations, sign):
    b = Net()
    graph = b.finish([b.add(ops.Div(), b.real("a", 1, 4), b.real("b", 1, 4), name="y")])
    batch = noise(graph, low=0.5, high=2)
    batch["b"] *= sign
    undivided = replace(LITERT.description, limits=Limits([]))
    outcome = quantize(graph, batch, undivided, activations=activations)

    found = outcome.run({"a": batch["a"], "b": np.zeros_like(batch["b"])})["y"]
    assert (sign * found > 1).all()
    assert {"Maximum", "Minimum"} & set(outcome.operators)


def test_signatures_store_their_shared_weights_once(activations):
    weights = Net().normal(64, 64).array

    def entry(name, op):
        b = Net()
        y = b.add(ops.FullyConnected(), b.real("x", 1, 64), b.constant(weights), b.normal(64))
        return b.finish({"y": b.add(op, y)}, name=name)

    graphs = entry("encode", ops.Tanh()), entry("score", ops.Logistic())
    signatures = tuple(Signature(g.name, i, ("x",), ("y",)) for i, g in enumerate(graphs))
    samples = [open_samples(noise(g, high=10**i), g.input_types) for i, g in enumerate(graphs)]
    options = QuantizeOptions(activations=activations, effort=Effort.MINMAX)
    with collect_remarks():
        model = quantize_model(
            Model(graphs, signatures), samples, LITERT.description, options
        ).model

    assert model.signatures == signatures
    assert model.graphs[1].inputs["x"].scale > 5 * model.graphs[0].inputs["x"].scale
    assert write_tflite(model).count(model.graphs[0].nodes[0].inputs[1].array.tobytes()) == 1
    assert np.array_equal(*(graph.nodes[0].inputs[1].array for graph in model.graphs))


def test_softplus_spelled_with_exp_keeps_its_resolution(activations):
    b = Net()
    total = b.add(ops.Add(), b.add(ops.Exp(), b.real("x", 1, 32)), b.constant(1.0))
    graph = b.finish([b.add(ops.Log(), total)])
    check(graph, noise(graph, low=-20, high=20), activations)


@pytest.mark.parametrize("relation", [ops.Relation.GREATER, ops.Relation.LESS])
def test_the_branch_of_a_selu_that_is_not_taken_sets_no_range(activations, relation):
    b = Net()
    x = b.real("x", 1, 32)
    bend = b.add(ops.Sub(), b.add(ops.Exp(), x), b.constant(1.0))
    branches = [x, b.add(ops.Mul(), bend, b.constant(1.67))]
    if relation is ops.Relation.LESS:
        branches.reverse()
    test = b.add(ops.Compare(relation), x, b.constant(0.0))
    graph = b.finish([b.add(ops.Select(), *branches, test)])
    check(graph, noise(graph, low=-12, high=12), activations)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(DType.BOOL, 0, 1), (DType.UINT8, 0, 255), (DType.INT8, -128, 127), (DType.INT64, -2, 9)],
    ids=str,
)
def test_a_cast_of_small_integers_needs_no_float(activations, dtype, low, high):
    b = Net()
    plain = b.input("x", TensorType(dtype, (1, 16)))
    graph = b.finish([b.dense(b.add(ops.Cast(DType.FLOAT32), plain), 8)])
    check(graph, {"x": b.rng.integers(low, high + 1, (32, 1, 16)).astype(dtype.numpy)}, activations)


def test_a_mask_that_is_stored_in_float16_sets_no_range(activations):
    b = Net()
    stored = b.constant([0] * 6 + [-65504] * 2, DType.FLOAT16)
    scores = b.add(ops.Add(), b.real("x", 1, 8), b.add(ops.Dequantize(), stored))
    graph = b.finish([b.add(ops.Softmax(), scores)])
    check(graph, noise(graph, low=-3, high=3), activations, least_sqnr=25)


def test_micro_gets_its_indices_as_int32(activations):
    b = Net()
    best = b.add(ops.ArgMax(1, DType.INT64), b.real("x", 1, 8))
    graph = b.finish({"best": b.add(ops.Reshape((1, 1)), best)})
    batch = {"x": np.eye(8, dtype=np.float32)[:, None]}
    outcome = quantize(graph, batch, MICRO.description, activations=activations)
    assert outcome.run(batch)["best"].ravel().tolist() == list(range(8))
    assert "The output best is now int32" in outcome.remarks.notes[0]


@pytest.mark.parametrize("target", [LITERT, MICRO], ids=lambda target: target.name)
@pytest.mark.parametrize("reach", [3e3, 1e9])
def test_a_sigmoid_is_never_handed_a_scale_that_overflows_it(activations, target, reach):
    b = Net()
    graph = b.finish({"y": b.add(ops.Logistic(), b.real("x", 1, 3))})
    batch = {"x": np.array([[[-reach, 0, reach]]], np.float32)}
    outcome = quantize(graph, batch, target.description, activations=activations)
    np.testing.assert_allclose(outcome.run(batch)["y"].ravel(), [0, 0.5, 1], atol=1 / 256)


def test_a_logarithm_of_more_decades_than_codes_hold_is_flagged(activations):
    b = Net()
    graph = b.finish([b.add(ops.Log(), b.real("x", 1, 8), name="decibels")])

    def warnings(low):
        batch = {"x": np.geomspace(low, 1, 8, dtype=np.float32)[None, None]}
        return quantize(graph, batch, activations=activations).remarks.warnings

    assert not warnings(0.01)
    assert "decibels: it takes logarithms of values from 1e-10 to 1" in warnings(1e-10)[0]


def test_a_sigmoid_spelled_with_exp_keeps_its_resolution(activations):
    b = Net()
    x = b.real("x", 1, 32)
    total = b.add(ops.Add(), b.add(ops.Exp(), b.add(ops.Neg(), x)), b.constant(1.0))
    quotients = [b.add(ops.Div(), dividend, total) for dividend in (x, b.constant(1.0))]
    graph = b.finish(quotients)
    check(graph, noise(graph, low=-12, high=12), activations)
