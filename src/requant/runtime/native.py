"""The native engine: generated code, on as many threads as are wanted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from requant.ir import Batch, Graph, TensorType
from requant.runtime.batches import count_samples, deal, empty_batch, thread_count
from requant.runtime.image import Image, LoadedImage

STACK = 6  # the rows of a full tile


@dataclass(frozen=True, eq=False)
class NativeProgram:
    """A graph of primitives, compiled for this processor."""

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    singly: Image
    in_stacks: Image | None
    """It takes `STACK` samples at a time, where that is faster."""


class NativeRunner:
    """Several threads may call it at once."""

    def __init__(self, program: NativeProgram, threads: int | None = None) -> None:
        self._inputs, self._outputs = program.inputs, program.outputs
        self._threads = thread_count(threads)
        self._singly = LoadedImage(program.singly)
        self._in_stacks = program.in_stacks and LoadedImage(program.in_stacks)

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self._inputs)
        inputs = {port: np.ascontiguousarray(batch[port]) for port in self._inputs}
        results = empty_batch(self._outputs, count)
        grain = STACK if self._in_stacks else 1
        deal(partial(self._work, inputs, results, first), count, self._threads, grain)
        return results

    def _work(self, inputs: Batch, results: Batch, first: int, share: range) -> None:
        if self._in_stacks:
            stacks = len(share) // STACK
            self._in_stacks.run(inputs, results, share.start, stacks, first)
            share = share[stacks * STACK :]
        self._singly.run(inputs, results, share.start, len(share), first)


class NativeRuntime(NativeRunner):
    """Runs a graph of primitives as generated code. Several threads may call it at once."""

    def __init__(self, graph: Graph, threads: int | None = None) -> None:
        from requant.runtime.linker import compile_graph  # LLVM loads on first use

        super().__init__(compile_graph(graph), threads)
        self.inputs: Mapping[str, TensorType] = graph.input_types
        self.outputs: Mapping[str, TensorType] = graph.output_types
