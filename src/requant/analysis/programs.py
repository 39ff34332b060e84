"""One face for all that can be run on samples: graphs, and written Hexagon NN folders."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from requant.errors import UsageError, suggest
from requant.execute import FloatRunner, Runner
from requant.execute.shards import Worker
from requant.ir import Batch, Graph, TensorType, Value
from requant.lowering import ARITHMETICS

if TYPE_CHECKING:
    from requant.targets.hexagon import Simulator

Like = Literal["litert-reference", "tflite-micro", "tosa"]
DEFAULT_LIKE = "litert-reference"


@dataclass(frozen=True)
class Program:
    """It pickles, and `start` makes it ready to run wherever it then is."""

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    signature: str | None = field(default=None, kw_only=True)
    """The key of the entry point that it was taken from."""

    def start(self) -> Worker[Batch]:
        raise NotImplementedError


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
        outputs = {port: value.type for port, value in graph.outputs.items()}
        return GraphProgram(graph.input_types, outputs, graph, like, threads)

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
