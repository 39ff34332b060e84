"""The accuracy floor: ports and layers widen until the model is useful, or it is refused.

Refinement is dear, so the search runs on estimates: the noise of each rounding, alone in the float
graph. Only what they choose is refined and measured.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from requant.data import Samples
from requant.ir import Array, DType, Graph, Node
from requant.options import Effort, QuantizeOptions
from requant.passes.states import feedback_tensors
from requant.quantizer.concatenations import has_unlike_outputs
from requant.quantizer.costs import count_macs, work
from requant.quantizer.measurement import Gauge, Measurement, Reading, noise_at, sqnr_at
from requant.quantizer.problem import Problem
from requant.quantizer.recipe import Entries
from requant.quantizer.recipe.matching import follow_entries
from requant.quantizer.refine.trial import Refined, Trial
from requant.quantizer.residual_stream import find_residual_stream
from requant.quantizer.rules import layer_name
from requant.quantizer.sensitivity import (
    NoiseSource,
    activation_sources,
    in_runs,
    measure_in_runs,
    measure_noises,
    some_for,
    weight_sources,
    with_only,
)
from requant.quantizer.widening import (
    WIDE_TYPES,
    Steps,
    Widening,
    WideType,
    having,
    type_of,
    with_entries,
)
from requant.solver import Range, Salience
from requant.support.diagnostics import note
from requant.support.errors import ModelError
from requant.support.wording import abbreviated, counted, some

FLOOR_DB = 10.0
PORT_DB = 25.0
STATE_DB = 32.0
"""More than for other ports: a state also sums up the slight bias of each kernel's rounding."""

_STREAM_DB = 30.0
"""A residual stream widens if its own roundings would leave less, as it holds little work."""
_EDGE_DB = PORT_DB + 3
"""Next to a widened port, the roundings together leave this, as those further in add to them."""
_CHANCE_DB = 12.0
"""What other samples may lose against one held-out one. Against more, it falls with their root."""
_FEEDBACK_DB = STATE_DB + 10
"""Next to a widened state, each of the many roundings on its way to the next step leaves this."""
_MARGINS_DB = (1.0, 4.0, math.inf)
"""How far each try allows for the estimates to be wrong. The last takes every step there is."""
_MOST_FITTING_GAIN = 2
"""Estimates leave out fitted weights, which are trusted to divide the noise by this at most."""


def widens(options: QuantizeOptions) -> bool:
    """Who names the activations' type or asks for plain ranges gets just that, and a verdict."""
    return options.min_sqnr is not None or not _is_plain(options)


def _is_plain(options: QuantizeOptions) -> bool:
    return options.names("activations") or options.effort is Effort.MINMAX


class Outcome(NamedTuple):
    widening: Widening
    refined: Refined
    measurement: Measurement


def hold_to_floor(
    problem: Problem, samples: Samples, demanded: Entries, attempt: Callable[[Entries], Refined]
) -> Outcome:
    """The least widening that will do, and what `attempt` makes of it."""
    return _Search(problem, samples, demanded, attempt).run()


class _Search:
    def __init__(
        self,
        problem: Problem,
        samples: Samples,
        demanded: Entries,
        attempt: Callable[[Entries], Refined],
    ) -> None:
        self._options, self._demanded = problem.options, demanded
        self._gauge = gauge = Gauge(problem.graph, samples, problem.options.threads)
        self._plain = Trial(follow_entries(problem, demanded))
        self._steps = Steps(self._plain.problem, demanded)
        self._attempt = lru_cache(maxsize=2)(attempt)
        asked = problem.options.min_sqnr
        witness = gauge.on(gauge.fitting) if asked else None
        self._read = lru_cache(maxsize=2)(
            lambda entries: gauge.read(self._attempt(entries).trial, witness)
        )
        self._goal = FLOOR_DB if asked is None else asked
        self._counts = (gauge.are_quantities | (asked is not None)) & (self._goal > 0)
        """Which parts are held to the goal."""
        self._reasons: list[str] = []
        self._feedback = feedback_tensors(problem.graph)

    def run(self) -> Outcome:
        stream = outputs = Widening()
        if not _is_plain(self._options):
            stream, outputs = self._widen_residual_stream(), self._widen_outputs()
        certain = stream | outputs
        first = self._read(certain.entries)
        widening = self._widen(certain, outputs, first) if widens(self._options) else certain
        reading, refined = self._read(widening.entries), self._attempt(widening.entries)
        if self._is_short(reading) and widens(self._options):
            raise self._refusal(reading)
        if self._is_short(reading):
            flag = "--effort minmax" if self._options.effort is Effort.MINMAX else "--activations"
            note(
                f"{self._worst(reading.noise * self._counts)}, which is too little to be of use. "
                f"Under {flag} nothing is widened; add --min-sqnr {FLOOR_DB:g} to allow it."
            )
        if widening:
            account = _account(widening, self._plain if certain else first.trial, refined.trial)
            note("\n".join([*self._reasons, *account]))
        if self._options.min_sqnr is not None and self._counts.any():
            note(f"--min-sqnr {self._goal:g} is met with {sqnr_at(reading.noise.max()):.1f} dB.")
        return Outcome(widening, refined, reading.measurement)

    def _widen(self, certain: Widening, outputs: Widening, reading: Reading) -> Widening:
        ports = outputs
        needed = STATE_DB if self._feedback else PORT_DB
        is_coarse = outputs or reading.noise.max(initial=0) > noise_at(needed)
        if not _is_plain(self._options) and is_coarse:
            ports = self._widen_ports(reading.trial, outputs)
        widening = certain | ports
        if ports != outputs:
            reading = self._gauge.read(self._estimate(reading.trial, ports))
            if not self._is_short(reading):
                reading = self._read(widening.entries)
        if self._is_short(reading):
            worst = self._worst(reading.noise * self._counts, "would keep")
            self._reasons.append(f"{worst} with no wider layers, and needs {self._goal:g}.")
        for dtype in self._steps.ladder:
            if self._is_short(reading):
                widening, reading = self._widen_layers(widening, reading, dtype)
        return widening

    def _is_short(self, reading: Reading) -> bool:
        return bool((reading.noise[self._counts] > noise_at(self._goal)).any())

    def _worst(self, noise: Array, verb: str = "keeps") -> str:
        title = self._gauge.titles[int(noise.argmax())]
        return f"The output {title} {verb} {sqnr_at(noise.max()):.1f} dB"

    def _estimate(self, trial: Trial, widening: Widening) -> Trial:
        """A refined trial with wider types, but for its fitted weights and those layers' ranges."""
        problem = with_entries(trial.problem, widening.entries, self._gauge.fitting)
        wide = [node for node in problem.graph.nodes if layer_name(node) in widening.layers]
        touched = {value.name for node in wide for value in node.inputs + node.outputs}
        stale = {
            id(fact)
            for fact in problem.facts
            if isinstance(fact, Range)
            and fact.salience is Salience.PROPOSED
            and fact.anchor.tensor in touched
        }
        return Trial(replace(problem, facts=tuple(f for f in problem.facts if id(f) not in stale)))

    def _widen_residual_stream(self) -> Widening:
        """As a whole, since each of its many roundings hides what widening another would gain."""
        problem, gauge = self._plain.problem, self._gauge
        stream = find_residual_stream(problem.graph)
        if not stream or not self._steps.ladder:
            return Widening()
        inside = [s for s in activation_sources(self._plain) if set(s.layers).issubset(stream)]
        if not inside or any(source.is_prescribed for source in inside):
            return Widening()
        probe = gauge.on(some_for(problem.graph, gauge.fitting))
        noise = probe.noise_of(with_only(reduce(or_, inside), problem.graph))
        if (noise <= noise_at(_STREAM_DB)).all():
            return Widening()
        if widening := self._steps.taking(problem, stream, self._steps.ladder[0]):
            lost = self._worst(noise, "would keep")
            self._reasons.append(f"{lost} with nothing but its residual stream in int8.")
        return widening

    def _widen_outputs(self) -> Widening:
        """Those that are too narrow at plain ranges. Refinement clips no output, so cannot help."""
        graph, widening = self._plain.problem.graph, Widening()
        if graph.states:
            return widening
        results = {value.name for value in graph.results.values()}
        sources = [s for s in activation_sources(self._plain) if not results.isdisjoint(s.tensors)]
        for source in sources:
            noise = self._noise_near_ports(source, graph)
            step = noise.max() > noise_at(PORT_DB) and self._steps.cheapest(self._plain, source)
            if step:
                self._blame(self._plain, source, noise)
                widening |= step
        return widening

    def _widen_ports(self, start: Trial, widening: Widening) -> Widening:
        """From each port that is too narrow inwards, for as long as roundings are too coarse."""
        known: dict[Hashable, Array] = {}

        def noise_of(source: NoiseSource) -> Array:
            if source.key not in known:
                known[source.key] = self._noise_near_ports(source, start.problem.graph)
            return known[source.key]

        trial = start
        while step := self._next_at_the_edge(trial, widening, noise_of):
            widening |= step
            trial = self._estimate(start, widening)
        return widening

    def _noise_near_ports(self, source: NoiseSource, graph: Graph) -> Array:
        is_output = any(value.name in source.tensors for value in graph.results.values())
        noise = self._probe.noise_of(with_only(source, graph, clips=False))
        return np.asarray(noise * (self._gauge.are_quantities | is_output))

    @cached_property
    def _probe(self) -> Gauge:
        graph, gauge = self._plain.problem.graph, self._gauge
        # The steps of a stream are quicker to reach where they lie together.
        return gauge.on(some_for(graph, gauge.held_out if graph.states else gauge.fitting))

    def _blame(self, trial: Trial, source: NoiseSource, noise: Array) -> None:
        lost = self._worst(noise, "would keep")
        self._reasons.append(f"{lost} with nothing but {_place(trial, source)}.")

    def _next_at_the_edge(
        self, trial: Trial, widening: Widening, noise_of: Callable[[NoiseSource], Array]
    ) -> Widening | None:
        def borders(source: NoiseSource) -> bool:
            return any(layer_name(node) in widening.layers for node in source.layers)

        sources = [*activation_sources(trial), *weight_sources(trial)]
        edge = [
            s for s in sources if borders(s) or not self._steps.ports.keys().isdisjoint(s.tensors)
        ]
        together = sum((noise_of(s) for s in edge if borders(s)), np.zeros(len(self._counts)))
        strained = together > noise_at(_EDGE_DB)
        for source in sorted(edge, key=lambda each: -noise_of(each).max()):
            noise = noise_of(source)
            needed = PORT_DB
            if not self._feedback.isdisjoint(source.tensors):
                needed = _FEEDBACK_DB if borders(source) else STATE_DB
            if noise.max() > noise_at(needed):
                step = self._steps.cheapest(trial, source)
            elif borders(source) and (strained & (noise > together / 4)).any():
                step = self._steps.removing(trial, source, self._steps.ladder[0])
            else:
                continue
            if step and widening | step != widening:
                if not borders(source):
                    self._blame(trial, source, noise)
                return step
        return None

    def _widen_layers(
        self, widening: Widening, reading: Reading, dtype: WideType
    ) -> tuple[Widening, Reading]:
        """It takes the steps that pay best, until the estimates promise the goal."""
        trial = reading.trial
        offered = [
            (source, step)
            for source in (*weight_sources(trial), *activation_sources(trial))
            if (step := self._steps.removing(trial, source, dtype))
        ]
        if not offered:
            return widening, reading

        def measure(runs: Sequence[Sequence[tuple[NoiseSource, Widening]]]) -> Array:
            sources = [reduce(or_, (source for source, _ in run)) for run in runs]
            return np.asarray(np.minimum(self._measure(trial, sources), 1) * self._counts)

        runs, noises = measure_in_runs(offered, measure)
        steps = [reduce(or_, (step for _, step in run)) for run in runs]
        order = list(self._steps.in_order(trial, steps, noises.sum(axis=1)))
        # By the number of steps taken, the noise of the roundings that are left.
        left = np.cumsum([np.zeros_like(noises[0]), *noises[order[::-1]]], axis=0)[::-1]

        reserve = _CHANCE_DB / math.sqrt(reading.measurement.samples)
        taken, allowed = 0, noise_at(self._goal + reserve)
        for margin in _MARGINS_DB:
            measured = reading.noise * self._counts
            unexplained = np.maximum(measured - left[taken], 0)
            trust = np.clip(measured / np.maximum(left[taken], 1e-30), 1 / _MOST_FITTING_GAIN, 1)
            # What the estimates do not explain stays or, if that leaves no hope, goes with them.
            stays = np.where(unexplained < allowed / 2, unexplained, 0)
            trust = trust + (unexplained - stays) / np.maximum(left[taken], 1e-30)
            promising = (trust * left < (allowed - stays) * noise_at(margin)).all(axis=1)
            taken = next((n for n in range(taken + 1, len(order)) if promising[n]), len(order))
            wider = reduce(or_, (steps[index] for index in order[:taken]), widening)
            reading = self._read(wider.entries)
            if (reading.noise[self._counts] <= allowed).all() or taken == len(order):
                break
        return wider, reading

    def _measure(self, trial: Trial, sources: Sequence[NoiseSource]) -> Array:
        graph = trial.problem.graph
        probe = self._gauge.on(some_for(graph, self._gauge.held_out))
        return np.array(measure_noises(graph, sources, probe.noise_of))

    def _refusal(self, reading: Reading) -> ModelError:
        trial, noise = reading.trial, reading.noise * self._counts
        asked = self._options.min_sqnr
        goal = f"The floor of {FLOOR_DB:g} dB" if asked is None else f"--min-sqnr {asked:g}"
        lines = [
            f"{goal} is out of reach on {trial.problem.description.name}, with all as wide as it "
            f"may be. {self._worst(noise)}."
        ]
        runs = in_runs([*weight_sources(trial), *activation_sources(trial)])
        sources = [reduce(or_, run) for run in runs]
        worst = None
        if sources:
            worst = sources[int(self._measure(trial, sources)[:, noise.argmax()].argmax())]
            lines.append(f"The most is lost with {_place(trial, worst)}.")
        lesser = "Ask for less" if asked else "Pass --min-sqnr 0 to take the model anyway"
        cures = (f"  {cure}." for cure in (*self._cures(trial, worst), lesser))
        return ModelError("\n".join([*lines, "What you can do:", *cures]))

    def _cures(self, trial: Trial, worst: NoiseSource | None) -> Iterator[str]:
        problem, options = trial.problem, self._options
        graph, tensors = problem.graph, worst.tensors.keys() if worst else set()
        sides = (
            ("--input-type", options.input_type, graph.inputs),
            ("--output-type", options.output_type, graph.outputs),
        )
        flags = [
            flag
            for flag, dtype, ports in sides
            if dtype and not dtype.is_float and any(x.name in tensors for x in ports.values())
        ]
        if options.min_sqnr is None and options.names("weights"):
            flags.append("--weights")
        has_float = not any(
            problem.description.limits.declines(n, DType.FLOAT32) for n in graph.nodes
        )
        if options.integer_only and has_float:
            flags.append("--integer-only")
        if flags:
            yield f"Leave out {' and '.join(flags)}"
        if self._demanded:
            yield "Leave more to requant in the recipe"
        if not options.split_outputs and has_unlike_outputs(problem):
            yield "Pass --split-outputs to give each part its own scale"
        if not has_float:
            yield "Choose a target that has float, or bring the values to like ranges in the model"


def _place(trial: Trial, source: NoiseSource) -> str:
    """Such as "the input x in int8"."""
    if source.weights:
        return f"the weights of {some(node.layer for node in source.weights)} in int{source.bits}"
    ports = _ports(trial.problem.graph, tuple(source.tensors))
    return f"{some(ports or source.tensors)} in int{source.bits}"


def _ports(graph: Graph, tensors: Sequence[str]) -> list[str]:
    sides = (("input", graph.inputs), ("output", graph.outputs))
    return [
        f"the {side} {p}" for side, ports in sides for p, x in ports.items() if x.name in tensors
    ]


def _account(widening: Widening, before: Trial, after: Trial) -> Iterator[str]:
    graph, costs = after.problem.graph, after.problem.description.costs

    def layers(names: Sequence[str]) -> list[str]:
        own = dict.fromkeys(n.layer for n in before.problem.graph.nodes if layer_name(n) in names)
        return [f"{counted(len(own), 'layer')} ({some(own)})"] if own else []

    # Refinement may have added operators elsewhere, which widening is not to blame for.
    changed = {*widening.layers, *widening.int8_weights}
    wide = {node.layer for node in before.problem.graph.nodes if layer_name(node) in changed}

    def time(trial: Trial, nodes: Iterable[Node]) -> float:
        return sum(work(node) * costs[type_of(trial, node)] for node in nodes)

    def wide_time(trial: Trial) -> float:
        return time(trial, (node for node in trial.problem.graph.nodes if node.layer in wide))

    def size(trial: Trial) -> int:
        read = {x for node in trial.integer.nodes if node.layer in wide for x in node.inputs}
        return sum(value.type.nbytes for value in read if value.is_constant)

    def port_types(trial: Trial) -> dict[str, DType]:
        sides = (("input", trial.finished.inputs), ("output", trial.finished.outputs))
        return {f"the {side} {port}": x.dtype for side, own in sides for port, x in own.items()}

    for entry in widening.entries:
        if entry.weights:
            yield f"Widened to int8 weights: {', '.join(layers(entry.match))}."
    old, new = port_types(before), port_types(after)
    for dtype in WIDE_TYPES:
        ports = [port for port in new if old[port] is not new[port] is dtype]
        if widened := ports + layers(having(widening.layers, dtype)):
            yield f"Widened to {dtype}: {', '.join(widened)}."
    macs = sum(map(count_macs, graph.nodes))
    narrow = sum(count_macs(node) for node in graph.nodes if type_of(after, node).bits == 8)
    share = f" {narrow / macs:.0%} of the multiply-adds stay in 8 bits." if macs else ""
    rise = (wide_time(after) - wide_time(before)) / max(time(before, before.problem.graph.nodes), 1)
    yield (
        f"That takes roughly {1 + rise:.1f} times as long, and "
        f"{abbreviated(max(size(after) - size(before), 0), 'B')} more of constants.{share}"
    )
