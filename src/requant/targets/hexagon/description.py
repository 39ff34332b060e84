"""What Hexagon NN asks of the quantizer. LiteRT's int8 arithmetic stands in for the library's."""

from dataclasses import replace

from requant import ops
from requant.ir import DType, Graph, Node, apply_rules
from requant.legalize import where_declined
from requant.legalize.arithmetic import ARITHMETIC_RULES
from requant.legalize.ranks import RANK_RULES
from requant.legalize.tflite import pad_before_average_pool
from requant.quantizer.description import INT8_STORAGE
from requant.quantizer.layers import LayerTypes
from requant.targets.hexagon.filters import MIN_CHANNEL_RATIO
from requant.targets.hexagon.support import declined
from requant.targets.tflite.descriptions import LITERT_DESCRIPTION

_BETTER_COMPOSED = (ops.Neg, ops.Square, ops.SquaredDifference)
"""The stand-in lacks the first two, and the last one's difference deserves a range of its own."""


def _legalize(graph: Graph, activations: DType) -> Graph:
    composing = where_declined(
        ARITHMETIC_RULES, lambda node: isinstance(node.op, _BETTER_COMPOSED) or declined(node)
    )
    rules = (*RANK_RULES, pad_before_average_pool, *composing)
    return apply_rules(replace(graph, open_batch=frozenset()), rules)


def _declines(node: Node, types: LayerTypes) -> str | None:
    if types.activations.is_float:
        return "the library computes only on 8-bit codes"
    return declined(node)


DESCRIPTION = replace(
    LITERT_DESCRIPTION,
    name="hexagon-nn",
    legalize=_legalize,
    declines=_declines,
    storage={DType.INT8: INT8_STORAGE},
    weights=(DType.INT8,),
    min_channel_ratio=MIN_CHANNEL_RATIO,
)
