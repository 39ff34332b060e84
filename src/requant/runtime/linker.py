"""What the runner imports."""

from requant.runtime.native import compile_graph

__all__ = ["compile_graph"]
