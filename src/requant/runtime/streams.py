"""Running a model with state: step after step, each on the state that the last one left."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from requant.data import Samples
from requant.ir import Array, Batch, Graph, State, Value
from requant.lowering import Arithmetic
from requant.runtime.base import Runtime, RuntimeFactory, run_real
from requant.runtime.batches import count_samples, empty_batch, state_record
from requant.runtime.graph import GraphRuntime
from requant.runtime.native import NativeStepper
from requant.runtime.shards import map_shards

_LONGEST_RUN_UP = 1024
"""How many steps come before one that is measured by itself, if its stream has as many."""


class StreamRuntime:
    """The samples of a batch are consecutive steps, and the next batch carries on from them.

    `step` computes one step, with the states for ports. They start afresh at the samples whose
    numbers are in `starts`. Streams that lie in one batch share the threads.
    """

    def __init__(self, step: Runtime, states: Sequence[State], starts: Sequence[int] = ()) -> None:
        self.step, self.states, self.starts = step, states, starts
        self._record = state_record(states, step.inputs)
        initial = np.zeros(1, self._record)
        for state in states:
            initial[state.input] = state.start(step.inputs[state.input])
        self._initial = initial.view(np.uint8)[None]  # bytes are far quicker to copy than records
        fed = {state.input for state in states}
        hidden = {state.output for state in states if state.is_variable}
        self.inputs = {port: x for port, x in step.inputs.items() if port not in fed}
        self.outputs = {port: y for port, y in step.outputs.items() if port not in hidden}
        self._carried = self._initial

    def __reduce__(self) -> tuple[object, ...]:
        return StreamRuntime, (self.step, self.states, self.starts), {"_carried": self._carried}

    def reset(self) -> None:
        self._carried = self._initial

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count, starts = count_samples(batch, self.inputs), self.starts
        inside = starts[bisect_left(starts, first) : bisect_left(starts, first + count)]
        if inside and inside[0] == first:
            self.reset()
        bounds, states = [0, count], self._carried.copy()
        if inside and (later := sorted({start - first for start in inside} - {0})):
            bounds[1:1] = later
            states = np.concatenate([states, *[self._initial] * len(later)])
        run_streams = self._native.run if self._native else self._step_by_step
        results = run_streams(batch, bounds, states, first)
        self._carried = states[-1:]
        return results

    @cached_property
    def _native(self) -> NativeStepper | None:
        return self.step.stepper(self.states) if isinstance(self.step, GraphRuntime) else None

    def _step_by_step(
        self, batch: Batch, bounds: Sequence[int], states: Array, first: int
    ) -> Batch:
        """Like `NativeStepper.run`, for any runtime. The streams take each step together."""
        if bounds[-1] == 1:
            return self._advance(batch, states, first)
        results = empty_batch(self.outputs, bounds[-1])
        rows, ends = np.array(bounds[:-1]), np.array(bounds[1:])
        while len(unfinished := np.flatnonzero(rows < ends)):
            now, carried = rows[unfinished], states[unfinished]
            signals = {port: batch[port][now] for port in self.inputs}
            for port, values in self._advance(signals, carried, first + int(now[0])).items():
                results[port][now] = values
            states[unfinished] = carried
            rows += 1
        return results

    def _advance(self, signals: Batch, states: Array, first: int) -> Batch:
        """One step of some streams, whose states are brought up to date."""
        records = states.view(self._record)[:, 0]
        carried = {state.input: records[state.input].copy() for state in self.states}
        found = self.step.run(signals | carried, first)
        for state in self.states:
            records[state.input] = found[state.output]
        return {port: found[port] for port in self.outputs}


def streamed(step: Runtime, states: Sequence[State], starts: Sequence[int] = ()) -> Runtime:
    return StreamRuntime(step, states, starts) if states else step


def run_stream(graph: Graph, arithmetic: Arithmetic, batch: Batch) -> Batch:
    """The outputs on a batch, which is one stream if the graph has state."""
    return streamed(GraphRuntime(graph, arithmetic), graph.states).run(batch)


def step_of(runtime: Runtime) -> Runtime:
    return runtime.step if isinstance(runtime, StreamRuntime) else runtime


def states_of(runtime: Runtime) -> Sequence[State]:
    return runtime.states if isinstance(runtime, StreamRuntime) else ()


def ports_of(runtime: Runtime) -> Graph:
    """A graph of nothing but a runtime's ports and states."""
    step = step_of(runtime)
    inputs, outputs = (
        {port: Value(port, type) for port, type in side.items()}
        for side in (step.inputs, step.outputs)
    )
    return Graph(inputs, (), outputs, states=tuple(states_of(runtime)))


def for_results(runtime: Runtime) -> Runtime:
    """For measuring: it gives no state, unless the model has nothing else to show."""
    ports = ports_of(runtime)
    hidden = [replace(each, is_variable=each.output not in ports.results) for each in ports.states]
    return streamed(step_of(runtime), hidden)


def over(runtime: Runtime, samples: Samples) -> Runtime:
    """For running all the samples in order: any state starts afresh with each of their streams."""
    return streamed(step_of(runtime), states_of(runtime), samples.stream_starts)


def real_outputs(runtime: Runtime, samples: Samples, size: int | None = None) -> Iterator[Batch]:
    """Those on the samples, some at a time. A model with state gets to each by its own steps."""
    if not isinstance(runtime, StreamRuntime):
        yield from (run_real(runtime, each, samples.input_types) for each in samples.batches(size))
        return
    size, wanted = size or samples.batch_size, np.asarray(samples.indices)
    for stretch in _with_run_ups(samples):
        steps, stream = samples.steps(stretch), over(runtime, samples)
        for start in range(0, len(steps), size):
            some = steps[start : start + size]
            results = run_real(stream, some.read(), steps.input_types, some.indices[0])
            if (are_wanted := np.isin(some.indices, wanted)).any():
                yield {port: values[are_wanted] for port, values in results.items()}


def _with_run_ups(samples: Samples) -> list[range]:
    """Stretches of steps that hold the samples, each with the steps that lead up to it."""
    starts, stretches = samples.stream_starts, list[range]()
    for step in samples.indices:
        begin = max(starts[bisect_right(starts, step) - 1], step - _LONGEST_RUN_UP)
        if stretches and begin <= stretches[-1].stop:
            begin = stretches.pop().start
        stretches.append(range(begin, step + 1))
    return stretches


def with_true_states(samples: Samples, graph: Graph, load: RuntimeFactory) -> Samples:
    """The samples, with what the graph's states hold at each step when it is streamed."""
    if not graph.states:
        return samples
    taps = {f"{state.input}/before": state.input for state in graph.states}
    step = load(graph.with_outputs({tap: graph.inputs[port] for tap, port in taps.items()}))
    runtime = StreamRuntime(step, graph.states, samples.stream_starts)
    shards = map_shards(runtime.run, samples, "Streaming")
    batches = ({port: shard[tap] for tap, port in taps.items()} for shard in shards)
    return samples.with_states({port: step.inputs[port] for port in taps.values()}, batches)
