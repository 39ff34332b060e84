"""Rewrites from any primitives into those that are one TOSA operator each. The codes stay."""

from collections.abc import Container

from requant.ir import Graph, apply_rules
from requant.targets.tosa.legalize import elementwise, movement, products, rescales, tables
from requant.targets.tosa.legalize.indices import narrow_indices
from requant.targets.tosa.legalize.ranges import guard_ranges
from requant.targets.tosa.legalize.signs import to_signed

_RULES = (*products.RULES, *tables.RULES, *rescales.RULES, *elementwise.RULES, *movement.RULES)


def legalize(graph: Graph, int4_layers: Container[str] = ()) -> Graph:
    graph = to_signed(narrow_indices(graph))
    graph = guard_ranges(apply_rules(graph, _RULES))
    # By now, groups that a rescale follows have been split together with it.
    return apply_rules(
        graph, (*_RULES, products.convolve_each_group, products.restore_int4(int4_layers))
    )
