"""Running integer loops, with code for one step."""

from collections.abc import Callable

import numpy as np

from requant import ops
from requant.ir import Array, Batch, Graph, is_a
from requant.runtime.base import Runtime
from requant.runtime.batches import count_samples


class LoopRuntime:
    """Runs a graph that has only scans. All the samples of a batch take each step together."""

    def __init__(self, graph: Graph, load: Callable[[Graph], Runtime]) -> None:
        self.inputs, self.outputs = graph.input_types, graph.output_types
        self._graph = graph
        self._loops = [(node, load(node.op.body)) for node in graph.nodes if is_a(node, ops.Scan)]

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self.inputs)
        known = {value: batch[port] for port, value in self._graph.inputs.items()}
        for node, body in self._loops:
            operands = [
                np.broadcast_to(x.array, (count, *x.shape)) if x.is_constant else known[x]
                for x in node.inputs
            ]
            known |= zip(node.outputs, _scan(node.op, body, operands, first), strict=True)
        return {port: known[value] for port, value in self._graph.outputs.items()}


def _scan(loop: ops.Scan, body: Runtime, operands: list[Array], first: int) -> list[Array]:
    carried, rows = operands[: loop.carries], []
    for step in range(loop.steps):
        inputs = (*carried, *(sequence[:, step] for sequence in operands[loop.carries :]))
        found = body.run(
            dict(zip(body.inputs, map(np.ascontiguousarray, inputs), strict=True)), first
        )
        results = [found[port] for port in body.outputs]
        carried = results[: loop.carries]
        rows.append(results[loop.carries :])
    return [*carried, *(np.stack(each, axis=1) for each in zip(*rows, strict=True))]
