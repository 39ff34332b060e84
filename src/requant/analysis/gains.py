"""Recognising channels that equalization has rescaled, so that this is not mistaken for error."""

from collections.abc import Mapping

import numpy as np

from requant import ops, prims
from requant.analysis.weights import channel_reach, weights_of
from requant.ir import Array, Graph, Node, Value

_MOVED = 0.05
"""A channel whose weights differ in size by this share, and by more than rounding, was rescaled."""


def rescaled_values(quantized: Graph, twins: Mapping[Value, Value]) -> set[Value]:
    """Values between layers whose weights are not the float model's."""
    rescaled: set[Value] = set()
    for node in quantized.nodes:
        if isinstance(node.op, ops.Weighted):
            twin = twins.get(node.output)
            if twin and twin.producer and _weights_moved(node, twin.producer):
                rescaled.add(node.output)
        # A primitive's weights have no scale, and so cannot be held against the float ones.
        elif isinstance(node.op, prims.Product) or not rescaled.isdisjoint(node.inputs):
            rescaled.update(node.outputs)
    # Whatever reaches an output with no weights between must be at its true size.
    true_size = set(quantized.outputs.values())
    for node in reversed(quantized.nodes):
        undoes = isinstance(node.op, ops.Weighted | prims.Product)
        if not undoes and not true_size.isdisjoint(node.outputs):
            true_size.update(node.inputs)
    return rescaled - true_size


def _weights_moved(node: Node, original: Node) -> bool:
    ours, theirs = weights_of(node), weights_of(original)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return False
    actual, wanted = channel_reach(node, ours), channel_reach(node, theirs)
    step: Array | int = np.array(ours.quantization.scales) if ours.is_quantized else 0
    return bool(np.any(np.abs(actual - wanted) > _MOVED * wanted + 2 * step))


class GainFit:
    """The factor on each channel that best explains quantized values from float ones."""

    def __init__(self) -> None:
        self._squares: Array = np.zeros(())
        self._products: Array = np.zeros(())

    def add(self, wanted: Array, actual: Array) -> None:
        x, y = (each.reshape(-1, each.shape[-1]) for each in (wanted, actual))
        self._squares = self._squares + np.einsum("ij,ij->j", x, x, dtype=np.float64)
        self._products = self._products + np.einsum("ij,ij->j", x, y, dtype=np.float64)

    def solve(self) -> Array | None:
        """None where no channel has moved, since gains would then only hide some of the error."""
        # A channel that is dead on either side tells nothing, and keeps its error.
        is_told = (self._squares > 0) & (self._products > 0)
        gains = np.divide(self._products, self._squares, np.ones_like(self._squares), where=is_told)
        return np.asarray(gains, np.float32) if np.any(np.abs(gains - 1) > _MOVED) else None
