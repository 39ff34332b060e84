"""The NumPy engine: each primitive's plain meaning, one sample at a time. It is the oracle."""

from collections import Counter

import numpy as np

from requant import ops
from requant.ir import Array, Batch, Graph, Node, Value
from requant.runtime.batches import bad_index, count_samples, empty_batch, spread, thread_count


class NumPyRuntime:
    def __init__(self, graph: Graph, threads: int | None = None) -> None:
        self.inputs, self.outputs = graph.input_types, graph.output_types
        self._graph = graph
        self._threads = thread_count(threads)

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self._graph.inputs)
        results = empty_batch(self._graph.outputs, count)

        def work(share: range) -> None:
            for i in share:
                known = {value: batch[port][i, ...] for port, value in self._graph.inputs.items()}
                self._evaluate(known, first + i)
                for port, value in self._graph.outputs.items():
                    results[port][i] = _read(value, known)

        spread(work, count, self._threads)
        return results

    def _evaluate(self, known: dict[Value, Array], sample: int) -> None:
        """Add the outputs to `known`, forgetting every other value after its last use."""
        uses = Counter(value for node in self._graph.nodes for value in node.inputs)
        uses.update(self._graph.outputs.values())
        for node in self._graph.nodes:
            known[node.output] = _apply(node, known, sample)
            uses.subtract(node.inputs)
            for value in node.inputs:
                if not uses[value]:
                    known.pop(value, None)


def _apply(node: Node, known: dict[Value, Array], sample: int) -> Array:
    try:
        result = node.op.evaluate(*(_read(value, known) for value in node.inputs))
    except IndexError:
        if not isinstance(node.op, ops.Gather):
            raise
        raise bad_index(sample, node.layer, node.input.shape[node.op.axis]) from None
    return np.asarray(result, node.output.dtype.numpy)


def _read(value: Value, known: dict[Value, Array]) -> Array:
    return value.array if value.is_constant else known[value]
