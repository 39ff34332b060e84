"""Running a written graph without a DSP, node by node."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from requant.ir import Array, Batch, expect
from requant.runtime.batches import empty_batch
from requant.support.errors import Refusal, UnsupportedError
from requant.targets.hexagon.folder import GRAPH_FILE, blaming, read_folder
from requant.targets.hexagon.graph import BOUND, HexagonGraph, Operation, Ref
from requant.targets.hexagon.kernels import KERNELS, Operands, Results
from requant.targets.hexagon.ranges import MinMax


class Simulator:
    """Each node is within a code of the library. Over a whole graph such differences add up."""

    def __init__(self, graph: HexagonGraph, source: str = "the graph") -> None:
        self.graph, self.source = graph, source
        self.inputs, self.outputs = dict(graph.inputs), dict(graph.outputs)
        unknown = [
            Refusal(_place(node), node.op, "the simulator has no kernel for it")
            for node in graph.operations
            if node.op not in (*KERNELS, "INPUT", "OUTPUT")
        ]
        if unknown:
            advice = "It runs the graphs that --target hexagon-nn writes."
            raise UnsupportedError(f"{source} cannot be simulated.", unknown, advice)

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(read_folder(folder), str(folder / GRAPH_FILE))

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = len(batch[next(iter(self.inputs))])
        results = empty_batch(self.outputs, count)
        for index in range(count):
            outputs = self._run_sample([batch[port][index] for port in self.graph.inputs])
            for array, output in zip(results.values(), outputs, strict=True):
                array[index] = output.reshape(array.shape[1:])
        return results

    def _run_sample(self, inputs: Sequence[Array]) -> list[Array]:
        known = {Ref(node.id): node.data for node in self.graph.constants}
        outputs: list[Array] = []
        for node in self.graph.operations:
            if node.op == "OUTPUT":
                outputs = [known[ref] for ref in node.inputs]
                continue
            with blaming(f"{self.source}, {_place(node)} ({node.op})"):
                results = _compute(node, known, inputs)
            known |= {Ref(node.id, index): array for index, array in enumerate(results)}
        return outputs


def _compute(node: Operation, known: Mapping[Ref, Array], inputs: Sequence[Array]) -> list[Array]:
    if node.op == "INPUT":
        return [x.reshape(type.shape) for x, type in zip(inputs, node.outputs, strict=True)]
    return simulate_node(node, [known[ref] for ref in node.inputs])


def simulate_node(node: Operation, arrays: Sequence[Array]) -> list[Array]:
    operands = Operands(node, arrays)
    with np.errstate(divide="raise", invalid="raise"):
        results = list(_as_arrays(KERNELS[node.op](operands)))
    expect(not operands.left, "it has too many inputs")
    given = [(array.dtype, array.size) for array in results]
    declared = [(type.dtype.numpy, type.size) for type in node.outputs]
    expect(given == declared, "its results are not the ones that it declares")
    return results


def _as_arrays(results: Results) -> Iterator[Array]:
    for result in results:
        if isinstance(result, MinMax):
            yield from (np.full(BOUND.shape, end, np.float32) for end in result)
        else:
            yield result


def _place(node: Operation) -> str:
    return f"node {node.id} of {node.layer}" if node.layer else f"node {node.id}"
