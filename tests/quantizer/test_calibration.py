import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from requant import ops
from requant.data import open_samples
from requant.formats.tflite import read_tflite
from requant.quantizer.calibration import calibrate
from requant.quantizer.held_out import split_samples
from requant.quantizer.refine.histograms import observe_histograms
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.observers import merged
from requant.runtime.streams import with_true_states
from requant.support.errors import SamplesError
from tests.helpers.quantizing import Net, noise
from tests.helpers.tflite_files import running_total


def doubling(*shape):
    b = Net()
    x = b.real("x", *shape)
    return b.finish([b.add(ops.Add(), x, x, name="y")])


def histograms(graph, samples, threads=None):
    return observe_histograms(graph, graph.by_name, samples, threads)


def ranges(graph, samples, threads):
    found = calibrate(graph, samples, threads=threads)
    return {name: replace(each, fitting=None) for name, each in found.items()}


def test_ranges_and_histograms_are_those_of_the_values():
    graph = doubling(1, 50)
    batch = noise(graph, count=700)
    batch["x"][3, 0, :5] = 0
    samples = open_samples(batch, graph.input_types)
    found, histogram = calibrate(graph, samples)["y"], histograms(graph, samples)["y"]

    values = np.sort(2 * batch["x"].ravel())
    assert (found.low, found.high) == (values[0], values[-1])
    binned = np.sort(np.repeat(histogram.centres, histogram.counts))
    np.testing.assert_allclose(binned, values, rtol=2**-8)


def test_each_tensor_of_a_deep_graph_gets_its_own_range():
    b = Net()
    x = y = b.real("x", 1, 3000)
    sums = [y := b.add(ops.Add(), y, x) for _ in range(300)]
    graph = b.finish([y])
    values = np.random.default_rng(0).integers(-3, 6, (5, 1, 3000)).astype(np.float32)
    samples = open_samples({"x": values}, graph.input_types)
    found, counted = calibrate(graph, samples), histograms(graph, samples)
    for times, value in enumerate([x, *sums], 1):
        assert found[value.name].range == (-3 * times, 5 * times)
        assert sorted(counted[value.name].counts) == sorted(Counter(values.flat).values())


@pytest.mark.parametrize("threads", [1, 3])
def test_one_pass_also_gives_the_ranges_without_the_held_out_samples(threads):
    graph = doubling(1, 2**16)
    values = np.zeros((200, 1, 2**16), np.float32)
    values[:, 0, 0] = np.arange(200)
    samples = open_samples(values, graph.input_types)
    assert samples.batch_size < len(samples)
    fitting, held_out = split_samples(samples)
    values[held_out.indices, 0, 1] = 1000

    found = calibrate(graph, open_samples(values, graph.input_types), threads=threads)["y"]

    assert (found.high, found.fitting.high) == (2000, 2 * max(fitting.indices))


def test_a_state_is_calibrated_on_what_it_holds_in_the_stream(monkeypatch):
    monkeypatch.setattr("requant.runtime.observers._PARTITION_NODES", 1)
    graph = read_tflite(running_total("float32")).graph()
    samples = open_samples(np.float32([[1], [5], [2]]), graph.signals).as_streams()
    samples = with_true_states(samples, graph, LiteRTRuntime)
    assert calibrate(graph, samples, threads=1)["sum"].range == (11, 18)


@pytest.mark.parametrize("summarize", [ranges, histograms])
def test_parts_merge_to_the_whole_on_any_number_of_threads(summarize):
    graph = doubling(1, 50)
    samples = open_samples(noise(graph, count=40), graph.input_types)
    parts = (summarize(graph, each, threads=3) for each in (samples[:7], samples[7:]))
    joined = merged(pair for part in parts for pair in part.items())
    for name, whole in summarize(graph, samples, threads=1).items():
        np.testing.assert_equal(vars(joined[name]), vars(whole))


@pytest.mark.parametrize(("value", "kind"), [(-1, "NaN"), (0, "infinity")])
@pytest.mark.parametrize("threads", [1, 2])
def test_the_first_bad_sample_and_tensor_are_named(value, kind, threads):
    b = Net()
    x = b.add(ops.Neg(), b.real("x", 1, 4))
    graph = b.finish([b.add(ops.Square(), b.add(ops.Log(), x, name="log"))])
    batch = noise(graph, count=3000, low=-2, high=-1)
    batch["x"][[2500, 2900], 0, 1] = -value
    with pytest.raises(SamplesError, match=f"Sample 2500 gives {kind} .* first in log"):
        calibrate(graph, open_samples(batch, graph.input_types), threads=threads)


def test_memory_does_not_grow_with_the_samples():
    graph = doubling(1, 2**19)  # large beside the tables that Python itself resizes

    def peak(count):
        samples = open_samples(noise(graph, count), graph.input_types)
        tracemalloc.start()
        try:
            calibrate(graph, samples, threads=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(60) < 1.2 * peak(12)
