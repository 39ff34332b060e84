"""What QNN asks of the quantizer.

Scales are solved for int8 and int16, so that LiteRT's arithmetic can stand in for the HTP's while
they are refined. The writer then moves each zero point to the unsigned twin, which loses nothing.
"""

from dataclasses import replace

from requant import ops
from requant.ir import DType, Graph, Node, apply_rules
from requant.legalize import where_declined
from requant.legalize.arithmetic import ARITHMETIC_RULES
from requant.quantizer.description import INT8_STORAGE, INT16_STORAGE
from requant.quantizer.layers import LayerTypes
from requant.targets.qnn.support import NO_FLOAT, casts_plain_values, declined
from requant.targets.tflite.descriptions import LITERT_DESCRIPTION

_NEED_A_STAND_IN = (ops.Pointwise, ops.Binary, ops.Normalization, ops.ArgExtreme)


def _declines(node: Node, types: LayerTypes) -> str | None:
    if types.activations.is_float:
        return None if casts_plain_values(node) else NO_FLOAT
    if isinstance(node.op, _NEED_A_STAND_IN) and LITERT_DESCRIPTION.declines(node, types):
        return f"requant cannot predict it in {types.activations}"
    return declined(node)


def _legalize(graph: Graph, activations: DType) -> Graph:
    rules = where_declined(ARITHMETIC_RULES, lambda node: _declines(node, LayerTypes(activations)))
    return apply_rules(replace(graph, open_batch=frozenset()), rules)


DESCRIPTION = replace(
    LITERT_DESCRIPTION,
    name="qnn",
    legalize=_legalize,
    declines=_declines,
    storage={DType.INT8: INT8_STORAGE, DType.INT16: replace(INT16_STORAGE, bias=DType.INT32)},
    fuses_casts=True,
)
