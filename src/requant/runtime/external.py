"""Other people's runtimes, which vouch for ours. They run in a child process, as they can abort."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Generic, TypeVar

import numpy as np

from requant.ir import Array, Batch
from requant.runtime.base import Ports
from requant.runtime.batches import count_samples, empty_batch
from requant.support.processes import RuntimeFailedError, call_in_child

ModelT = TypeVar("ModelT")
Rows = Sequence[Sequence[Array]]
"""For each sample, an array for each port, in order."""


@dataclass(frozen=True)
class ExternalRuntime(Generic[ModelT]):
    """Whatever goes wrong in it raises `RuntimeFailedError`."""

    evaluate: Callable[[ModelT, Rows], Rows]
    """A module's own function, which the child calls."""
    model: ModelT
    inputs: Ports
    outputs: Ports

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self.inputs)
        samples = [[batch[port][i, ...] for port in self.inputs] for i in range(count)]
        results = empty_batch(self.outputs, count)
        for i, row in enumerate(call_in_child(self.evaluate, self.model, samples)):
            for (port, type), array in zip(self.outputs.items(), row, strict=True):
                if (array.dtype, array.size) != (type.dtype.numpy, type.size):
                    found = f"{array.dtype}{list(array.shape)}"
                    raise RuntimeFailedError(f"It gives {port} as {found}, not {type}.")
                results[port][i] = np.reshape(array, type.shape)
        return results


def with_version(title: str, package: str) -> str:
    """A runtime's name, with the version if it is installed: arithmetic varies by version."""
    try:
        return f"{title} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return title
