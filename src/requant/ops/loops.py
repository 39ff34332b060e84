"""Operators that run graphs of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from requant.ir import Array, Builder, Graph, Node, Op, Shape, TensorType, Value, expect
from requant.ops.evaluation import evaluate


class Nesting(Op):
    @property
    def bodies(self) -> Sequence[Graph]:
        raise NotImplementedError


@dataclass(frozen=True)
class Scan(Nesting):
    """A loop of a known length, as in ONNX and JAX.

    The first `carries` outputs of `body` are its first inputs at the next step. The node takes
    their initial values, and gives their last. Its further operands are sequences, of which each
    step reads one index of the first axis. Its further results stack the further outputs so.
    """

    body: Graph = field(repr=False)
    steps: int
    carries: int

    @property
    def bodies(self) -> Sequence[Graph]:
        return (self.body,)

    @property
    def operand_types(self) -> list[TensorType]:
        return self._outside(list(self.body.input_types.values()))

    @property
    def result_types(self) -> list[TensorType]:
        return self._outside(list(self.body.output_types.values()))

    def _outside(self, types: list[TensorType]) -> list[TensorType]:
        stacked = (replace(each, shape=(self.steps, *each.shape)) for each in types[self.carries :])
        return [*types[: self.carries], *stacked]

    def shapes(self, *operands: Shape) -> tuple[Shape, ...]:
        taken, given = self.operand_types, self.result_types
        expect(self.steps > 0, "it needs a step")
        expect(taken[: self.carries] == given[: self.carries], "what it carries changes its type")
        expect(list(operands) == [each.shape for each in taken], "its body takes other shapes")
        return tuple(each.shape for each in given)

    def evaluate(self, *operands: Array) -> list[Array]:
        carried, rows = operands[: self.carries], []
        for step in range(self.steps):
            inputs = (*carried, *(sequence[step] for sequence in operands[self.carries :]))
            found = (
                *evaluate(self.body, dict(zip(self.body.inputs, inputs, strict=True))).values(),
            )
            carried = found[: self.carries]
            rows.append(found[self.carries :])
        return [*carried, *map(np.stack, zip(*rows, strict=True))]

    def apply(self, b: Builder, *operands: Value) -> tuple[Value, ...]:
        """Its results have the types that its body gives them."""
        return b.add_many(self, *operands, like=self.result_types)


def finish_body(b: Builder, outputs: Sequence[Value]) -> Graph:
    """A body's ports go by their order, and one value may leave by several."""
    return b.finish({f"result_{index}": value for index, value in enumerate(outputs)}, name="body")


def nested_graphs(graph: Graph) -> Iterator[Graph]:
    """A graph, and all the bodies in it."""
    yield graph
    for node in graph.nodes:
        for body in node.op.bodies if isinstance(node.op, Nesting) else ():
            yield from nested_graphs(body)


def nested_nodes(graph: Graph) -> Iterator[Node]:
    return (node for each in nested_graphs(graph) for node in each.nodes)
