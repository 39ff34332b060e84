"""The constraints on the weights and the bias of a convolution or a dense layer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Array, DType, Quantization, Value
from requant.quantizer.problem import Problem
from requant.quantizer.rules import MAX_GAIN, Layer, gain_limit
from requant.quantizer.trained import TRAINED_REASON, is_power_of_two, steps
from requant.solver import (
    Allow,
    Candidate,
    ChannelRatio,
    Constraint,
    Fixed,
    Floor,
    Range,
    Salience,
    ScaleProduct,
    Scheme,
)

_LEAST_GAIN = 2.0**-30
"""Kernels flush a smaller rescale to zero, and a channel's bias with it."""

_TRIM = 2.0**-9
"""By this share a trained bias is rather cut than its channel's scale changed."""


def weight_constraints(problem: Problem, layer: Layer) -> Iterator[Constraint]:
    anchor, weights = layer.operand(1), layer.node.inputs[1]
    axis = _channel_axis(layer)
    candidate = _weight_candidate(problem, layer)
    rows = _by_channel(weights.array, axis)
    lows, highs = rows.min(axis=1), rows.max(axis=1)

    yield Allow(anchor, frozenset([candidate]), why=f"these are the weights of {layer.title}")
    yield Range(anchor, lows, highs, axis=axis, why="its values span this")
    trained = _keepable(problem.trained.get(weights.name), axis, candidate)
    if trained:
        yield from _keep_trained(layer, trained, weights, candidate)
    if ratio := problem.description.min_channel_ratio:
        yield ChannelRatio(anchor, ratio, why=f"{problem.description.name} takes no wider spread")

    largest_scale = max(-float(lows.min()), float(highs.max())) / candidate.highest
    yield Floor(layer.result, largest_scale / MAX_GAIN, (layer.operand(0),), why=gain_limit(layer))
    yield from _accumulator_constraints(problem, layer, rows, trained)


def bias_room(problem: Problem, op: ops.Weighted, data: DType, weights: Array) -> Array:
    """The largest bias codes with which a layer's accumulator cannot overflow, given its codes."""
    codes = np.abs(_by_channel(weights, op.channel_axis), dtype=np.int64)
    activations = DType.INT8 if data.bits == DType.INT8.bits else DType.INT16
    return np.asarray(_accumulator_limit(problem, activations) - codes.sum(1) * 2**data.bits)


def _accumulator_limit(problem: Problem, activations: DType) -> int:
    return (1 << (problem.description.storage[activations].accumulator_bits - 1)) - 1


def _weight_candidate(problem: Problem, layer: Layer) -> Candidate:
    options, limits, dtype = problem.options, problem.description.limits, layer.types.weights
    per_channel = not (
        options.per_tensor or limits.declines(layer.node, *layer.types, per_channel=True)
    )
    # Fast int8 kernels add two products in 16 bits, which -128 would overflow.
    narrow = dtype is DType.INT8
    return Candidate(dtype, Scheme.SYMMETRIC, narrow, options.power_of_two, per_channel)


def _channel_axis(layer: Layer) -> int:
    assert isinstance(layer.node.op, ops.Weighted)
    return layer.node.op.channel_axis


def _by_channel(weights: Array, axis: int) -> Array:
    return np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)


def _keepable(
    trained: ops.FakeQuant | None, axis: int, candidate: Candidate
) -> ops.FakeQuant | None:
    """The trained grid, if the weights' type can have its scales."""
    if trained is None or min(trained.grid.scales) == 0:
        return None
    grid = trained.grid
    if candidate.power_of_two and not is_power_of_two(grid):
        return None
    if candidate.per_channel and grid.axis == axis:
        return trained
    is_uniform = len(set(grid.scales)) == 1
    return replace(trained, grid=Quantization.per_tensor(grid.scales[0])) if is_uniform else None


def _keep_trained(
    layer: Layer, trained: ops.FakeQuant, weights: Value, candidate: Candidate
) -> Iterator[Constraint]:
    """Keep the trained step in every channel whose values it reaches from a zero point of 0."""
    grid, axis = trained.grid, _channel_axis(layer)
    counts = _by_channel(steps(trained, weights), axis)
    excess = np.maximum(counts.min(1) / candidate.lowest, counts.max(1) / candidate.highest)
    scales = np.broadcast_to(grid.scales, excess.shape)
    if candidate.per_channel and (grid.axis == axis or excess.max() > 1):
        kept = Quantization.per_channel(scales, axis)
    else:
        kept = Quantization.per_tensor(scales[0])
    yield Fixed(layer.operand(1), kept, Salience.TRAINED, why=TRAINED_REASON)
    why = f"weights must lie within {candidate.lowest} to {candidate.highest} steps of zero"
    yield Floor(layer.operand(1), scales * excess, why=why)


def _accumulator_constraints(
    problem: Problem, layer: Layer, rows: Array, trained: ops.FakeQuant | None
) -> Iterator[Constraint]:
    """The products may fill half of the accumulator, and the bias a quarter.

    The rest is room for rounding, and for refinement to move both. Trained weights stay as they
    are, so their bias may have all that the products leave.
    """
    storage = problem.description.storage[layer.types.activations]
    data, weights, bias = map(layer.operand, range(3))
    candidate = Candidate(storage.bias, Scheme.EXPLICIT, per_channel=True)
    yield Allow(bias, frozenset([candidate]), why=f"this is the bias of {layer.title}")
    yield ScaleProduct(bias, (data, weights), why="a bias is added to products")

    limit = _accumulator_limit(problem, layer.types.activations)
    largest_sums = np.abs(rows).sum(axis=1, dtype=np.float64) * 2**layer.candidate.dtype.bits
    room: float | Array = min(limit, storage.bias.highest) / 4
    if trained:
        taken = np.minimum(largest_sums / trained.grid.scales, limit / 2)
        room = np.minimum(limit - taken + limit * _TRIM, storage.bias.highest)
    why = f"the sums of {layer.title} must fit {storage.accumulator_bits} bits"
    yield Floor(weights, largest_sums / (limit / 2), why=why)
    if len(layer.node.inputs) > 2:
        least = np.abs(layer.node.inputs[2].array, dtype=np.float64) / room
        yield Floor(weights, least, over=(data,), why=f"the bias of {layer.title} must fit")
    if not trained or storage.accumulator_bits > DType.INT32.bits:
        why = f"a smaller rescale would vanish in {layer.title}"
        yield Floor(weights, _LEAST_GAIN, times=(layer.result,), over=(data,), why=why)
