"""One face for all that can be run on samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from requant.ir import Batch, TensorType

DEFAULT_LIKE = "litert-reference"

Result = TypeVar("Result")
Worker = Callable[[Batch, int], Result]
"""It takes a batch, and the number of its first sample for messages."""


@dataclass(frozen=True)
class Program:
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    signature: str | None = field(default=None, kw_only=True)
    """The key of the entry point that it was taken from."""

    def start(self) -> Worker[Batch]:
        """Make it ready to run in this process."""
        raise NotImplementedError
