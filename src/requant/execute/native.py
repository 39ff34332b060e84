"""The native engine: generated code, on as many threads as are wanted."""

from functools import cached_property, partial

import numpy as np

from requant.execute.batches import count_samples, empty_batch, spread, thread_count
from requant.execute.isa import InstructionSet, choose_instruction_set
from requant.execute.loaded import LoadedPlan
from requant.execute.plan import make_plan
from requant.execute.stacking import gains_by_stacking, stacked
from requant.ir import Batch, Graph

_STACK = 6  # the rows of a full tile


class NativeRunner:
    """Runs a graph of primitives. Several threads may call it at once."""

    def __init__(
        self, graph: Graph, threads: int | None = None, isa: InstructionSet | None = None
    ) -> None:
        self._graph = graph
        self._threads = thread_count(threads)
        self._stacks = gains_by_stacking(graph)
        self.plan = make_plan(graph, isa or choose_instruction_set())
        self._singly = LoadedPlan(self.plan)

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self._graph.inputs)
        inputs = {port: np.ascontiguousarray(batch[port]) for port in self._graph.inputs}
        results = empty_batch(self._graph.outputs, count)
        spread(partial(self._work, inputs, results, first), count, self._threads)
        return results

    def _work(self, inputs: Batch, results: Batch, first: int, share: range) -> None:
        stacks = len(share) // _STACK if self._stacks else 0
        if stacks:
            self._in_stacks.run(inputs, results, share.start, stacks, first)
        rest = share[stacks * _STACK :]
        self._singly.run(inputs, results, rest.start, len(rest), first)

    @cached_property
    def _in_stacks(self) -> LoadedPlan:
        return LoadedPlan(make_plan(stacked(self._graph, _STACK), self.plan.isa))
