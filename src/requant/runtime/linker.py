"""A name that the runner still imports. `NativeRuntime` compiles for itself."""

from requant.ir import Graph


def compile_graph(graph: Graph) -> Graph:
    return graph
