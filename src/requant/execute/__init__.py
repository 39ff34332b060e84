"""Running graphs: primitives on generated vector code or NumPy, and the rest on LiteRT."""

from requant.execute.floating import FloatRunner
from requant.execute.runner import Engine, Runner

__all__ = ["Engine", "FloatRunner", "Runner"]
