"""Graphs and written Hexagon NN folders as programs. They pickle, and so can start anywhere."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from requant.ir import Batch, Graph, Value
from requant.lowering import ARITHMETICS
from requant.runtime.floating import FloatRunner
from requant.runtime.program import Program, Worker
from requant.runtime.runner import Runner
from requant.support.errors import UsageError, suggest

if TYPE_CHECKING:
    from requant.targets.hexagon import Simulator


@dataclass(frozen=True)
class GraphProgram(Program):
    graph: Graph
    like: str | None
    """An arithmetic; None runs LiteRT itself, with its default delegate."""
    threads: int | None

    @staticmethod
    def of(graph: Graph, like: str | None, threads: int | None = None) -> "GraphProgram":
        if like is not None and like not in ARITHMETICS:
            raise UsageError(f"--like cannot be {like!r}. {suggest(like, ARITHMETICS)}")
        return GraphProgram(graph.input_types, graph.output_types, graph, like, threads)

    def tapping(self, values: Iterable[Value]) -> "GraphProgram":
        """This program with other outputs, under their tensors' names."""
        graph = self.graph.with_outputs({value.name: value for value in values})
        return self.of(graph, self.like, self.threads)

    def start(self) -> Worker[Batch]:
        if self.like is None:
            return FloatRunner(self.graph, self.threads).run
        return Runner(self.graph, ARITHMETICS[self.like], threads=self.threads).run


@dataclass(frozen=True)
class HexagonProgram(Program):
    simulator: "Simulator"

    @staticmethod
    def of(folder: Path) -> "HexagonProgram":
        from requant.targets.hexagon import Simulator

        simulator = Simulator.open(folder)
        return HexagonProgram(simulator.input_types, simulator.output_types, simulator)

    def start(self) -> Worker[Batch]:
        return lambda batch, _first: self.simulator.run(batch)
