"""What an integer kernel needs of a layer's scales, on every target that does not say else.

A target makes a `Registry(parent=RULES)` and registers what differs. An operator without a rule
has independent scales.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from requant import ops
from requant.ir import DType, Node, Quantization, Registry, Value, is_a
from requant.solver import Anchor, Candidate, Constraint, Couple, Fixed, Floor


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


def is_decision(value: Value) -> bool:
    """Plain integers are, and the several results of a foreign operator, such as a detector's last.

    Those hold classes and counts in floats, which any scale would spoil.
    """
    node = value.producer
    is_foreign = is_a(node, ops.Opaque) and len(node.outputs) - len(node.op.updates) > 1
    return is_foreign or not value.dtype.is_float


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


ScaleRule = Callable[[Layer], Iterable[Constraint]]

RULES: Registry[ScaleRule] = Registry()

MAX_GAIN = 64
"""The most that a rescale may multiply by. Kernels overflow or refuse from about 128, and a result
gains nothing from steps so much finer than those of the integers that it is made from."""


def independent(layer: Layer) -> Iterator[Constraint]:
    """The kernel takes any scales."""
    yield from ()


@RULES.register(ops.Compare)
def couple_all(layer: Layer) -> Iterator[Constraint]:
    """Operands and results have one scale, wide enough for the ranges of them all."""
    first, *others = layer.results + layer.operands
    for other in others:
        yield Couple(first, other, why=f"{layer.title} cannot rescale")


@RULES.register(ops.Movement, ops.Pool, ops.Resize, ops.Select, ops.Clamp)
@RULES.register(ops.Minimum, ops.Maximum, ops.ReduceMin, ops.ReduceMax)
def share_scale(layer: Layer) -> Iterator[Constraint]:
    """As `couple_all`, for a kernel whose results lie among its operands' values.

    Such a layer has no range of its own, and takes its neighbours' type.
    """
    yield from couple_all(layer)


@RULES.register(ops.Add, ops.Sub, ops.Mean, ops.Sum)
@RULES.register(ops.Abs, ops.LeakyRelu, ops.HardSwish)
def rescale_each(layer: Layer) -> Iterator[Constraint]:
    """The kernel rescales each operand to the result."""
    for operand in layer.operands:
        yield Floor(layer.result, 1 / MAX_GAIN, (operand,), why=gain_limit(layer))


@RULES.register(ops.Mul, ops.BatchMatMul)
def rescale_product(layer: Layer) -> Iterator[Constraint]:
    """The kernel rescales the product of its operands."""
    yield Floor(layer.result, 1 / MAX_GAIN, tuple(layer.operands), why=gain_limit(layer))


@RULES.register(ops.SquaredDifference)
def rescale_squares(layer: Layer) -> Iterator[Constraint]:
    for operand in layer.operands:
        yield Floor(layer.result, 1 / MAX_GAIN, (operand, operand), why=gain_limit(layer))


@RULES.register(ops.Prelu)
def rescale_both_halves(layer: Layer) -> Iterator[Constraint]:
    yield Floor(layer.result, 1 / MAX_GAIN, (layer.operand(0),), why=gain_limit(layer))
    yield from rescale_product(layer)


def fixed_result(grids: Mapping[DType, tuple[float, int]]) -> ScaleRule:
    """The rule of a kernel that writes on one grid: (scale, zero point), by storage type."""

    def rule(layer: Layer) -> Iterator[Constraint]:
        dtype = layer.candidate.dtype
        why = f"the {dtype} {layer.node.op.name} kernel writes on no other grid"
        yield Fixed(layer.result, Quantization.per_tensor(*grids[dtype]), why=why)

    return rule


def gain_limit(layer: Layer) -> str:
    return f"{layer.title} can rescale by at most {MAX_GAIN}"
