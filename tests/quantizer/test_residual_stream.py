"""Normalized networks: a wide stream, products in 8 bits, and smoothing between them."""

from functools import cache

import numpy as np
import pytest

import requant
from requant import ops
from requant.ir import DType, Model, TensorType
from requant.lowering import why_not_xnnpack
from requant.options import Effort
from requant.quantizer.residual_stream import find_residual_stream
from requant.targets.ethos_u import ETHOS_U
from requant.targets.tflite import LITERT, MICRO
from tests.helpers.quantizing import Net, meaning, noise, quantize, sqnr_db

WIDTH = 32
TARGETS = {"litert": LITERT, "micro": MICRO}


def norm(n, x, gains=1.0, *, centred=True, name=None):
    mean = ops.Mean((2,), keep_dims=True)
    if centred:
        x = n.add(ops.Sub(), x, n.add(mean, x))
    variance = n.add(ops.Add(), n.add(mean, n.add(ops.Mul(), x, x)), n.constant(1e-6))
    x = n.add(ops.Mul(), x, n.add(ops.Rsqrt(), variance))
    return n.add(ops.Mul(), x, n.constant(gains * n.rng.uniform(0.8, 1.2, WIDTH)), name=name)


def dense(n, x, channels, name, heed=1.0):
    weights = n.rng.standard_normal((channels, x.shape[-1])) * heed / np.sqrt(x.shape[-1])
    op = ops.FullyConnected(keep_dims=True)
    return n.add(op, x, n.constant(weights), n.normal(channels, gain=0.3), name=name)


def transformer(tokens=8, *, centred=True, words=None):
    """One block. Its stream has a massive channel, and its norms have loud ones."""
    n = Net()
    if words:
        ids = n.input("x", TensorType(DType.INT32, (1, tokens)))
        x = n.add(ops.Gather(0), n.normal(words, WIDTH), ids, name="embedding")
    else:
        x = dense(n, n.real("x", 1, tokens, 8), WIDTH, "embedding")
    x = n.add(ops.Add(), x, n.constant(np.eye(WIDTH)[0] * 60), name="positioned")
    gains = np.where(np.arange(WIDTH) == 0, 20.0, 10.0)
    heed = np.where(np.arange(WIDTH) == 0, 0.005, 1.0)

    h = norm(n, x, gains, centred=centred)
    q, k, v = (dense(n, h, WIDTH, name, heed) for name in "qkv")
    scores = n.add(ops.BatchMatMul(transpose_b=True), q, k, name="scores")
    scores = n.add(ops.Mul(), scores, n.constant(WIDTH**-0.5))
    mixed = n.add(ops.BatchMatMul(), n.add(ops.Softmax(), scores, name="p"), v, name="mixed")
    x = n.add(ops.Add(), x, dense(n, mixed, WIDTH, "projected"), name="sum")

    h = dense(n, norm(n, x, gains, centred=centred), 2 * WIDTH, "expanded", heed)
    h = dense(n, n.add(ops.Gelu(), h, name="curved"), WIDTH, "contracted")
    h = norm(n, n.add(ops.Add(), x, h), gains, centred=centred, name="normed")
    return n.finish({"y": dense(n, h, 8, "y", heed)})


def samples(graph, seed=0):
    loudness = np.random.default_rng(seed).uniform(0.5, 2, (32, 1, 1, 1)).astype(np.float32)
    return {"x": loudness * noise(graph, seed=seed)["x"]}


@cache
def quantized(target="litert", *, centred=True, **options):
    graph, description = transformer(centred=centred), TARGETS[target].description
    return graph, quantize(graph, samples(graph), description, effort=Effort.DEFAULT, **options)


def test_the_stream_is_what_lies_between_the_products():
    names = {node.output.name for node in find_residual_stream(transformer())}
    assert names >= {"positioned", "sum", "p", "mixed", "curved"}
    assert names.isdisjoint({"embedding", "q", "scores", "projected", "expanded", "y"})


def test_attention_that_is_much_of_the_work_stays_out_of_it():
    names = {node.output.name for node in find_residual_stream(transformer(tokens=64))}
    assert "p" in names
    assert "mixed" not in names


def test_sums_that_no_norm_reads_belong_to_it_too():
    n = Net()
    x = n.real("x", 1, 8, WIDTH)
    h = dense(n, norm(n, dense(n, x, WIDTH, "spatial")), WIDTH, "expanded")
    y = n.add(ops.Add(), x, dense(n, n.add(ops.Gelu(), h), WIDTH, "contracted"))
    assert y.producer in find_residual_stream(n.finish([y]))


def test_a_network_without_norms_has_no_stream():
    n = Net()
    x = n.real("x", 1, 4, 4)
    y = n.add(ops.BatchMatMul(), n.add(ops.Softmax(), x), n.add(ops.Gelu(), x))
    assert find_residual_stream(n.finish([y])) == []


@pytest.mark.parametrize("centred", [True, False])
def test_on_litert_the_stream_is_float_and_all_stays_in_xnnpack(centred):
    graph, outcome = quantized(centred=centred)
    assert outcome["sum"].dtype is DType.FLOAT32
    assert {outcome[name].dtype for name in ("q", "scores", "expanded", "y")} == {DType.INT8}
    assert not outcome.remarks.warnings
    assert not any("as asked" in note for note in outcome.remarks.notes)
    assert not any(map(why_not_xnnpack, outcome.graph.nodes))
    assert outcome.sqnr(graph, samples(graph, seed=1)) > 28


@pytest.mark.parametrize(("target", "options"), [("litert", {"integer_only": True}), ("micro", {})])
def test_without_float_it_is_int16(target, options):
    graph, outcome = quantized(target, **options)
    assert outcome.is_wholly_integer
    assert (outcome["sum"].dtype, outcome["expanded"].dtype) == (DType.INT16, DType.INT8)
    assert outcome.sqnr(graph, samples(graph, seed=1)) > 26
    narrow = outcome["expanded"].producer.input
    seen = outcome.quantized.problems[0].statistics[narrow.producer.input.name].range
    assert 255 * narrow.scale == pytest.approx(seen.width)


def test_what_an_npu_takes_only_in_int8_stays_so():
    graph = transformer()
    few = {"x": samples(graph)["x"][:4]}
    outcome = quantize(graph, few, ETHOS_U.description, effort=Effort.DEFAULT, min_sqnr=0)
    assert (outcome["sum"].dtype, outcome["mixed"].dtype) == (DType.INT16, DType.INT8)


def test_named_activations_stay_as_they_are():
    graph, outcome = quantized(activations=DType.INT8, given=frozenset({"activations"}))
    assert outcome["sum"].dtype is DType.INT8
    batch = samples(graph, seed=1)
    assert outcome.sqnr(graph, batch) < quantized(centred=True)[1].sqnr(graph, batch) - 5


def test_smoothing_keeps_the_meaning_and_evens_the_channels():
    graph, outcome = quantized(centred=True)
    smoothed, batch = outcome.quantized.problems[0].graph, samples(graph)
    assert sqnr_db(meaning(graph, batch)["y"], meaning(smoothed, batch)["y"]) > 80

    def spread(each):
        entry = each.with_outputs({"entry": each.by_name["q"].producer.input})
        peaks = np.abs(meaning(entry, batch)["entry"]).max((0, 1, 2))
        return peaks.max() / np.median(peaks)

    assert spread(smoothed) < spread(graph) / 8


def test_compare_sees_through_smoothing():
    whole = transformer()
    graph = whole.with_outputs({"y": whole.by_name["normed"]})
    outcome = quantize(graph, samples(graph), effort=Effort.DEFAULT)
    assert "contracted/smoothed" in outcome.graph.by_name
    layers = requant.compare(Model((graph,)), outcome.quantized.model, samples(graph)).layers
    assert min(each.own_sqnr_db for each in layers if each.own_sqnr_db is not None) > 25


def test_a_stream_that_8_bits_serve_stays_in_them():
    n = Net()
    graph = n.finish([dense(n, norm(n, n.real("x", 1, 8, WIDTH)), 8, "y")])
    outcome = quantize(graph, noise(graph), effort=Effort.DEFAULT)
    assert outcome.is_wholly_integer


def test_a_table_of_embeddings_does_not_widen_with_the_stream():
    graph = transformer(words=50)
    batch = {"x": np.random.default_rng(0).integers(0, 50, (32, 1, 8), np.int32)}
    outcome = quantize(graph, batch, effort=Effort.DEFAULT)
    assert outcome["positioned"].dtype is DType.FLOAT32
    assert outcome["embedding"].producer.input.dtype is DType.INT8


def test_the_second_factor_of_a_product_is_centred_for_xnnpack_alone():
    n = Net()
    graph = n.finish([n.add(ops.BatchMatMul(), n.real("a", 1, 4, 4), n.real("b", 1, 4, 4))])
    batch = noise(graph, low=-1.0, high=3.0)
    on_litert, on_micro = (quantize(graph, batch, each.description) for each in (LITERT, MICRO))
    assert on_litert["b"].zero_point == 0
    assert on_litert["b"].scale == pytest.approx(batch["b"].max() / 127)
    assert on_litert["a"].zero_point == on_micro["b"].zero_point == -64
