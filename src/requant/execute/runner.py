"""Running any graph as a named runtime would."""

from typing import Literal, Protocol

from requant.execute.batches import count_samples, empty_batch, thread_count
from requant.execute.floating import FloatRunner
from requant.execute.plain import PlainRunner
from requant.execute.stretches import Stretch, split
from requant.ir import Batch, Graph
from requant.lowering import Arithmetic, lower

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
        self.graph = lower(graph, arithmetic)
        self._threads = thread_count(threads)
        self._engine = engine
        self._stages = [self._prepare(stretch) for stretch in split(self.graph)]

    def run(self, batch: Batch, first: int = 0) -> Batch:
        """The outputs for each sample. Messages number the samples from `first`."""
        count = count_samples(batch, self.graph.inputs)
        known = {value.name: batch[port] for port, value in self.graph.inputs.items()}
        for stage in self._stages:
            known |= stage.run(known, first)
        results = {}
        for port, value in self.graph.outputs.items():
            if value.producer is not None and len(known[value.name]) == count:
                results[port] = known[value.name]
            else:
                results |= empty_batch({port: value}, count)
                results[port][...] = value.array if value.is_constant else known[value.name]
        return results

    def _prepare(self, stretch: Stretch) -> _Stage:
        if stretch.is_primitive and self._engine == "numpy":
            return PlainRunner(stretch.graph, self._threads)
        if stretch.is_primitive:
            from requant.execute.native import NativeRunner  # LLVM loads on first use

            return NativeRunner(stretch.graph, self._threads)
        computed = (value for value in self.graph.values() if not value.is_constant)
        has_codes = any(value.is_quantized for value in computed)
        return FloatRunner(stretch.graph, self._threads, reference=has_codes)
