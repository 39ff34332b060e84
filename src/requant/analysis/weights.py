"""A layer's weights, by themselves and beside those of its float twin."""

from collections.abc import Mapping

import numpy as np

from requant import ops
from requant.ir import Array, Node, Value, is_a

CONVERSIONS = (ops.Quantize, ops.Dequantize, ops.FakeQuant)
"""The operators that change how values are held, and not what they stand for."""

_UNRELATED = 0.6
"""Unrelated weights agree in about half their signs. Rounding and rescaling keep nearly all."""


def weights_of(node: Node) -> Value | None:
    """A layer's constant weights, also from behind a FakeQuant."""
    if not isinstance(node.op, ops.Weighted):
        return None
    weights = node.inputs[1]
    if weights.producer and isinstance(weights.producer.op, CONVERSIONS):
        weights = weights.producer.input
    return weights if weights.is_constant else None


def channel_reach(node: Node, weights: Value) -> Array:
    """The largest of a layer's weights in each output channel."""
    assert is_a(node, ops.Weighted)
    others = tuple(axis for axis in range(weights.rank) if axis != node.op.channel_axis)
    return np.asarray(np.abs(ops.real_values(weights)).max(others))


def likeness(node: Node, other: Node) -> float:
    """The cosine between two layers' weights, which tells parallel branches apart."""
    if not (pair := _real_weights(node, other)):
        return float(node.op == other.op)
    a, b = pair
    return float(a @ b / max(np.sqrt((a @ a) * (b @ b)), 1e-300))


def are_refitted(node: Node, original: Node) -> bool:
    """Whether a layer's integer weights lie further from the float ones than rounding puts them."""
    ours, theirs = weights_of(node), weights_of(original)
    if not (ours and theirs and ours.is_quantized and ours.shape == theirs.shape):
        return False
    steps, _ = ours.quantization.broadcast(ours.rank)
    return bool((np.abs(ops.real_values(ours) - ops.real_values(theirs)) > steps).any())


def are_unrelated(twins: Mapping[Value, Value]) -> bool:
    """Whether most layers have other weights than their twins, as after a second training."""
    agreements = []
    for value, twin in twins.items():
        if value.producer and twin.producer:
            pair = _real_weights(value.producer, twin.producer)
            if pair and (products := pair[0] * pair[1]).any():
                agreements.append(np.mean(products[products != 0] > 0))
    return bool(agreements and np.median(agreements) < _UNRELATED)


def _real_weights(node: Node, other: Node) -> list[Array] | None:
    ours, theirs = weights_of(node), weights_of(other)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return None
    return [ops.real_values(each).astype(np.float64).ravel() for each in (ours, theirs)]
