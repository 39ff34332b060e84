"""Bringing a graph from any source to the one form that the quantizer expects.

Each tensor that is left is one more to round, so the fewer the better. Layers that are already
integer keep their arithmetic.
"""

import numpy as np

from requant.ir import Array, DType, Graph, Node, Op, Rewriter, Value, apply_rules, rebuild, rewrite
from requant.ir.rewrite import Replacement
from requant.ops import (
    BatchMatMul,
    Cast,
    Dequantize,
    FakeQuant,
    Movement,
    Opaque,
    Weighted,
    real_values,
)
from requant.passes.batch import keeping_batch_open
from requant.passes.fake_quant import FAKE_QUANT_RULES, pairs_to_fake_quant, warn_of_stacked_ranges
from requant.passes.fusion import AFFINE_RULES, FUSION_RULES
from requant.passes.loops import prune_loop, recurrence_by_scan
from requant.passes.movement import MOVEMENT_RULES
from requant.passes.patterns import ACTIVATION_RULES, EXPONENTIAL_RULES

_MOST_VALUES_GAINED = 2**22  # beyond this, a broadcast is better done when the model runs


@rewrite(Op)
def fold_constants(node: Node, b: Rewriter) -> list[Value] | None:
    gained = sum(v.type.size for v in node.outputs) - sum(v.type.size for v in set(node.inputs))
    if gained > _MOST_VALUES_GAINED or (arrays := fold(node)) is None:
        return None
    pairs = zip(arrays, node.outputs, strict=True)
    return [b.constant(data, value.dtype, value.type.quantization) for data, value in pairs]


@rewrite(Weighted, BatchMatMul)
def widen_hybrid_weights(node: Node, b: Rewriter) -> Value | None:
    """A float layer may store its weights as integers, to save space."""
    x, weights, *bias = node.inputs
    if not (x.dtype.is_float and weights.is_constant and weights.is_quantized):
        return None
    return b.add(node.op, x, b.constant(real_values(weights), name=weights.name), *bias)


def fold(node: Node) -> list[Array] | None:
    """The results of a node whose operands are all constant, where they can be known exactly.

    Integer kernels round in ways of their own, so codes are only moved or dequantized. A FakeQuant
    stays, because its range is a fact about the model.
    """
    if isinstance(node.op, Opaque | FakeQuant) or not all(v.is_constant for v in node.inputs):
        return None
    quantizations = {value.type.quantization for value in node.inputs + node.outputs} - {None}
    if isinstance(node.op, Dequantize):
        operands = [real_values(node.input)]
    elif not quantizations or (isinstance(node.op, Movement) and _moves_codes(node)):
        operands = [value.array for value in node.inputs]
    else:
        return None
    try:
        with np.errstate(all="ignore"):
            results = node.op.results(*operands)
            pairs = zip(results, node.outputs, strict=True)
            return [np.asarray(data, value.dtype.numpy, order="C") for data, value in pairs]
    except IndexError:  # the runtime will complain, should it get this far
        return None


def _moves_codes(node: Node) -> bool:
    """Whether the result holds nothing but the first operand's codes, at the same scale."""
    quantization = node.input.type.quantization
    is_kept = all(value.type.quantization == quantization for value in node.outputs)
    is_plain = len(node.inputs) == 1 and node.outputs[0].type.size <= node.input.type.size
    return is_kept and is_plain and quantization is not None and quantization.axis is None


def widen_halves(graph: Graph) -> Graph:
    """Fold float16 constants alone, which leaves the graph as it was before they were stored so."""

    @rewrite(Dequantize, Cast)
    def widen(node: Node, b: Rewriter) -> Replacement | None:
        return fold_constants.apply(node, b) if node.input.dtype is DType.FLOAT16 else None

    return apply_rules(graph, [widen])


_RULES = (
    fold_constants,
    widen_hybrid_weights,
    recurrence_by_scan,
    prune_loop,
    *FAKE_QUANT_RULES,
    *MOVEMENT_RULES,
    *FUSION_RULES,
    *AFFINE_RULES,
    *ACTIVATION_RULES,
    *EXPONENTIAL_RULES,
)


def simplify(graph: Graph) -> Graph:
    graph = pairs_to_fake_quant(graph)  # first, or folding would erase the weights' trained grids
    graph = keeping_batch_open(graph, lambda sized: apply_rules(merge_duplicates(sized), _RULES))
    warn_of_stacked_ranges(graph)
    return graph


def merge_duplicates(graph: Graph) -> Graph:
    """Compute once what several nodes compute alike. Each output keeps a node of its own."""
    seen: dict[object, tuple[Value, ...]] = {}
    outputs = set(graph.outputs.values())

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        if node.op.has_effects or not outputs.isdisjoint(node.outputs):
            return b.reconnect(node).outputs
        key = (node.op, tuple(map(b.mapped, node.inputs)), tuple(v.type for v in node.outputs))
        if key not in seen:
            seen[key] = b.reconnect(node).outputs
        return seen[key]

    return rebuild(graph, visit)
