"""Observing the inner tensors of a float graph, in memory that does not grow with the samples.

LiteRT keeps every tensor that is asked for. All those of a deep graph outgrow the processor's
cache, and so do their summaries. So it runs in partitions, and a layer costs the same at any depth.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, Batch, Graph, Value
from requant.runtime.batches import count_samples, empty_batch, spread, thread_count
from requant.runtime.litert import Hook, LiteRTRuntime, Read, store
from requant.runtime.partitions import cut
from requant.runtime.shards import map_shards

_PARTITION_NODES = 128
_SHARD_BYTES, _SMALLEST_SHARD = 2**25, 4
_BUNDLE_BYTES = 2**19
_QUICK_SAMPLES = 32


class Mergeable(Protocol):
    def merge(self, other: Self) -> Self:
        """The summary of the samples of both."""


SummaryT = TypeVar("SummaryT", bound=Mergeable)
SummaryT_co = TypeVar("SummaryT_co", bound=Mergeable, covariant=True)


class Observer(Protocol[SummaryT_co]):
    """It sees some tensors on each sample of a shard, and then sums each of them up."""

    def see(self, sample: int, read: Read) -> None:
        """Threads call this at once, for different samples of the shard."""

    def summaries(self) -> Iterable[tuple[str, SummaryT_co]]: ...


Reducer = Callable[[Sequence[Value], range], Observer[SummaryT]]
"""It makes an observer of some tensors, for the samples with these numbers. It must pickle."""


def observe(
    graph: Graph,
    samples: Samples,
    reducers: Mapping[str, Reducer[SummaryT]],
    *,
    threads: int | None = None,
    kept_bytes: int | None = None,
    shard_size: int | None = None,
    label: str = "Observing",
) -> dict[str, SummaryT]:
    """A summary of each named tensor, over all the samples.

    Tensors with the same reducer share observers. By default a shard is as large as memory allows,
    if observers keep `kept_bytes` of each sample, or else its tensors whole.
    """
    task = _ObservedGraph(graph, reducers, threads)
    held = task.carried_bytes + (task.peak_bytes if kept_bytes is None else kept_bytes)
    size = shard_size or max(_SHARD_BYTES // max(held, 1), _SMALLEST_SHARD)
    shards = map_shards(task.summarize, samples, label, size)
    return merged(pair for shard in shards for pair in shard)


def merged(summaries: Iterable[tuple[str, SummaryT]]) -> dict[str, SummaryT]:
    """One for each name. They are merged in the order given, on which float sums depend."""
    total: dict[str, SummaryT] = {}
    for name, summary in summaries:
        total[name] = total[name].merge(summary) if name in total else summary
    return total


def a_few(samples: Samples) -> Samples:
    """Enough for a quick look at some tensors, from all over the sequence."""
    return samples[:: -(-len(samples) // _QUICK_SAMPLES)]


def tap(graph: Graph, names: Iterable[str]) -> Graph:
    """The graph with these tensors for its outputs, under their own names."""
    return graph.with_outputs({name: graph.by_name[name] for name in names})


def bundled(tensors: Sequence[Value]) -> Iterator[list[Value]]:
    """Threads take turns at Python after each call of NumPy, so small tensors share their calls."""
    bundle, size = list[Value](), 0
    for value in (each for each in tensors if each.type.size):
        if bundle and (size + value.type.nbytes > _BUNDLE_BYTES or value.dtype != bundle[0].dtype):
            yield bundle
            bundle, size = [], 0
        bundle.append(value)
        size += value.type.nbytes
    if bundle:
        yield bundle


def reducing(summarize: Callable[[Array], SummaryT]) -> Reducer[SummaryT]:
    """The reducer that hands `summarize` a tensor's values on a whole shard."""
    return partial(_ShardObserver, summarize)


class _ShardObserver(Generic[SummaryT]):
    def __init__(
        self, summarize: Callable[[Array], SummaryT], tensors: Sequence[Value], samples: range
    ) -> None:
        self._summarize, self._tensors = summarize, tensors
        self._values = empty_batch({each.name: each for each in tensors}, len(samples))

    def see(self, sample: int, read: Read) -> None:
        store(self._values, self._tensors, sample, read)

    def summaries(self) -> Iterator[tuple[str, SummaryT]]:
        return ((name, self._summarize(values)) for name, values in self._values.items())


@dataclass(frozen=True)
class Extremes:
    low: float
    high: float

    def merge(self, other: "Extremes") -> "Extremes":
        return Extremes(min(self.low, other.low), max(self.high, other.high))


class _ObservedGraph(Generic[SummaryT]):
    def __init__(
        self, graph: Graph, reducers: Mapping[str, Reducer[SummaryT]], threads: int | None
    ) -> None:
        graph = tap(graph, reducers)
        # Tensors that are no arrays cannot pass between interpreters.
        is_whole = any(isinstance(node.op, ops.Opaque) for node in graph.nodes)
        turns = {n: 0 if is_whole else i // _PARTITION_NODES for i, n in enumerate(graph.nodes)}
        self._reducers, self._threads = reducers, threads
        self._inputs = {port: Value(x.name, x.type) for port, x in graph.inputs.items()}
        self._parts = [LiteRTRuntime(part, threads) for part in cut(graph, turns).values()]
        self._last_read = {name: i for i, part in enumerate(self._parts) for name in part.inputs}

    @property
    def carried_bytes(self) -> int:
        """For each sample, of the inputs and of the most that a partition is handed."""
        handed = (sum(type.nbytes for type in part.inputs.values()) for part in self._parts[1:])
        return sum(x.type.nbytes for x in self._inputs.values()) + max(handed, default=0)

    @property
    def peak_bytes(self) -> int:
        """For each sample, of the observed inputs and of the largest partition's results."""
        inputs = sum(x.type.nbytes for x in self._inputs.values() if x.name in self._reducers)
        parts = (sum(type.nbytes for type in part.outputs.values()) for part in self._parts)
        return inputs + max(parts, default=0)

    def summarize(self, batch: Batch, first: int) -> list[tuple[str, SummaryT]]:
        samples = range(first, first + count_samples(batch, self._inputs))
        known = {value.name: batch[port] for port, value in self._inputs.items()}
        summaries = self._summarize_inputs(known, samples)
        for turn, part in enumerate(self._parts):
            results = part.graph.outputs
            handed = {name: value for name, value in results.items() if name in self._last_read}
            found = empty_batch(handed, len(samples))
            observers = self._observers(results.values(), samples)
            hooks: list[Hook] = [each.see for each in observers]
            hooks.append(partial(store, found, handed.values()))
            part.run_with_hook(known, first, partial(_call_all, hooks))
            summaries += [pair for each in observers for pair in each.summaries()]
            known = {k: x for k, x in (known | found).items() if self._last_read.get(k, 0) > turn}
        return summaries

    def _summarize_inputs(self, known: Batch, samples: range) -> list[tuple[str, SummaryT]]:
        observers = self._observers(self._inputs.values(), samples)

        def see(share: range) -> None:
            for sample in share:
                for observer in observers:
                    observer.see(sample, partial(_read_sample, known, sample))

        spread(see, len(samples), thread_count(self._threads))
        return [pair for each in observers for pair in each.summaries()]

    def _observers(self, tensors: Iterable[Value], samples: range) -> list[Observer[SummaryT]]:
        groups: dict[Reducer[SummaryT], list[Value]] = {}
        for value in tensors:
            if reducer := self._reducers.get(value.name):
                groups.setdefault(reducer, []).append(value)
        return [reducer(group, samples) for reducer, group in groups.items()]


def _read_sample(batch: Batch, sample: int, tensors: Sequence[Value]) -> Array:
    return np.concatenate([batch[each.name][sample, ...] for each in tensors], axis=None)


def _call_all(hooks: Iterable[Hook], sample: int, read: Read) -> None:
    for hook in hooks:
        hook(sample, read)
