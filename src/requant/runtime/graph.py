"""Running any graph as a named runtime would."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from requant import ops
from requant.ir import Batch, DType, Graph, State, is_a
from requant.lowering import LITERT_REFERENCE, Arithmetic, lower, why_not_xnnpack
from requant.runtime.base import Runtime
from requant.runtime.batches import by_port, count_samples, refuse_foreign_ports, thread_count
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.loops import LoopRuntime
from requant.runtime.native import NativeRuntime, NativeStepper
from requant.runtime.oracle import NumPyRuntime
from requant.runtime.partitions import GraphPartition, detached, partition
from requant.support import diagnostics

Engine = Literal["native", "numpy"]


class GraphRuntime:
    """Runs a graph of operators or primitives. Several threads may call it at once.

    Integer layers are lowered for `arithmetic`. Float and opaque layers go to LiteRT: to its
    default kernels if the arithmetic delegates or the whole graph is float, else to its reference.
    """

    def __init__(
        self,
        graph: Graph,
        arithmetic: Arithmetic,
        *,
        threads: int | None = None,
        engine: Engine = "native",
    ) -> None:
        refuse_foreign_ports(graph)
        self.graph, self.arithmetic, self.threads, self._engine = graph, arithmetic, threads, engine
        self.inputs, self.outputs = graph.input_types, graph.output_types
        self._has_codes = any(each.is_quantized for each in graph.values() if not each.is_constant)
        self._lowered = lower(graph, arithmetic, keep_loops=True)
        is_mixed = self._has_codes and arithmetic.delegates
        parts = partition(self._lowered, _undelegated(graph) if is_mixed else ())
        if any(_passes_foreign_values(each.graph) for each in parts):
            self._lowered, parts = graph, [_left_whole(graph, arithmetic)]
        count = thread_count(threads)
        self._runtimes = [self._runtime_for(each, count) for each in parts]
        self._steppers: dict[tuple[tuple[str, str, bool], ...], NativeStepper] = {}

    def __reduce__(self) -> tuple[object, ...]:
        remake = partial(GraphRuntime, threads=self.threads, engine=self._engine)
        return remake, (self.graph, self.arithmetic)

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self.inputs)
        known = {value.name: batch[port] for port, value in self._lowered.inputs.items()}
        for runtime in self._runtimes:
            known |= runtime.run(known, first)
        return by_port(self._lowered, known, count)

    def stepper(self, states: Sequence[State]) -> NativeStepper | None:
        """Code that runs whole streams with these states, if all of the graph is native."""
        if [type(each) for each in self._runtimes] != [NativeRuntime]:
            return None
        key = tuple((each.input, each.output, each.is_variable) for each in states)
        if key not in self._steppers:
            graph = replace(self._lowered, states=tuple(states))
            self._steppers[key] = NativeStepper(graph, self.threads)
        return self._steppers[key]

    def _runtime_for(self, part: GraphPartition, threads: int) -> Runtime:
        if part.is_loops:
            load = partial(
                GraphRuntime, arithmetic=self.arithmetic, threads=threads, engine=self._engine
            )
            return LoopRuntime(part.graph, load)
        if not part.is_primitive:
            reference = self._has_codes and not self.arithmetic.delegates
            return LiteRTRuntime(
                part.graph, threads, reference=reference, delegate=part.is_delegated
            )
        if self._engine == "numpy":
            return NumPyRuntime(part.graph, threads)
        return NativeRuntime(part.graph, threads)


def _undelegated(graph: Graph) -> set[str]:
    """The results of the weighted layers that XNNPACK declines.

    It might take them from a part, where their weights are folded and their batch is fixed.
    """
    weighted = (node for node in graph.nodes if is_a(node, ops.Weighted))
    return {node.output.name for node in weighted if why_not_xnnpack(node, bool(graph.open_batch))}


def _passes_foreign_values(graph: Graph) -> bool:
    return any(value.dtype is DType.FOREIGN for value in graph.inputs.values())


def _left_whole(graph: Graph, arithmetic: Arithmetic) -> GraphPartition:
    """A string, a spectrum, or a tensor whose shape varies cannot pass between interpreters."""
    if arithmetic != LITERT_REFERENCE:
        diagnostics.warn(
            "Tensors that requant cannot hold cross the integer layers, so LiteRT runs them all. "
            f"{arithmetic.name} may give other codes."
        )
    return GraphPartition(detached(graph), is_primitive=False)
