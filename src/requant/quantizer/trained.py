"""Grids from quantization-aware training, and how a storage type can hold them."""

import math

import numpy as np

from requant import ops
from requant.ir import (
    Array,
    DType,
    Graph,
    Node,
    Quantization,
    Rewriter,
    TensorType,
    Value,
    apply_rules,
    rewrite,
)
from requant.solver import Candidate, Interval, Scheme

TRAINED_REASON = "it was trained on this grid"


def trained_grid(node: Node) -> ops.FakeQuant | None:
    """The grid that a node snaps to, if that is all that it does.

    Beside FakeQuant, that is the border between float and a part that is integer already.
    """
    match node.op:
        case ops.FakeQuant():
            return node.op
        case ops.Dequantize() if node.input.is_quantized:
            return _grid_of(node.input.type)
        case ops.Quantize() if node.input.dtype.is_float:
            return _grid_of(node.output.type)
    return None


def _grid_of(type: TensorType) -> ops.FakeQuant:
    assert type.quantization is not None
    return ops.FakeQuant(type.quantization, type.dtype.lowest, type.dtype.highest)


def span(trained: ops.FakeQuant) -> Interval:
    return Interval.of_codes(trained.grid, trained.lowest, trained.highest)


def bits(trained: ops.FakeQuant) -> int:
    return (trained.highest - trained.lowest).bit_length()


def steps(trained: ops.FakeQuant, constant: Value) -> Array:
    """How many steps of its grid each value of a constant lies from zero."""
    scales, _ = trained.grid.broadcast(constant.rank)
    return np.asarray(np.rint(constant.array / scales))


def is_power_of_two(grid: Quantization) -> bool:
    return all(math.frexp(scale)[0] == 0.5 for scale in grid.scales)


def store(trained: ops.FakeQuant, candidate: Candidate) -> ops.FakeQuant | None:
    """The same real values as codes of an activation type, if it can hold them."""
    grid = trained.grid
    if len(set(zip(grid.scales, grid.zero_points, strict=True))) > 1 or not grid.scales[0]:
        return None
    if candidate.power_of_two and not is_power_of_two(grid):
        return None
    shifts = [candidate.centre - grid.zero_point]
    if candidate.scheme is Scheme.ASYMMETRIC:
        shifts[:0] = candidate.centre, candidate.lowest - trained.lowest
    for shift in shifts:
        lowest, highest = trained.lowest + shift, trained.highest + shift
        if candidate.lowest <= lowest and highest <= candidate.highest:
            shifted = Quantization.per_tensor(grid.scales[0], grid.zero_point + shift)
            return ops.FakeQuant(shifted, lowest, highest)
    return None


def storage_for_weights(trained: ops.FakeQuant, weights: Value) -> DType:
    """The narrowest type for trained weights."""
    if bits(trained) > DType.INT4.bits:
        return DType.INT8
    counts = steps(trained, weights)
    fits = DType.INT4.lowest <= counts.min() and counts.max() <= DType.INT4.highest
    return DType.INT4 if fits else DType.INT8


def snap_constants(graph: Graph) -> tuple[Graph, dict[str, ops.FakeQuant]]:
    """Fold each FakeQuant of a constant, and note its grid under the new constant's name."""
    grids = {}

    @rewrite(ops.FakeQuant)
    def snap(node: Node[ops.FakeQuant], b: Rewriter) -> Value | None:
        if not node.input.is_constant:
            return None
        grids[node.output.name] = node.op
        return b.constant(node.op.evaluate(node.input.array))

    return apply_rules(graph, [snap]), grids
