"""A quantization compiler for neural networks on small devices.

The names below are the public interface. Everything in a submodule may change.
"""

from requant.analysis.compare import Comparison
from requant.analysis.explain import Explanation
from requant.api.arguments import load
from requant.api.compare import compare
from requant.api.inspect import Inspection, inspect
from requant.api.quantize import convert, explain, quantize
from requant.api.result import Result
from requant.api.run import Executor, run
from requant.api.verify import Verification, verify
from requant.ir import Model
from requant.support.diagnostics import RequantWarning
from requant.support.errors import (
    MissingExtraError,
    ModelError,
    OutputError,
    RequantError,
    SamplesError,
    UnsupportedError,
    UsageError,
)
from requant.version import __version__ as __version__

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
