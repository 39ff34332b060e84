"""For formats that hold one graph."""

from requant import diagnostics
from requant.ir import Graph, Model


def first_graph(model: Model, target: str) -> Graph:
    if left_out := [each.key for each in model.signatures if each.graph != 0]:
        diagnostics.warn(
            f"{target} holds one graph, so these signatures are left out: {', '.join(left_out)}. "
            "Export each as a model of its own."
        )
    return model.graph()
