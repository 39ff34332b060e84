"""Operators that requant carries along without understanding."""

from dataclasses import dataclass, field

from requant.ir import Graph, Shape, expect
from requant.ops.loops import Nesting


@dataclass(frozen=True)
class Opaque(Nesting):
    """A custom operator, control flow that depends on data, or whatever else has no class here.

    `payload` belongs to the format that read it. It holds all that is needed to write the operator
    back unchanged (options, constant operands, subgraphs), so the node's inputs are only
    the operands that the graph computes.
    """

    kind: str
    operand_shapes: tuple[Shape, ...] = field(repr=False)
    result_shapes: tuple[Shape, ...] = field(repr=False)
    payload: object = field(repr=False)
    bodies: tuple[Graph, ...] = field(default=(), repr=False, compare=False)
    """The subgraphs that it runs, to be judged and counted. They are written from `payload`."""
    updates: tuple[int, ...] = field(default=(), repr=False)
    """The operands that are states, held in place. Its last results are their next values."""

    has_effects = True

    @property
    def name(self) -> str:
        return self.kind

    def shapes(self, *operands: Shape) -> tuple[Shape, ...]:
        expect(operands == self.operand_shapes, "it works only at the shapes that it came with")
        return self.result_shapes
