"""Trained ranges. However a file writes them they become FakeQuant nodes, which nothing folds."""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Array, Graph, Node, Quantization, Rewriter, Value, apply_rules, rewrite
from requant.passes.layout.permutations import reshaped, stored_weights, transposed
from requant.passes.matching import made_by
from requant.support.diagnostics import warn

_SMALLEST_SCALE = np.finfo(np.float32).tiny
_MOVES = (ops.Reshape, ops.Transpose, ops.Slice, ops.Gather)


def pairs_to_fake_quant(graph: Graph) -> Graph:
    """Turn Quantize and Dequantize pairs into FakeQuant.

    In a model with trained ranges, integer constants are trained weights. In any other they are
    just small to store, and constant folding widens them.
    """
    graph = apply_rules(graph, [dequantize_before_moving, merge_pair])
    if any(_has_trained_range(node) for node in graph.nodes):
        graph = apply_rules(graph, [keep_trained_weights])
    return graph


def _has_trained_range(node: Node) -> bool:
    is_marked = isinstance(node.op, ops.FakeQuant | ops.Dequantize)
    return is_marked and not node.input.is_constant


def _fake_quant_like(codes: Value) -> ops.FakeQuant:
    """The FakeQuant with the grid of `codes`, made signed."""
    dtype, grid = codes.dtype, codes.quantization
    shift = (dtype.lowest + dtype.highest + 1) // 2
    scales = np.array(grid.scales)  # one that is 0 holds only zeros, as any other would
    scales[scales < _SMALLEST_SCALE] = scales.max() if scales.max() >= _SMALLEST_SCALE else 1
    signed = Quantization(
        tuple(scales.tolist()), tuple(z - shift for z in grid.zero_points), grid.axis
    )
    return ops.FakeQuant(signed, dtype.lowest - shift, dtype.highest - shift)


def _is_narrow(value: Value) -> bool:
    return value.is_quantized and value.dtype.bits <= 16


@rewrite(ops.Dequantize)
def merge_pair(node: Node, b: Rewriter) -> Value | None:
    quantize = made_by(node.input, ops.Quantize)
    if not quantize or not quantize.input.dtype.is_float or not _is_narrow(node.input):
        return None
    return b.add(_fake_quant_like(node.input), quantize.input)


@rewrite(ops.Dequantize)
def dequantize_before_moving(node: Node, b: Rewriter) -> Value | None:
    """Codes that are only moved about between a pair, or picked from a stored table."""
    moves, origin = [], node.input
    while move := made_by(origin, *_MOVES):
        if not move.input.is_quantized:
            return None
        moves.append(move)
        origin = move.input
    quantize = made_by(origin, ops.Quantize)
    if not moves or not (origin.is_constant or (quantize and quantize.input.dtype.is_float)):
        return None
    x = b.add(ops.Dequantize(), origin)
    for move in reversed(moves):
        x = b.add(move.op, x, *move.inputs[1:])
    return x


@rewrite(ops.Dequantize)
def keep_trained_weights(node: Node, b: Rewriter) -> Value | None:
    codes = node.input
    if not codes.is_constant or not _is_narrow(codes):
        return None
    fake_quant = _fake_quant_like(codes)
    if not any(fake_quant.grid.zero_points) and codes.array.min(initial=0) > codes.dtype.lowest:
        fake_quant = replace(fake_quant, lowest=fake_quant.lowest + 1)  # symmetric weights
    return b.add(fake_quant, b.constant(ops.real_values(codes), name=codes.name))


@rewrite(ops.Reshape, ops.Transpose)
def rearrange_trained_weights(node: Node, b: Rewriter) -> Value | None:
    if not stored_weights(node.input) or node.input.is_constant:
        return None
    if isinstance(node.op, ops.Transpose):
        return transposed(b, node.input, node.op.order)
    weights = reshaped(b, node.input, node.output.shape)
    return weights if stored_weights(weights) else None


@rewrite(ops.Weighted)
def settle_trained_bias(node: Node, b: Rewriter) -> Value | None:
    """A bias takes the accumulator's scale, whatever it was trained on."""
    x, weights, *bias = node.inputs
    fake_quant = made_by(bias[0], ops.FakeQuant) if bias else None
    if not fake_quant or not fake_quant.input.is_constant:
        return None
    return b.add(node.op, x, weights, b.constant(fake_quant.op.evaluate(fake_quant.input.array)))


@rewrite(ops.FakeQuant)
def drop_repeated_range(node: Node, b: Rewriter) -> Value | None:
    earlier = made_by(node.input, ops.FakeQuant)
    return node.input if earlier and earlier.op == node.op else None


FAKE_QUANT_RULES = (rearrange_trained_weights, settle_trained_bias, drop_repeated_range)


def warn_of_stacked_ranges(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.op, ops.FakeQuant) and (earlier := made_by(node.input, ops.FakeQuant)):
            warn(
                f"{node.layer} directly follows another trained range, {earlier.layer}, so the"
                " tensor is rounded twice. Remove one of them in training."
            )


def scale_trained_weights(b: Rewriter, weights: Value, factors: Array, axis: int) -> Value | None:
    """Trained weights with each channel along `axis` times its factor, on codes that stay.

    A channel's scale takes the factor's magnitude. A negative factor reflects its codes, and a
    factor of zero leaves only the zero point. None if the weights' grid cannot hold the result.
    """
    node = made_by(weights, ops.FakeQuant)
    if not node or not node.input.is_constant or node.op.grid.axis not in (None, axis):
        return None
    fake_quant = node.op
    scales, zeros = fake_quant.grid.broadcast(weights.rank)
    is_uniform = fake_quant.grid.axis is None and (factors == factors[0]).all()
    factors = factors[:1] if is_uniform else factors
    factors = factors.reshape([-1 if a == axis else 1 for a in range(weights.rank)])

    vanishes = scales * np.abs(factors) < _SMALLEST_SCALE
    codes = np.where(vanishes, zeros, fake_quant.codes(node.input.array))
    scales = np.where(vanishes, scales, scales * np.abs(factors))
    # Symmetric codes reflect about zero; others about the middle of their range.
    pivot = fake_quant.lowest + fake_quant.highest if zeros.any() else 0
    codes, zeros = (np.where(factors < 0, pivot - each, each) for each in (codes, zeros))
    if codes.max() > fake_quant.highest or scales.max() > np.finfo(np.float32).max / 2**16:
        return None
    grid = Quantization.per_channel(scales, axis, zeros)
    grid = replace(grid, axis=None) if is_uniform else grid
    return b.add(
        replace(fake_quant, grid=grid), b.constant(grid.dequantize(codes), name=node.input.name)
    )
