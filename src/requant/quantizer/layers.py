"""A node as the rules see it: the types that it computes in, and its anchors."""

from dataclasses import dataclass
from typing import NamedTuple

from requant.ir import DType, Node
from requant.solver import Anchor, Candidate


class LayerTypes(NamedTuple):
    """Activations are INT8, INT16 or FLOAT32, whatever sign the target stores them with."""

    activations: DType
    weights: DType = DType.INT8


def layer_name(node: Node) -> str:
    """What identifies a node in facts. Unlike `node.layer`, it is unique."""
    return node.outputs[0].name if node.outputs else node.layer


def operand_anchor(node: Node, index: int) -> Anchor:
    """Where an operand gets its type. Past the last operand lies the bias that a node lacks."""
    reader = layer_name(node)
    tensor = node.inputs[index].name if index < len(node.inputs) else f"{reader}/bias"
    return Anchor(tensor, reader, index)


def port_anchor(port: str, tensor: str) -> Anchor:
    """Where a graph's output gets its type."""
    return Anchor(tensor, f"the output {port}")


@dataclass(frozen=True)
class Layer:
    node: Node
    types: LayerTypes
    candidate: Candidate
    """How its activations are stored."""

    def operand(self, index: int) -> Anchor:
        return operand_anchor(self.node, index)

    @property
    def operands(self) -> list[Anchor]:
        """Those that hold real values: not indices, and not conditions."""
        return [self.operand(i) for i, each in enumerate(self.node.inputs) if each.dtype.is_float]

    @property
    def results(self) -> list[Anchor]:
        return [Anchor(each.name) for each in self.node.outputs if each.dtype.is_float]

    @property
    def result(self) -> Anchor:
        return Anchor(self.node.output.name)

    @property
    def title(self) -> str:
        """How a reason names it."""
        return f"{self.node.op.name} {self.node.layer}"
