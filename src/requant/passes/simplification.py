"""Bringing a graph from any source to the one form that the quantizer expects.

Each tensor that is left is one more to round, so the fewer the better. Layers that are already
integer keep their arithmetic.
"""

from requant.ir import Graph, Node, Rewriter, Value, apply_rules, rebuild
from requant.passes.activations import ACTIVATION_RULES, EXPONENTIAL_RULES
from requant.passes.batch import keeping_batch_open
from requant.passes.constants import fold_constants, widen_hybrid_weights
from requant.passes.fake_quant import FAKE_QUANT_RULES, pairs_to_fake_quant, warn_of_stacked_ranges
from requant.passes.fusion import AFFINE_RULES, FUSION_RULES
from requant.passes.movement import MOVEMENT_RULES

_RULES = (
    fold_constants,
    widen_hybrid_weights,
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
