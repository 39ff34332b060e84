"""The one face of all that runs a model."""

from collections.abc import Callable, Mapping
from typing import Protocol

from requant.ir import Batch, Graph, TensorType

Ports = Mapping[str, TensorType]


class Runtime(Protocol):
    """A model that is ready to run.

    One that is sent to a cluster pickles as what it was made from, and is made again there.
    """

    @property
    def inputs(self) -> Ports: ...

    @property
    def outputs(self) -> Ports: ...

    def run(self, batch: Batch, first: int = 0) -> Batch:
        """The outputs for each sample, from a fresh state. Messages number them from `first`."""


RuntimeFactory = Callable[[Graph], Runtime]
