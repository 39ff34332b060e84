"""The public functions. Each command of the command line is a thin shell over one of them."""

from requant.analysis.compare import Comparison
from requant.analysis.explain import Explanation
from requant.api.comparing import compare
from requant.api.inspecting import Inspection, inspect
from requant.api.models import load
from requant.api.quantizing import convert, explain, quantize
from requant.api.result import Result
from requant.api.running import Executor, run
from requant.api.verifying import Verification, verify
from requant.ir import Model

__all__ = [
    "Comparison",
    "Executor",
    "Explanation",
    "Inspection",
    "Model",
    "Result",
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
