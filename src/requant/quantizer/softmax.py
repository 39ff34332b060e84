"""A softmax over so many values that the 256ths of its int8 kernel may be too coarse."""

from collections.abc import Iterable, Iterator, Sequence

from requant import ops
from requant.ir import DType, Node, Quantization, Value
from requant.passes.matching import made_by
from requant.quantizer.problem import Problem
from requant.quantizer.rules import Layer, layer_name
from requant.solver import FLOAT, Allow, Cap, Constraint, Fixed

WIDE_ROW = 512
"""From this length, equal probabilities all round to zero in 256ths."""

_LEAST_PEAK = 1 / 4


def is_wide_softmax(node: Node) -> bool:
    return isinstance(node.op, ops.Softmax) and node.input.shape[-1] >= WIDE_ROW


def is_flat_softmax(problem: Problem, node: Node) -> bool:
    """Whether it is wide, and no sample had a probability that stood out, as a classifier's do."""
    return is_wide_softmax(node) and problem.observed(node.output).high < _LEAST_PEAK


def softmax_constraints(
    problem: Problem, layers: Iterable[Layer], outputs: Sequence[Constraint]
) -> Iterator[Constraint]:
    """For the int8 neighbours of each wide softmax that had to compute in another type.

    `outputs` is what has been stated of the graph's outputs.
    """
    if problem.options.activations is not DType.INT8:
        return
    for layer in layers:
        node = layer.node
        is_asked = layer_name(node) in problem.types
        if not is_wide_softmax(node) or is_asked or layer.types.activations is DType.INT8:
            continue
        if seen := problem.statistics.get(node.output.name):
            yield Cap(layer.result, 0, seen.high, why=seen.origin)
        if not is_flat_softmax(problem, node):
            yield from _usual_ports(problem, node.output, outputs)


def _usual_ports(
    problem: Problem, probabilities: Value, outputs: Sequence[Constraint]
) -> Iterator[Constraint]:
    int8, why = problem.candidates[DType.INT8], "a classifier's int8 probabilities are in 256ths"
    for port in (each for each in outputs if isinstance(each, Allow)):
        source = problem.graph.by_name[port.anchor.tensor]
        while reshape := made_by(source, ops.Reshape):
            source = reshape.input
        if source is probabilities and int8 in port.candidates and FLOAT not in port.candidates:
            yield Allow(port.anchor, frozenset([int8]), why=why)
            yield Fixed(port.anchor, Quantization.per_tensor(1 / 256, -128), why=why)
