"""Channels: which can be scaled together without changing a graph's results, and scaling them.

A weighted layer can scale each channel that it makes, and undo the scaling of each that it reads.
Between the two, a scaling passes through any operator f with f(s x) = s f(x) for s > 0. Each
channel of each tensor gets a number; channels with one number must be scaled alike.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from requant import ops
from requant.ir import Array, Graph, Node, Registry, Rewriter, Value, is_a, rebuild
from requant.quantizer.refine.im2col import Im2Col

PINNED = 0
"""The number of all channels that must stay as they are."""


def group_channels(
    graph: Graph, pinned: Collection[str], carriers: Collection[Value] = ()
) -> dict[Value, Array]:
    """For each computed tensor, the number of each index along its last axis.

    Ports keep their values, as do the tensors in `pinned` and the layers that make them. A
    product takes its scaling from one factor: the one among the `carriers`, or else the larger.
    """
    groups = _ChannelGroups(carriers)
    for node in graph.nodes:
        rule = _RULES.find(node.op)
        is_held = any(value.name in pinned for value in node.outputs)
        if is_held or rule is None or not rule(node, groups):
            groups.pin(*node.inputs, *node.outputs)
    groups.pin(*graph.inputs.values(), *graph.outputs.values())
    groups.pin(
        *(value for value in graph.values() if value.name in pinned and not value.is_constant)
    )
    return groups.settled()


class _ChannelGroups:
    """Sets of channel numbers. The lowest of a set stands for it."""

    def __init__(self, carriers: Collection[Value]) -> None:
        self.carriers = carriers
        self._pairs = [np.full((2, 1), PINNED)]
        self._count = PINNED + 1
        self._numbers: dict[Value, Array] = {}

    def fresh(self, count: int) -> Array:
        self._count += count
        return np.arange(self._count - count, self._count)

    def of(self, value: Value) -> Array:
        count = value.shape[-1] if value.rank else 1
        if value.is_constant or not value.dtype.is_float or not value.type.size:
            return np.full(count, PINNED)
        if value not in self._numbers:
            self._numbers[value] = self.fresh(count)
        return self._numbers[value]

    def join(self, value: Value, numbers: Array) -> None:
        """Group the channels of `value` with `numbers`. Either side may be one for all."""
        self._pairs.append(np.stack(np.broadcast_arrays(self.of(value), numbers)))

    def pin(self, *values: Value) -> None:
        for value in values:
            if not value.is_constant:
                self.join(value, np.array([PINNED]))

    def settled(self) -> dict[Value, Array]:
        # Channels are too many to visit one by one, so all pairs hook their roots at once.
        pairs, roots = np.concatenate(self._pairs, axis=1), np.arange(self._count)
        while np.ptp(ends := roots[pairs], axis=0).any():
            np.minimum.at(roots, ends.max(0), ends.min(0))
            while (roots != roots[roots]).any():
                roots = roots[roots]
        _, dense = np.unique(roots, return_inverse=True)
        return {value: dense[numbers] for value, numbers in self._numbers.items()}


_RULES = Registry[Callable[..., bool]]()
"""A rule groups a node's channels and returns True, or returns False to have them all pinned."""


@_RULES.register(ops.Weighted)
def _weighted(node: Node, groups: _ChannelGroups) -> bool:
    x, *parameters = node.inputs
    if not all(value.is_constant for value in parameters) or x.is_constant:
        return False
    groups.of(node.output)
    # A dense layer may cut its input into rows anywhere, even within the channels.
    is_dense = isinstance(node.op, ops.FullyConnected)
    return not is_dense or parameters[0].shape[1] % len(groups.of(x)) == 0


@_RULES.register(ops.Clamp, ops.LeakyRelu, ops.Pool, ops.Resize, ops.Neg, ops.Abs)
def _channelwise(node: Node, groups: _ChannelGroups) -> bool:
    groups.join(node.output, groups.of(node.input))
    return True


@_RULES.register(ops.Prelu)
def _prelu(node: Node, groups: _ChannelGroups) -> bool:
    return node.inputs[1].is_constant and _channelwise(node, groups)


@_RULES.register(ops.Add, ops.Sub, ops.Minimum, ops.Maximum)
def _alike(node: Node, groups: _ChannelGroups) -> bool:
    for value in node.inputs:
        groups.join(node.output, groups.of(value))
    return True


@_RULES.register(ops.Mul)
def _gated(node: Node, groups: _ChannelGroups) -> bool:
    """One factor carries the scaling. The other is a constant or a gate, and keeps its values."""

    def is_gate(value: Value) -> tuple[bool, bool, bool, int]:
        squashed = value.producer is not None and _RULES.find(value.producer.op) is None
        return value.is_constant, value not in groups.carriers, squashed, -value.type.size

    carrier, gate = sorted(node.inputs, key=is_gate)
    groups.pin(gate)
    groups.join(node.output, groups.of(carrier))
    return True


@_RULES.register(ops.Reduction)
def _reduction(node: Node[ops.Reduction], groups: _ChannelGroups) -> bool:
    return node.input.rank - 1 not in node.op.axes and _channelwise(node, groups)


@_RULES.register(ops.Concat)
def _concatenation(node: Node[ops.Concat], groups: _ChannelGroups) -> bool:
    if node.op.axis != node.output.rank - 1:
        return _alike(node, groups)
    groups.join(node.output, np.concatenate([groups.of(value) for value in node.inputs]))
    return True


@_RULES.register(ops.Pad)
def _pad(node: Node[ops.Pad], groups: _ChannelGroups) -> bool:
    if len(node.inputs) > 1 or not node.op.amounts:
        return False
    before, after = map(groups.fresh, node.op.amounts[-1])
    groups.join(node.output, np.concatenate([before, groups.of(node.input), after]))
    return True


@_RULES.register(ops.Movement)
def _movement(node: Node, groups: _ChannelGroups) -> bool:
    """Move the numbers as the values move, and see whether each channel gets only one."""
    x = node.input
    if len(node.inputs) > 1 or not all(each.rank and each.type.size for each in (x, *node.outputs)):
        return False
    moved = node.op.results(np.broadcast_to(groups.of(x), x.shape))
    tables = [each.reshape(math.prod(each.shape[:-1]), -1) for each in moved]
    if any((table != table[0]).any() for table in tables):
        return False
    for value, table in zip(node.outputs, tables, strict=True):
        groups.join(value, table[0])
    return True


def scale_channels(graph: Graph, gains: Mapping[str, Array]) -> Graph:
    """The graph in which the named tensors' channels are `gains` times as large."""

    def visit(node: Node, b: Rewriter) -> Sequence[Value]:
        if not is_a(node, ops.Weighted) or gains.keys().isdisjoint(
            (node.input.name, node.output.name)
        ):
            return b.reconnect(node).outputs
        parameters = []
        for old, data in zip(node.inputs[1:], _scaled_parameters(node, gains), strict=False):
            parameters.append(b.constant(data))
            if len(graph.users[old]) == 1:
                b.substitute(old, parameters[-1])
        return b.add_many(node.op, b.mapped(node.input), *parameters)

    return rebuild(graph, visit)


def _scaled_parameters(node: Node[ops.Weighted], gains: Mapping[str, Array]) -> list[Array]:
    layer = Im2Col(node)
    x, weights, *bias = node.inputs
    before = gains.get(x.name, np.ones(layer.groups))
    after = gains.get(node.output.name, np.ones(layer.channels))
    factors = after.reshape(layer.groups, -1, 1) / layer.columns(before)
    scaled = layer.weights(layer.filters(weights.array) * factors)
    return [scaled, *(each.array * after for each in bias)]
