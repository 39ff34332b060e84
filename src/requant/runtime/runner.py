"""Running any graph as a named runtime would."""

from typing import Literal, Protocol

from requant.ir import Batch, DType, Graph
from requant.lowering import LITERT_REFERENCE, Arithmetic, lower
from requant.runtime.batches import by_port, count_samples, refuse_foreign_ports, thread_count
from requant.runtime.floating import FloatRunner
from requant.runtime.plain import PlainRunner
from requant.runtime.stretches import Stretch, detached, split
from requant.support import diagnostics

Engine = Literal["native", "numpy"]


class _Stage(Protocol):
    def run(self, batch: Batch, first: int = 0) -> Batch: ...


class Runner:
    """Runs a graph of operators or primitives. Several threads may call it at once.

    Integer layers are lowered for `arithmetic`. Float and opaque layers go to LiteRT: to its
    reference kernels, as when results are verified, unless the whole graph is float.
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
        self._threads = thread_count(threads)
        self._engine = engine
        self._has_codes = any(each.is_quantized for each in graph.values() if not each.is_constant)
        self.graph = lower(graph, arithmetic)
        stretches = split(self.graph)
        if any(_passes_foreign_values(each.graph) for each in stretches):
            self.graph, stretches = graph, [_left_whole(graph, arithmetic)]
        self._stages = [self._prepare(stretch) for stretch in stretches]

    def run(self, batch: Batch, first: int = 0) -> Batch:
        """The outputs for each sample. Messages number the samples from `first`."""
        count = count_samples(batch, self.graph.inputs)
        known = {value.name: batch[port] for port, value in self.graph.inputs.items()}
        for stage in self._stages:
            known |= stage.run(known, first)
        return by_port(self.graph, known, count)

    def _prepare(self, stretch: Stretch) -> _Stage:
        if not stretch.is_primitive:
            return FloatRunner(stretch.graph, self._threads, reference=self._has_codes)
        if self._engine == "numpy":
            return PlainRunner(stretch.graph, self._threads)
        from requant.runtime.linker import compile_graph  # LLVM loads on first use
        from requant.runtime.native import NativeRunner

        return NativeRunner(compile_graph(stretch.graph), self._threads)


def _passes_foreign_values(graph: Graph) -> bool:
    return any(value.dtype is DType.FOREIGN for value in graph.inputs.values())


def _left_whole(graph: Graph, arithmetic: Arithmetic) -> Stretch:
    """A variable's handle, or a tensor whose shape varies, cannot pass between interpreters."""
    if arithmetic != LITERT_REFERENCE:
        diagnostics.warn(
            "The model carries state across its integer layers, so LiteRT's reference kernels run "
            f"all of it. {arithmetic.name} may give other codes."
        )
    return Stretch(detached(graph), is_primitive=False)
