"""Looking at the inner tensors of a float graph, a leg of the graph at a time.

LiteRT keeps every tensor that is asked for. All those of a deep graph outgrow the processor's
cache, and so do their statistics. In legs, a layer costs the same at any depth.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from requant import ops
from requant.ir import Array, Batch, Graph, Value
from requant.runtime.batches import count_samples, empty_batch
from requant.runtime.floating import FloatRunner, Onlooker, Read, store
from requant.runtime.stretches import cut

_LEG_NODES = 128
_Onlooker = TypeVar("_Onlooker", bound=Onlooker)


class Relay:
    """Several threads may call it at once."""

    def __init__(self, graph: Graph, tensors: Iterable[Value], threads: int | None) -> None:
        self._tensors = {value.name: value for value in tensors}
        graph = graph.with_outputs(self._tensors)
        self._inputs = graph.inputs
        # State, and tensors that are no arrays, cannot pass between interpreters.
        has_opaque = any(isinstance(node.op, ops.Opaque) for node in graph.nodes)
        turns = {node: 0 if has_opaque else i // _LEG_NODES for i, node in enumerate(graph.nodes)}
        self._legs = list(cut(graph, turns).values())
        self._runners = [FloatRunner(leg, threads) for leg in self._legs]
        self._last_read = {name: turn for turn, leg in enumerate(self._legs) for name in leg.inputs}

    @property
    def leg_bytes(self) -> int:
        """The most that `run` holds at once, for each sample."""
        inputs = [each for each in self._inputs.values() if each.name in self._tensors]
        legs = (_bytes(leg.outputs.values()) for leg in self._legs)
        return _bytes(inputs) + max(legs, default=0)

    def run(self, batch: Batch) -> Iterator[Batch]:
        """The tensors by name: any that are inputs, and then those of each leg."""
        known = self._by_name(batch)
        yield self._wanted(known)
        for turn, runner in enumerate(self._runners):
            found = runner.run(known)
            known = self._read_after(turn, known | found)
            yield self._wanted(found)

    def show(
        self, batch: Batch, first: int, invite: Callable[[Sequence[Value]], _Onlooker]
    ) -> Iterator[_Onlooker]:
        """An onlooker for the inputs and one for each leg, each once it has seen all samples.

        `invite` makes one for some of the tensors.
        """
        count, known = count_samples(batch, self._inputs), self._by_name(batch)
        see = invite([self._tensors[name] for name in self._wanted(known)])
        for sample in range(count):
            see(sample, partial(_read_inputs, known, sample))
        yield see
        for turn, (leg, runner) in enumerate(zip(self._legs, self._runners, strict=True)):
            handed = {name: value for name, value in leg.outputs.items() if name in self._last_read}
            found = empty_batch(handed, count)
            see = invite([value for name, value in leg.outputs.items() if name in self._tensors])
            runner.show(known, first, partial(_all, [see, partial(store, found, handed.values())]))
            known = self._read_after(turn, known | found)
            yield see

    def _by_name(self, batch: Batch) -> Batch:
        return {value.name: batch[port] for port, value in self._inputs.items()}

    def _wanted(self, tensors: Batch) -> Batch:
        return {name: each for name, each in tensors.items() if name in self._tensors}

    def _read_after(self, turn: int, tensors: Batch) -> Batch:
        return {name: each for name, each in tensors.items() if self._last_read.get(name, 0) > turn}


def _bytes(tensors: Iterable[Value]) -> int:
    return sum(each.type.nbytes for each in tensors)


def _read_inputs(batch: Batch, sample: int, tensors: Sequence[Value]) -> Array:
    return np.concatenate([batch[each.name][sample, ...] for each in tensors], axis=None)


def _all(onlookers: Iterable[Onlooker], sample: int, read: Read) -> None:
    for see in onlookers:
        see(sample, read)
