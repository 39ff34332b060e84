"""Whole graphs: partitions on LiteRT between integer ones, ports, threads and bad batches."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from requant.ir import Builder, DType, Model, Quantization, TensorType
from requant.lowering import LITERT_REFERENCE, TFLITE_MICRO, lower
from requant.runtime import litert
from requant.runtime.graph import GraphRuntime
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.partitions import partition
from requant.support.errors import ModelError, SamplesError, UsageError
from requant.support.processes import call_in_child
from requant.targets.tflite.runtimes import LITERT_LIBRARY
from tests.helpers.engines import assert_same, small_network
from tests.helpers.needs import corpus
from tests.helpers.primitive_graphs import random_samples
from tests.helpers.tflite_files import RawFile

CODES = TensorType(DType.INT8, (1, 12), Quantization.per_tensor(0.05, -3))
FLOATS = TensorType(DType.FLOAT32, (1, 12))


def mixed_graph():
    """Two float layers side by side, with a reshape on either side of each border."""
    b = Builder()
    x = b.add(ops.Reshape((3, 4)), b.input("x", CODES))
    real = b.add(ops.Reshape((2, 6)), b.add(ops.Dequantize(), x))
    parts = [b.add(ops.Reshape((6, 2)), b.add(op, real)) for op in (ops.Square(), ops.Abs())]
    codes = [b.add(ops.Quantize(), b.add(ops.Reshape((12,)), each), like=CODES) for each in parts]
    return b.finish([b.add(ops.Add(), *codes)])


def test_float_layers_share_one_partition():
    partitions = partition(lower(mixed_graph(), LITERT_REFERENCE))
    assert [each.is_primitive for each in partitions] == [True, False, True]


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_a_mixed_graph_equals_litert(engine):
    graph = mixed_graph()
    batch = random_samples(graph, 8)
    expected = LITERT_LIBRARY.load(write_tflite(Model((graph,))), graph).run(batch)
    assert_same(GraphRuntime(graph, LITERT_REFERENCE, engine=engine).run(batch), expected)


@pytest.mark.parametrize("type", [CODES, FLOATS])
def test_outputs_may_be_inputs_constants_or_twins(type):
    b = Builder()
    x, seven = b.input("x", type), b.constant([7], DType.INT32)
    y = b.add(ops.Reshape((12,)), b.add(ops.Maximum(), x, x))
    graph = b.finish({"same": x, "seven": seven, "y": y, "twin": y})
    samples = np.arange(36, dtype=type.dtype.numpy).reshape(3, 1, 12)
    flat = samples[:, 0]
    expected = {"same": samples, "seven": np.full((3, 1), 7, np.int32), "y": flat, "twin": flat}
    assert_same(GraphRuntime(graph, TFLITE_MICRO).run({"x": samples}), expected)


def test_one_runtime_serves_many_threads():
    graph = small_network()
    runtime, batches = (
        GraphRuntime(graph, TFLITE_MICRO, threads=2),
        [random_samples(graph, 5, seed) for seed in range(8)],
    )
    expected = list(map(runtime.run, batches))
    with ThreadPoolExecutor(4) as pool:
        for found, alone in zip(pool.map(runtime.run, batches * 10), expected * 10, strict=True):
            assert_same(found, alone)


@pytest.mark.parametrize("load", [LiteRTRuntime, partial(GraphRuntime, arithmetic=TFLITE_MICRO)])
def test_a_runtime_is_made_again_from_its_pickle(load):
    runtime, batch = load(mixed_graph()), random_samples(mixed_graph(), 3)
    expected = runtime.run(batch)
    assert_same(pickle.loads(pickle.dumps(runtime)).run(batch), expected)


def test_samples_need_not_be_dense():
    graph = small_network()
    runtime, x = GraphRuntime(graph, TFLITE_MICRO), random_samples(graph, 6)["x"][::-2, :, ::-1]
    assert_same(runtime.run({"x": x}), runtime.run({"x": x.copy()}))


@pytest.mark.parametrize(
    "batch", [{}, {"x": np.zeros((2, 1, 11), np.int8)}, {"x": np.zeros((2, 1, 12))}]
)
def test_a_batch_that_does_not_fit_is_refused(batch):
    with pytest.raises(SamplesError, match="The input x needs int8"):
        GraphRuntime(mixed_graph(), TFLITE_MICRO).run(batch)


def test_threads_must_be_positive():
    with pytest.raises(UsageError, match="threads"):
        GraphRuntime(mixed_graph(), TFLITE_MICRO, threads=0)


def test_float_graphs_run_without_a_word_on_standard_error(capfd):
    b = Builder()
    graph = b.finish({"y": b.add(ops.Tanh(), b.input("x", FLOATS))})
    x = np.linspace(-2, 2, 60, dtype=np.float32).reshape(5, 1, 12)
    assert_allclose(LiteRTRuntime(graph, threads=2).run({"x": x})["y"], np.tanh(x), atol=1e-6)
    assert capfd.readouterr().err == ""


def cumulative_sum():
    f = RawFile()
    return f.finish(f.apply("CUMSUM", [f.input([1]), f.constant(0)], [1]))


def test_a_layer_that_crashes_litert_is_named(monkeypatch):
    monkeypatch.setattr(litert, "call_in_child", lambda *_: call_in_child(os.abort))
    runtime = LiteRTRuntime(read_tflite(cumulative_sum()).graph())
    with pytest.raises(ModelError, match=r"(?s)cannot execute .*CUMSUM.*Abort.*--outputs"):
        runtime.run({"x": np.float32([[1]])})


def test_a_layer_that_litert_lacks_is_named():
    data = corpus("models/mp_selfie_segmentation.tflite").read_bytes()
    graph = read_tflite(data.replace(b"2DTransposeBias", b"2DUnheardOfKind")).graph()
    batch = {port: np.zeros((1, *x.shape), np.float32) for port, x in graph.inputs.items()}
    with pytest.raises(ModelError, match=r"(?s)cannot execute .*UnheardOfKind.*--outputs"):
        LiteRTRuntime(graph).run(batch)
