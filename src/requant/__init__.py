"""A quantization compiler for neural networks on small devices.

The names below are the public interface. Everything in a submodule may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from requant.collector import paused_collection
from requant.diagnostics import RequantWarning
from requant.errors import (
    MissingExtraError,
    ModelError,
    OutputError,
    RequantError,
    SamplesError,
    UnsupportedError,
    UsageError,
)
from requant.version import __version__ as __version__

if TYPE_CHECKING:
    from requant.analysis.compare import Comparison
    from requant.analysis.explain import Explanation
    from requant.api.comparing import compare
    from requant.api.executor import Executor
    from requant.api.inspecting import Inspection, inspect
    from requant.api.models import load
    from requant.api.quantizing import convert, explain, quantize
    from requant.api.result import Result
    from requant.api.running import run
    from requant.api.verifying import Verification, verify
    from requant.ir import Model

__all__ = [
    "Comparison",
    "Executor",
    "Explanation",
    "Inspection",
    "MissingExtraError",
    "Model",
    "ModelError",
    "OutputError",
    "RequantError",
    "RequantWarning",
    "Result",
    "SamplesError",
    "UnsupportedError",
    "UsageError",
    "Verification",
    "compare",
    "convert",
    "explain",
    "inspect",
    "load",
    "quantize",
    "run",
    "verify",
]

_HOMES = {
    "Comparison": "analysis.compare",
    "Executor": "api.executor",
    "Explanation": "analysis.explain",
    "Inspection": "api.inspecting",
    "Model": "ir",
    "Result": "api.result",
    "Verification": "api.verifying",
    "compare": "api.comparing",
    "convert": "api.quantizing",
    "explain": "api.quantizing",
    "inspect": "api.inspecting",
    "load": "api.models",
    "quantize": "api.quantizing",
    "run": "api.running",
    "verify": "api.verifying",
}


def __getattr__(name: str) -> object:
    """Load each name on first use, so that a command imports only what it needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'requant' has no attribute {name!r}")
    with paused_collection():
        return getattr(import_module(f"requant.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
