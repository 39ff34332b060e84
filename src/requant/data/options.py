"""What the user may give as samples, and say about how they are read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from requant.ir import Array
from requant.support.errors import UsageError, suggest
from requant.support.files import PathLike

SamplesLike = PathLike | Array | Mapping[str, Array] | Iterable[Any] | Callable[[], Iterable[Any]]
Resizing = Literal["stretch", "crop", "letterbox"]


@dataclass(frozen=True)
class SampleOptions:
    """Samples become (x - mean) / std; each is one value, or one per channel."""

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    resize: Resizing | None = None
    bgr: bool = False
    labels: PathLike | Sequence[int] | Array | None = None

    def __post_init__(self) -> None:
        if self.mean is not None and not _are_finite(self.mean):
            raise UsageError(f"--mean cannot be {self.mean!r}. Give finite numbers.")
        if self.std is not None and not (_are_finite(self.std) and np.all(self.std)):
            raise UsageError(f"--std cannot be {self.std!r}. Give finite numbers other than 0.")
        if self.resize not in (None, *get_args(Resizing)):
            hint = suggest(str(self.resize), get_args(Resizing))
            raise UsageError(f"--resize cannot be {self.resize!r}. {hint}")

    @property
    def normalizes(self) -> bool:
        return self.mean is not None or self.std is not None


def _are_finite(numbers: object) -> bool:
    values = np.asarray(numbers)
    return values.dtype.kind in "iuf" and bool(np.isfinite(values).all())
