"""Spelling gates and batch norms so that a scale for each channel can pass through them.

SiLU, hard swish and GELU are z * g(z), where the gate g must see z at its true size. If it reads z
through a factor for each channel, z * g(c z), then c can undo any scaling of z, and the scaling
passes on to the next layer's weights. A depthwise convolution of one tap is such a factor. Unlike
a Mul it has a weight scale for each channel, so c is exact; it adds an offset and clamps in the
same step; and every target has a fast kernel for it.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import DType, Graph, Node, Rewriter, Value, rebuild
from requant.ir.rewrite import Replacement
from requant.numerics.windows import Window
from requant.passes.batch import open_shapes
from requant.passes.fusion import Affine, as_affine, per_channel
from requant.passes.matching import made_by
from requant.quantizer.relevance import is_silu, unsaturated

_GELU_SLOPE = 1.702
"""GELU is within 0.021 of z * logistic(1.702 z), which is less than a usual int8 step."""


class Opened(NamedTuple):
    graph: Graph
    floors: Mapping[str, float]
    """For each tensor that only a gate reads, the value below which the gate is shut."""


def open_gates(graph: Graph, free: Set[str]) -> Opened:
    """Respell each gate and batch norm that reads and writes `free` tensors."""
    opening = _Opening(graph, free)
    return Opened(rebuild(graph, opening.visit), opening.floors)


class _Opening:
    def __init__(self, graph: Graph, free: Set[str]) -> None:
        self._graph, self._free, self._open_shapes = graph, free, open_shapes(graph)
        self.floors: dict[str, float] = {}

    def visit(self, node: Node, b: Rewriter) -> Replacement:
        respelled = self._sixth(node, b) or self._gate(node, b) or self._batch_norm(node, b)
        return respelled or b.reconnect(node).outputs

    def _sixth(self, node: Node, b: Rewriter) -> Value | None:
        """Hard swish is z * relu6(z + 3) / 6, and the layer that makes z can take the sixth."""
        readers = (reader for value in node.outputs for reader in self._graph.users[value])
        if not any(isinstance(each.op, ops.HardSwish) and self._gated(each) for each in readers):
            return None
        x, *parameters = map(b.mapped, node.inputs)
        return b.add(node.op, x, *(b.constant(each.array / 6) for each in parameters))

    def _gate(self, node: Node, b: Rewriter) -> Value | None:
        found = self._gated(node)
        if found is None:
            return None
        z, product = found
        floor = unsaturated(product, DType.INT8.bits).low
        x = b.mapped(z)
        match node.op:
            case ops.Logistic():
                result = b.add(node.op, self._by_channel(b, Affine(x), z))
            case ops.Gelu():
                slope = self._by_channel(b, Affine(x, np.array(_GELU_SLOPE)), z)
                result = b.add(ops.Mul(), x, b.add(ops.Logistic(), slope))
            case _:
                floor /= 6
                ramp = Affine(x, np.array(6), np.array(3), ops.RELU6)
                result = b.add(ops.Mul(), x, self._by_channel(b, ramp, z))
        self.floors[z.name] = floor
        return result

    def _gated(self, node: Node) -> tuple[Value, Node] | None:
        """The z of a gate, and the node that gives z * g(z)."""
        if not isinstance(node.op, ops.Logistic | ops.Gelu | ops.HardSwish):
            return None
        z, users, product = node.input, self._graph.users, node
        if isinstance(node.op, ops.Logistic):
            readers = users[node.output]
            if len(readers) != 1 or not is_silu(readers[0]):
                return None
            (product,) = readers
        layer = made_by(z, ops.Weighted)
        is_plain = layer and layer.op.activation == ops.UNCLAMPED
        is_private = set(users[z]) <= {node, product}
        is_free = z.name in self._free and product.output.name in self._free
        return (z, product) if is_plain and is_private and is_free else None

    def _batch_norm(self, node: Node, b: Rewriter) -> Value | None:
        """A factor and an offset by channel, which no layer before them could take."""
        affine = as_affine(node)
        if affine is None or not {affine.x.name, node.output.name} <= self._free:
            return None
        inner = as_affine(affine.x.producer)
        if inner and inner.activation == ops.UNCLAMPED and len(self._graph.users[affine.x]) == 1:
            affine = affine.after(inner)
        channels = node.output.shape[-1] if node.output.rank else 1
        factors, offsets = (per_channel(x, channels) for x in (affine.factor, affine.offset))
        if factors is None or offsets is None or (factors == factors[0]).all():
            return None
        mapped = Affine(b.mapped(affine.x), factors, offsets, affine.activation)
        return self._by_channel(b, mapped, node.output)

    def _by_channel(self, b: Rewriter, affine: Affine, like: Value) -> Value:
        """`like` is a tensor of the source that has the same shape."""
        x, channels = affine.x, like.shape[-1]
        if like.rank != 4:
            rows = (-1, 1) if like.name in self._open_shapes else (1, like.type.size // channels)
            x = b.add(ops.Reshape((*rows, 1, channels)), x)
        weights = b.constant(np.full((1, 1, 1, channels), affine.factor, np.float32))
        bias = b.constant(np.full(channels, affine.offset, np.float32))
        op = ops.DepthwiseConv2D(Window((1, 1)), activation=affine.activation)
        y = b.add(op, x, weights, bias)
        if like.rank != 4:
            y = b.add(ops.Reshape(self._open_shapes.get(like.name, like.shape)), y)
        return y
