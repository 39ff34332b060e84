"""What the samples show of each form that refinement gives the float graph.

Passes over the samples take most of its time, so none is made twice, and none for a graph whose
channels were only scaled.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from requant.data import Samples
from requant.ir import Array, Graph
from requant.quantizer.calibration import TensorStatistics
from requant.quantizer.domains import guarded
from requant.quantizer.problem import Problem
from requant.quantizer.refine.channel_statistics import Channels, observe_channels
from requant.quantizer.refine.channels import scale_channels
from requant.quantizer.refine.coverage import mix
from requant.quantizer.refine.histograms import Histogram, observe_histograms

Multiples = Mapping[str, tuple[str, Array]]
"""By name, tensors that are another times a gain for each channel."""


class Observations:
    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self._channels: dict[Graph, Channels] = {}
        self._with_mixtures: dict[Graph, Channels] = {}
        self._histograms: dict[Graph, dict[str, Histogram]] = {}

    @cached_property
    def mixtures(self) -> Samples:
        """Of the samples. They stand for inputs of other kinds."""
        return mix(self.samples)

    def channels(self, problem: Problem) -> Channels:
        if problem.graph not in self._channels:
            self._channels[problem.graph] = _observe(problem, self.samples)
        return self._channels[problem.graph]

    def with_mixtures(self, problem: Problem) -> Channels:
        """The channels, over the samples and their mixtures."""
        if problem.graph not in self._with_mixtures:
            own, mixed = self.channels(problem), _observe(problem, self.mixtures)
            self._with_mixtures[problem.graph] = {k: x.merge(mixed[k]) for k, x in own.items()}
        return self._with_mixtures[problem.graph]

    def ranges(self, problem: Problem) -> Problem:
        """The problem, with the extremes of these samples for its statistics."""
        seen = {
            name: TensorStatistics(float(each.low.min()), float(each.high.max()))
            for name, each in self.channels(problem).items()
        }
        return replace(problem, statistics={**problem.statistics, **seen})

    def histograms(self, problem: Problem, tensors: Iterable[str]) -> Mapping[str, Histogram]:
        """Of at least these tensors."""
        known = self._histograms.setdefault(problem.graph, {})
        if missing := [name for name in tensors if name not in known]:
            threads = problem.options.threads
            known |= observe_histograms(guarded(problem), missing, self.samples, threads)
        return known

    def scaled(self, problem: Problem, gains: Mapping[str, Array]) -> Problem:
        """The problem in which the named tensors' channels are `gains` times as large."""
        graph = scale_channels(problem.graph, gains)
        return self.rescaled(problem, graph, {name: (name, each) for name, each in gains.items()})

    def rescaled(self, problem: Problem, graph: Graph, multiples: Multiples) -> Problem:
        """The problem with `graph`, whose tensors are as in its own, but for the `multiples`."""
        for known in (self._channels, self._with_mixtures):
            if seen := known.get(problem.graph):
                new = {name: seen[old].scaled(gains) for name, (old, gains) in multiples.items()}
                known[graph] = {**seen, **new}
        return self.ranges(replace(problem, graph=graph))


def _observe(problem: Problem, samples: Samples) -> Channels:
    return observe_channels(guarded(problem), samples, problem.options.threads)
