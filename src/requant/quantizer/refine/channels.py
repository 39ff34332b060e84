"""Channels: which can be scaled together without changing a graph's results, and their statistics.

A weighted layer can scale each channel that it makes, and undo the scaling of each that it reads.
Between the two, a scaling passes through any operator f with f(s x) = s f(x) for s > 0. Each
channel of each tensor gets a number; channels with one number must be scaled alike.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, Graph, Node, Registry, Value
from requant.runtime.observers import observe, reducing
from requant.solver.groups import Partition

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
        self._sets: Partition[int] = Partition()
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
        pairs = np.stack(np.broadcast_arrays(self.of(value), numbers), 1)
        for pair in pairs.tolist():
            self._sets.join(*sorted(map(self._sets.find, pair)))

    def pin(self, *values: Value) -> None:
        for value in values:
            if not value.is_constant:
                self.join(value, np.array([PINNED]))

    def settled(self) -> dict[Value, Array]:
        roots = [self._sets.find(number) for number in range(self._count)]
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


@dataclass(frozen=True)
class ChannelStatistics:
    """Each array runs along the tensor's last axis. The extremes include zero."""

    low: Array
    high: Array
    total: Array
    squares: Array
    count: int
    total_of_peaks: Array
    """The sum over the samples of each one's largest magnitude."""
    total_of_levels: Array
    """The same of each one's root mean square."""
    samples: int

    @classmethod
    def of(cls, values: Array) -> "ChannelStatistics":
        # NumPy reduces slowly along short rows, so many pixels are first laid in one row.
        samples, channels = len(values), values.shape[-1]
        pixels = values[0].size // channels
        abreast = max(n for n in range(1, 66) if pixels % n == 0)
        rows = values.reshape(samples, -1, abreast * channels)
        lows = rows.min(1).reshape(samples, abreast, -1).min(1, initial=0).astype(np.float64)
        highs = rows.max(1).reshape(samples, abreast, -1).max(1, initial=0).astype(np.float64)
        squares = np.einsum("ijk,ijk->ik", rows, rows).reshape(samples, abreast, -1)
        squares = squares.sum(1, np.float64)
        return cls(
            lows.min(0),
            highs.max(0),
            rows.sum((0, 1)).reshape(abreast, -1).sum(0, np.float64),
            squares.sum(0),
            samples * pixels,
            np.maximum(highs, -lows).sum(0),
            np.sqrt(squares / pixels).sum(0),
            samples,
        )

    def merge(self, other: "ChannelStatistics") -> "ChannelStatistics":
        return ChannelStatistics(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            self.count + other.count,
            self.total_of_peaks + other.total_of_peaks,
            self.total_of_levels + other.total_of_levels,
            self.samples + other.samples,
        )

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))

    @property
    def variance(self) -> Array:
        mean = self.total / self.count
        return np.asarray(np.maximum(self.squares / self.count - mean**2, 0))

    @property
    def steadiness(self) -> Array:
        """The usual sample's peak, as a share of the highest. It is 0 for a silent channel."""
        return np.asarray(self.total_of_peaks / self.samples / np.where(self.peaks, self.peaks, 1))

    @property
    def variety(self) -> Array:
        """How the samples' levels differ: their deviation, as a share of their mean."""
        mean = self.total_of_levels / self.samples
        deviation = np.sqrt(np.maximum(self.squares / self.count - mean**2, 0))
        return np.asarray(deviation / np.where(mean, mean, 1))


def observe_channels(
    graph: Graph, tensors: Iterable[Value], samples: Samples, threads: int | None
) -> dict[str, ChannelStatistics]:
    reducers = dict.fromkeys((each.name for each in tensors), reducing(ChannelStatistics.of))
    return observe(graph, samples, reducers, threads=threads, label="Observing channels")
