"""Leaving out channels that provably make no difference.

Training with weight decay often leaves channels that give one code whatever the input is, and
structured pruning leaves channels that no weight reads. Between two convolutions such a channel
need not be computed: what it adds to the second one's sums goes into that one's bias.
"""

from collections.abc import Iterator, Sequence
from typing import TypeGuard

import numpy as np

from requant import prims
from requant.ir import Array, Graph, Node, Rewriter, Value, is_a, rebuild
from requant.numerics.windows import NO_PADDING

_KEEPING_BOUNDS = (prims.WindowMax, prims.WindowAverage)
_CHANNELWISE = (prims.Rescale, prims.Clip, prims.Lookup, prims.DepthwiseConv, *_KEEPING_BOUNDS)

Bounds = dict[Value, Array]
"""For some values, the least and the greatest code of each channel, as [2, channels]."""


def prune_channels(graph: Graph, multiple: int) -> Graph:
    """`graph` is canonical, so each depthwise convolution keeps its channels.

    What is left of a tensor's channels is a `multiple`, or else all of them.
    """
    bounds, results = _channel_bounds(graph), set(graph.outputs.values())
    kept: dict[Value, Array] = {}
    for node in filter(_is_full_convolution, reversed(graph.nodes)):
        chain = list(_chain_before(node, graph, results))
        if chain and _is_full_convolution(chain[-1]):
            needed = _needed_channels(node, bounds, kept.get(node.output), multiple)
            if not needed.all():
                kept |= {link.output: needed for link in chain}

    def visit(node: Node, b: Rewriter) -> Sequence[Value]:
        if node.output not in kept and node.input not in kept:
            return b.reconnect(node).outputs
        narrowed = zip(_narrowed_constants(node, kept, bounds), node.inputs[1:], strict=True)
        operands = (b.constant(new, old.dtype) for new, old in narrowed)
        return [b.add(node.op, b.mapped(node.input), *operands, like=node.output.type)]

    return rebuild(graph, visit) if kept else graph


def _is_full_convolution(node: Node) -> TypeGuard[Node[prims.Conv]]:
    return isinstance(node.op, prims.Conv) and node.inputs[1].shape[3] == node.input.shape[3]


def _chain_before(node: Node, graph: Graph, results: set[Value]) -> Iterator[Node]:
    """The nodes that only `node` depends on, back to the first that mixes channels."""
    while node.input.producer and len(graph.users[node.input]) == 1 and node.input not in results:
        node = node.input.producer
        yield node
        if not isinstance(node.op, _CHANNELWISE):
            return


def _needed_channels(
    node: Node[prims.Conv], bounds: Bounds, outputs: Array | None, multiple: int
) -> Array:
    """Which of its input channels a convolution needs, for the `outputs` that are kept."""
    weights = node.inputs[1].array if outputs is None else node.inputs[1].array[outputs]
    low, high = _centred_bounds(node, bounds)
    needed = (low != high) & (weights != node.op.weight_zero).any(axis=(0, 1, 2))
    lacking = -needed.sum() % multiple if needed.any() else multiple
    needed[np.flatnonzero(~needed)[:lacking]] = True
    return np.asarray(needed)


def _narrowed_constants(node: Node, kept: dict[Value, Array], bounds: Bounds) -> list[Array]:
    constants = [operand.array for operand in node.inputs[1:]]
    if isinstance(node.op, prims.Lookup):
        return constants
    if not is_a(node, prims.Conv):
        return [each[..., kept[node.output]] if each.ndim else each for each in constants]
    weights, bias = constants
    if (needed := kept.get(node.input)) is not None:
        dropped = weights[..., ~needed].astype(np.int64) - node.op.weight_zero
        added = (dropped * _centred_bounds(node, bounds)[0, ~needed]).sum(axis=(1, 2, 3))
        weights, bias = weights[..., needed], bias + added
    outputs = kept.get(node.output, slice(None))
    return [weights[outputs], bias[outputs]]


def _channel_bounds(graph: Graph) -> Bounds:
    bounds: Bounds = {}
    for node in graph.nodes:
        if _is_full_convolution(node) or is_a(node, prims.DepthwiseConv):
            sums = _sum_bounds(node, bounds)
            if np.abs(sums).max() < min(node.output.dtype.highest, 2**47):
                bounds[node.output] = sums.astype(np.int64)
        elif node.input in bounds and isinstance(node.op, _KEEPING_BOUNDS):
            bounds[node.output] = bounds[node.input]
        elif node.input in bounds and isinstance(node.op, prims.Rescale | prims.Clip):
            # Both are monotonic, so the ends of each channel's range go to the ends.
            ends = node.op.evaluate(bounds[node.input], *(each.array for each in node.inputs[1:]))
            bounds[node.output] = np.sort(ends.astype(np.int64), axis=0)
    return bounds


def _centred_bounds(node: Node[prims.WindowProduct], bounds: Bounds) -> Array:
    """What a product multiplies its weights by, in each channel. Padding is a factor of 0."""
    x = node.input
    of_type = np.repeat([[x.dtype.lowest], [x.dtype.highest]], x.shape[3], axis=1)
    low, high = bounds.get(x, of_type) - node.op.x_zero
    is_padded = node.op.window.padding != NO_PADDING
    return np.stack([np.minimum(low, 0), np.maximum(high, 0)] if is_padded else [low, high])


def _sum_bounds(node: Node[prims.WindowProduct], bounds: Bounds) -> Array:
    """In float64, which is exact wherever the result is small enough to be used."""
    low, high = _centred_bounds(node, bounds)
    weights = np.subtract(node.inputs[1].array, node.op.weight_zero, dtype=np.int32)
    pattern = "nhwc,c->c" if isinstance(node.op, prims.DepthwiseConv) else "ohwc,c->o"
    middle = np.einsum(pattern, weights, (high + low) / 2) + node.inputs[2].array
    radius = np.einsum(pattern, np.abs(weights, out=weights), (high - low) / 2)
    return np.stack([middle - radius, middle + radius])
