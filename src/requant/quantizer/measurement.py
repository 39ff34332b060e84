"""Measuring a trial as its user will find it: by part, and on samples that it does not rest on."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from requant.data import Samples
from requant.ir import Array, Batch, DType, Graph, Value
from requant.options import Effort
from requant.quantizer.held_out import FEWEST_TO_SPLIT, split_samples
from requant.quantizer.refine.trial import Trial
from requant.quantizer.rules import is_decision
from requant.runtime.base import Runtime
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.measure import (
    CellLayout,
    Errors,
    Moments,
    OutputFigures,
    find_parts,
    part_title,
)
from requant.runtime.observers import merged
from requant.runtime.streams import for_results, real_outputs, streamed

_KEPT_VALUES = 2**23
_SAMPLES, _STEPS = (4, 256), (4, 1024)


@dataclass(frozen=True)
class Measurement:
    """The error against the float model, and how it was found."""

    signature: str | None
    outputs: tuple[OutputFigures, ...]
    samples: int
    runtime: str
    held_out: bool
    """Whether no range or weight rests on those samples."""
    streamed: bool = False
    """Whether they are steps, which each model came to on its own state."""
    plain_sqnrs_db: Mapping[str, float] = field(default_factory=dict)
    """For a stream: of each output as a whole and about zero, which is how signals are quoted."""


@dataclass(frozen=True, eq=False)
class Reading:
    trial: Trial
    """What was measured."""
    measurement: Measurement
    noise: Array
    """For each part, the energy of its error as a share of its variance."""


class Gauge:
    """It measures forms of one float graph. How much each part varies is taken from all samples."""

    def __init__(self, graph: Graph, samples: Samples, threads: int | None) -> None:
        self._threads, self._judged, self._states = threads, dict(_judged(graph)), graph.states
        graph = self.cut(graph)
        self._reference = LiteRTRuntime(graph, self._threads)
        values = sum(value.type.size for value in graph.results.values())
        self._most = int(
            np.clip(_KEPT_VALUES // max(values, 1), *(_STEPS if graph.states else _SAMPLES))
        )

        self._layouts = {
            port: CellLayout.of(y, samples.labels) for port, y in graph.results.items()
        }
        moments = merged(
            (port, Moments.of(layout, batch[port]))
            for batch in self._run(self._reference, samples.spread(self._most))
            for port, layout in self._layouts.items()
        )
        self._parts = {
            port: find_parts(each, moments[port]) for port, each in self._layouts.items()
        }
        listed = [(port, part) for port, parts in self._parts.items() for part in parts]
        self.titles = [part_title(port, part.name) for port, part in listed]
        self.are_quantities = np.array([part.is_quantity for _, part in listed], bool)

        self._is_held_out = len(samples) >= FEWEST_TO_SPLIT
        self.fitting, self.held_out = split_samples(samples) if self._is_held_out else [samples] * 2
        self._use(self.held_out)
        self._throughout = self.on(samples) if self._states else None

    def on(self, samples: Samples) -> Self:
        """The same measure, on other samples."""
        other = copy(self)
        other._use(samples)
        return other

    def cut(self, graph: Graph) -> Graph:
        """A form of the graph, with the tensors that are judged for its outputs."""
        return graph.with_outputs(
            {
                port: graph.by_name[inner] if inner else graph.outputs[port]
                for port, inner in self._judged.items()
            }
        )

    def read(self, trial: Trial, witness: "Gauge | None" = None) -> Reading:
        """Plain ranges rest on all samples, so they are made again without the held-out ones.

        A few samples can be lucky. Where a `witness` finds more noise on its own, that counts.
        """
        problem = trial.problem
        rests_on_all = not trial.codes and problem.options.effort is Effort.MINMAX
        if self._is_held_out and rests_on_all and trial.has_choices:
            trial = Trial(problem.without_held_out())
        graph = self.cut(trial.finished)
        runtime = trial.runtime(graph)
        name = "LiteRT" if isinstance(runtime, LiteRTRuntime) else problem.description.like
        # A stream's errors come in bursts, which its held-out stretches may miss.
        found = {each: each._errors(runtime) for each in (self, self._throughout) if each}
        gauge, errors = max(found.items(), key=lambda pair: self._noise(pair[1]).max(initial=0))
        outputs = tuple(OutputFigures.of(port, self._parts[port], errors[port]) for port in errors)
        count, is_held_out = len(gauge._samples.rows), self._is_held_out and gauge is self
        plain = {port: each.whole.sqnr_db for port, each in errors.items() if self._states}
        measurement = Measurement(
            None, outputs, count, name, is_held_out, bool(self._states), plain
        )
        noise = self._noise(errors)
        if witness:
            noise = np.maximum(noise, self._noise(witness._errors(runtime)))
        return Reading(trial, measurement, noise)

    def noise_of(self, graph: Graph) -> Array:
        """As `Reading.noise`, for a float graph with some roundings in it."""
        return self._noise(self._errors(LiteRTRuntime(self.cut(graph), self._threads)))

    def noise_between(self, expected: Batch, actual: Batch) -> Array:
        """As `Reading.noise`, from the results of two graphs that were `cut`."""
        layouts = self._layouts.items()
        return self._noise(
            {port: Errors.of(x, expected[port], actual[port]) for port, x in layouts}
        )

    def _use(self, samples: Samples) -> None:
        self._samples = samples.spread(self._most)
        self._expected = list(self._run(self._reference, self._samples))

    def _run(self, runtime: Runtime, samples: Samples) -> Iterator[Batch]:
        return real_outputs(for_results(streamed(runtime, self._states)), samples)

    def _errors(self, runtime: Runtime) -> dict[str, Errors]:
        return merged(
            (port, Errors.of(layout, expected[port], actual[port]))
            for expected, actual in zip(
                self._expected, self._run(runtime, self._samples), strict=True
            )
            for port, layout in self._layouts.items()
        )

    def _noise(self, errors: Mapping[str, Errors]) -> Array:
        figures = (part.sqnr_db(errors[port]) for port in errors for part in self._parts[port])
        return np.array([0.0 if each is None else noise_at(each) for each in figures])


def noise_at(sqnr_db: float) -> float:
    return float(10 ** (-max(sqnr_db, -300) / 10))


def sqnr_at(noise: float) -> float:
    return float(-10 * np.log10(max(noise, noise_at(200))))


def _judged(graph: Graph) -> Iterator[tuple[str, str | None]]:
    """Each output; or for one that is a decision, the tensors that it is made from, by name.

    A class number or a detector's sorted list changes by much or not at all, and so tells little.
    """
    seen = set[Value]()
    for port, output in graph.results.items():
        if output.dtype is DType.FOREIGN:
            continue
        grounds = _grounds(output) if is_decision(output) else []
        if not grounds:
            yield port, None
        for value in grounds:
            if value not in seen:
                seen.add(value)
                yield port if len(grounds) == 1 else value.name, value.name


def _grounds(decision: Value) -> list[Value]:
    pending, seen, grounds = [decision], {decision}, []
    while pending:
        value = pending.pop(0)
        if not is_decision(value):
            grounds.append(value)
        elif value.producer:
            new = [x for x in dict.fromkeys(value.producer.inputs) if x.producer and x not in seen]
            seen.update(new)
            pending += new
    return grounds
