"""How close a graph's results come to the float graph's, on a fixed set of samples."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, Batch, Graph, Value
from requant.runtime.fidelity import EXACT_DB, Energy, real, stored
from requant.runtime.floating import FloatRunner

_KEPT_BYTES = 2**26
_FEWEST_SAMPLES = 8
_HEADS = (ops.Softmax, ops.LogSoftmax, ops.ArgExtreme)


class _Runner(Protocol):
    def run(self, batch: Batch) -> Batch: ...


class Score(NamedTuple):
    sqnrs_db: Array
    """One for each result."""

    @property
    def worst_db(self) -> float:
        return float(self.sqnrs_db.min())

    @property
    def merit(self) -> float:
        """A figure in dB that every result counts towards, and the worst one most."""
        return (self.worst_db + float(self.sqnrs_db.mean())) / 2

    @property
    def noise(self) -> float:
        """The sum of the results' shares of noise. Independent errors add up in it."""
        return float(np.sum(10 ** (-self.sqnrs_db / 10)))


class Judge:
    def __init__(self, graph: Graph, samples: Samples, threads: int | None) -> None:
        """It keeps the float results, so it uses fewer samples where those are large."""
        size = sum(value.type.nbytes for value in graph.outputs.values())
        self.samples = samples.spread(max(_KEPT_BYTES // max(size, 1), _FEWEST_SAMPLES))
        runner = FloatRunner(graph, threads)
        self._expected = [runner.run(batch) for batch in self.samples.batches()]

    def score(self, graph: Graph, prepare: Callable[[Graph], _Runner]) -> Score:
        """`graph` has the float graph's ports, in any types."""
        runner = prepare(graph)
        energies = dict.fromkeys(graph.outputs, Energy())
        for batch, expected in zip(self.samples.batches(), self._expected, strict=True):
            found = runner.run(encode(graph, batch))
            for port, value in graph.outputs.items():
                energies[port] += Energy.between(expected[port], real(found[port], value.type))
        # A result that is zero throughout has no ratio to speak of.
        figures = [each.sqnr_db for each in energies.values() if each.signal]
        return Score(np.array(figures or [EXACT_DB]))


def encode(graph: Graph, batch: Batch) -> Batch:
    """Samples for a float graph, as its integer counterpart takes them."""
    return {
        port: stored(batch[port], value.type) if batch[port].dtype.kind == "f" else batch[port]
        for port, value in graph.inputs.items()
    }


def without_heads(graph: Graph) -> Graph:
    """The graph up to its logits. A softmax hides most of a few samples' error, and argmax all."""
    return graph.with_outputs({port: _logits(value) for port, value in graph.outputs.items()})


def _logits(output: Value) -> Value:
    found, node = output, output.producer
    while node is not None and isinstance(node.op, (*_HEADS, ops.Reshape, ops.Conversion)):
        if isinstance(node.op, _HEADS):
            found = node.input
        node = node.input.producer
    return found
