"""Operators spelled with other operators, for targets that lack a kernel.

Each rule applies wherever it can. A target picks some, and `where_declined` confines them to the
nodes that it cannot run. Those in `movement` and `ranks` are exact on codes too; those in
`arithmetic` make tensors that need ranges, so they come before calibration.
"""

from collections.abc import Callable, Iterable
from functools import wraps

from requant.ir import Node, Rewriter, Rule
from requant.ir.rewrite import Replacement
from requant.ops import Movement


def where_declined(rules: Iterable[Rule], declines: Callable[[Node], object]) -> list[Rule]:
    """`rules`, for the nodes that a target declines.

    A rule does not apply if the target also declines the arithmetic that it would bring in, since
    one layer in float is better than several.
    """

    def confine(rule: Rule) -> Rule:
        @wraps(rule.apply)
        def apply(node: Node, b: Rewriter) -> Replacement | None:
            first = len(b.nodes)
            found = rule.apply(node, b) if declines(node) else None
            new = (n for n in b.nodes[first:] if not isinstance(n.op, Movement | type(node.op)))
            return None if any(map(declines, new)) else found

        return Rule(rule.ops, apply)

    return list(map(confine, rules))
