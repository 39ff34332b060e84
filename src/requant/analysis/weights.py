"""A layer's weights beside its float twin's: refitted, unrelated, or rescaled by equalization."""

from collections.abc import Mapping

import numpy as np

from requant import ops, prims
from requant.ir import Array, Graph, Node, Value, is_a
from requant.solver import Interval

CONVERSIONS = (ops.Quantize, ops.Dequantize, ops.FakeQuant)
"""The operators that change how values are held, and not what they stand for."""

_UNRELATED = 0.6
"""Unrelated weights agree in about half their signs. Rounding and rescaling keep nearly all."""

_MOVED = 0.05
"""A channel whose weights differ in size by this share, and by more than rounding, was rescaled."""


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


def rescaled_values(quantized: Graph, twins: Mapping[Value, Value]) -> set[Value]:
    """Values between layers whose weights are not the float model's."""
    rescaled: set[Value] = set()
    for node in quantized.nodes:
        original = twins[node.outputs[0]].producer if node.outputs[0] in twins else None
        if is_a(node, ops.Weighted) and not (original and is_a(original, ops.Pool)):
            if original and (_weights_moved(node, original) or _is_batch_norm(node, original)):
                rescaled.add(node.output)
        # A primitive's weights have no scale, and so cannot be held against the float ones.
        elif isinstance(node.op, prims.Product) or not rescaled.isdisjoint(node.inputs):
            rescaled.update(node.outputs)
    # Whatever reaches an output with no weights or new factor between must be at its true size.
    true_size = set(quantized.outputs.values())
    for node in reversed(quantized.nodes):
        is_added_factor = isinstance(node.op, ops.Mul) and node.output not in twins
        undoes = is_added_factor or isinstance(node.op, ops.Weighted | prims.Product)
        if not undoes and not true_size.isdisjoint(node.outputs):
            true_size.update(node.inputs)
    return rescaled - true_size


def _is_batch_norm(node: Node, original: Node) -> bool:
    """One that became a convolution of one tap, so that it can take a factor for each channel."""
    is_one_tap = is_a(node, ops.DepthwiseConv2D) and node.op.window.kernel == (1, 1)
    return is_one_tap and isinstance(original.op, ops.Binary)


def _weights_moved(node: Node, original: Node) -> bool:
    ours, theirs = weights_of(node), weights_of(original)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return False
    actual, wanted = channel_reach(node, ours), channel_reach(node, theirs)
    step: Array | int = np.array(ours.quantization.scales) if ours.is_quantized else 0
    return bool(np.any(np.abs(actual - wanted) > _MOVED * wanted + 2 * step))


class GainFit:
    """The factor on each channel that best explains quantized values from float ones."""

    def __init__(self, heeded: Interval) -> None:
        """Float values beyond what is `heeded` may be clipped on purpose, so they do not count."""
        self._heeded = heeded
        self._squares: Array = np.zeros(())
        self._products: Array = np.zeros(())

    def add(self, wanted: Array, actual: Array) -> None:
        x, y = (each.reshape(-1, each.shape[-1]) for each in (wanted, actual))
        x = np.where((self._heeded.low < x) & (x < self._heeded.high), x, 0)
        self._squares = self._squares + np.einsum("ij,ij->j", x, x, dtype=np.float64)
        self._products = self._products + np.einsum("ij,ij->j", x, y, dtype=np.float64)

    def solve(self) -> Array | None:
        """None where no channel has moved, since gains would then only hide some of the error."""
        # A channel that is dead on either side tells nothing, and keeps its error.
        is_told = (self._squares > 0) & (self._products > 0)
        gains = np.divide(self._products, self._squares, np.ones_like(self._squares), where=is_told)
        return np.asarray(gains, np.float32) if np.any(np.abs(gains - 1) > _MOVED) else None
