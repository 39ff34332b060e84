"""How close a graph's results come to the float graph's, on a fixed set of samples."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, Batch, Graph, Value
from requant.runtime.base import Runtime
from requant.runtime.fidelity import EXACT_DB, deviations
from requant.runtime.floating import FloatRunner
from requant.runtime.observers import merged
from requant.runtime.ports import run_real

_KEPT_BYTES = 2**26
_FEWEST_SAMPLES = 8
_HEADS = (ops.Softmax, ops.LogSoftmax, ops.ArgExtreme)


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


class Evaluator:
    """Scores runtimes against a float graph, on a fixed set of samples."""

    def __init__(self, graph: Graph, samples: Samples, threads: int | None) -> None:
        """It keeps the float results, so it uses fewer samples where those are large."""
        size = sum(value.type.nbytes for value in graph.outputs.values())
        self.samples = samples.spread(max(_KEPT_BYTES // max(size, 1), _FEWEST_SAMPLES))
        self._inputs = graph.input_types
        self._expected = list(self._run(FloatRunner(graph, threads)))

    def score(self, runtime: Runtime) -> Score:
        """`runtime` has the float graph's ports, in any types."""
        errors = merged(chain.from_iterable(map(deviations, self._expected, self._run(runtime))))
        # A result that is zero throughout has no ratio to speak of.
        figures = [each.energy.sqnr_db for each in errors.values() if each.energy.signal]
        return Score(np.array(figures or [EXACT_DB]))

    def _run(self, runtime: Runtime) -> Iterator[Batch]:
        return (run_real(runtime, batch, self._inputs) for batch in self.samples.batches())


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
