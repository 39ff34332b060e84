import gc
from collections import Counter
from dataclasses import replace

import pytest
from numpy.testing import assert_allclose

from requant.data import open_samples
from requant.ir import DType
from requant.options import Effort
from requant.quantizer.refine import observations
from requant.quantizer.refine.equalization import equalize
from requant.quantizer.refine.histograms import observe_histograms
from requant.quantizer.refine.observations import Observations
from requant.quantizer.refine.smoothing import smooth
from requant.quantizer.refine.trial import RefinementContext, Trial
from requant.quantizer.residual_stream import find_residual_stream
from requant.quantizer.rules import LayerTypes, layer_name
from requant.runtime.reductions import BitCounter
from tests.helpers.nets import pictures, separable
from tests.helpers.quantizing import quantize
from tests.quantizer.test_residual_stream import samples, transformer

IN_FLOAT = LayerTypes(DType.FLOAT32)


@pytest.fixture
def passes(monkeypatch):
    """How often channels were observed, for each graph and set of samples."""
    counts, observe = Counter(), observations._observe

    def counting(problem, samples):
        counts[problem.graph, id(samples)] += 1
        return observe(problem, samples)

    monkeypatch.setattr(observations, "_observe", counting)
    return counts


def test_refinement_observes_the_samples_and_their_mixtures_once(passes):
    graph, named = separable(100), frozenset({"activations"})
    outcome = quantize(graph, pictures(graph), effort=Effort.DEFAULT, given=named)
    assert "Kept: equalization" in outcome.remarks.notes[-1]
    assert list(passes.values()) == [1, 1]


@pytest.mark.parametrize("method", [equalize, smooth])
def test_scaled_channels_are_as_a_new_pass_would_find_them(passes, method):
    graph = transformer() if method is smooth else separable(100)
    batch = samples(graph) if method is smooth else pictures(graph)
    (problem,) = quantize(graph, batch).quantized.problems
    wide = dict.fromkeys(map(layer_name, find_residual_stream(problem.graph)), IN_FLOAT)
    seen = Observations(open_samples(batch, graph.input_types))
    context = RefinementContext(seen, problem.options, frozenset())

    scaled = method(Trial(replace(problem, types=wide)), context).problem

    derived = seen.with_mixtures(scaled)
    assert passes.total() == 2
    fresh = Observations(seen.samples)
    for name, observed in fresh.with_mixtures(scaled).items():
        for figure in ("low", "high", "steadiness"):
            assert_allclose(getattr(derived[name], figure), getattr(observed, figure), 1e-3, 1e-4)
        highest = fresh.channels(scaled)[name].high.max()
        assert scaled.statistics[name].high == pytest.approx(highest, 1e-3, 1e-4)


def test_the_tables_of_a_histogram_do_not_wait_for_the_garbage_collector():
    graph = separable()
    gc.collect()
    gc.disable()
    try:
        observe_histograms(graph, ["mix"], open_samples(pictures(graph), graph.input_types), 1)
        assert not any(type(each) is BitCounter for each in gc.get_objects())
    finally:
        gc.enable()
