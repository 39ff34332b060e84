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
    from requant.api import (
        Comparison,
        Executor,
        Explanation,
        Inspection,
        Model,
        Result,
        Verification,
        compare,
        convert,
        explain,
        inspect,
        load,
        quantize,
        run,
        verify,
    )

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


def __getattr__(name: str) -> object:
    """Load the interface on first use, so that `requant --help` need not import NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'requant' has no attribute {name!r}")
    with paused_collection():
        return getattr(import_module("requant.api"), name)
