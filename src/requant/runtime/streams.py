"""Running a model with state: step after step, each on the state that the last one left."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from requant.data import Samples
from requant.ir import Array, Batch, Graph, State, Value
from requant.lowering import Arithmetic
from requant.runtime.base import Runtime, RuntimeFactory, run_real
from requant.runtime.batches import count_samples, empty_batch
from requant.runtime.graph import GraphRuntime
from requant.runtime.shards import map_shards

_LONGEST_RUN_UP = 1024
"""How many steps come before one that is measured by itself, if its stream has as many."""


class StreamRuntime:
    """The samples of a batch are consecutive steps, and the next batch carries on from them.

    `step` computes one step, with the states for ports. They start afresh at the samples whose
    numbers are in `starts`. Streams that lie in one batch advance together, and so share threads.
    """

    def __init__(self, step: Runtime, states: Sequence[State], starts: Sequence[int] = ()) -> None:
        self.step, self.states, self.starts = step, states, starts
        self._initial = {s.input: s.start(step.inputs[s.input])[None] for s in states}
        hidden = {state.output for state in states if state.is_variable}
        self.inputs = {port: x for port, x in step.inputs.items() if port not in self._initial}
        self.outputs = {port: y for port, y in step.outputs.items() if port not in hidden}
        self._carried = self._initial

    def reset(self) -> None:
        self._carried = self._initial

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self.inputs)
        lowest, highest = (bisect_left(self.starts, each) for each in (first, first + count))
        inside = self.starts[lowest:highest]
        if inside and inside[0] == first:
            self.reset()
        if count == 1:
            found, self._carried = self._advance(batch, self._carried, first)
            return {port: found[port] for port in self.outputs}
        bounds = np.unique([0, *(start - first for start in inside), count])
        return self._run_streams(batch, first, bounds[:-1], bounds[1:])

    def _run_streams(self, batch: Batch, first: int, rows: Array, ends: Array) -> Batch:
        """`rows` holds each stream's next step. The first stream has begun; the last may go on."""
        count = int(ends.max(initial=0))
        results = empty_batch(self.outputs, count)
        carried = {
            port: np.concatenate([self._carried[port], *[initial] * (len(rows) - 1)])
            for port, initial in self._initial.items()
        }
        while len(rows):
            signals = {port: batch[port][rows] for port in self.inputs}
            found, carried = self._advance(signals, carried, first + int(rows[0]))
            for port, values in results.items():
                values[rows] = found[port]
            rows = rows + 1
            if not (goes_on := rows < ends).all():
                if rows[-1] == count:
                    self._carried = {port: values[-1:] for port, values in carried.items()}
                rows, ends = rows[goes_on], ends[goes_on]
                carried = {port: values[goes_on] for port, values in carried.items()}
        return results

    def _advance(self, signals: Batch, carried: Batch, first: int) -> tuple[Batch, Batch]:
        """The states are copies, as the outputs that they come from may be handed out."""
        found = self.step.run(signals | carried, first)
        return found, {state.input: found[state.output].copy() for state in self.states}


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
