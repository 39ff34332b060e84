"""What the rest of requant needs to know of a target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np

from requant.ir import Batch, Graph, Model, TensorType
from requant.support import diagnostics
from requant.support.errors import Refusal

if TYPE_CHECKING:
    from requant.quantizer.description import Description

REFUSAL_ADVICE = "Quantize the float model for this target, or cut them off with --outputs."
"""The next step when a target cannot run some layers of a finished model."""

Artifact = bytes | Mapping[str, bytes]
"""A file's contents, or a folder's by file name."""


class Feed(Protocol):
    def __call__(self, inputs: Mapping[str, TensorType], signature: str | None = None) -> Batch:
        """A few samples for the inputs of an entry point: the user's, or seeded noise."""


@dataclass(frozen=True)
class WriteOptions:
    suffix: str = ""
    """The output's suffix, in lower case, for a target with several spellings."""
    keep_layout: bool = False
    single_rounding: bool = False
    input_type: str | None = None
    """What the user asked for, if anything. So too for `output_type`."""
    output_type: str | None = None
    feed: Feed | None = None
    """Samples on which to measure what fitting the model to the target changed."""


@dataclass(frozen=True)
class Check:
    """Our prediction beside one real runtime."""

    runtime: str
    """Its name and version."""
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    """Why it failed or was skipped, or what distance it was allowed."""
    compared: int = 0
    differing: int = 0
    largest_difference: float = 0

    @classmethod
    def exact(cls, runtime: str, ours: Batch, theirs: Batch) -> Self:
        """It passes only if every value is the same."""
        gaps = [np.abs(ours[port].astype(np.float64) - theirs[port]).ravel() for port in ours]
        gap = np.concatenate(gaps)
        differing = int(np.count_nonzero(gap))
        status: Literal["passed", "failed"] = "failed" if differing else "passed"
        return cls(runtime, status, "", gap.size, differing, float(gap.max(initial=0)))


@dataclass(frozen=True)
class Target:
    name: str
    description: "Description"
    """What the quantizer is handed."""
    like: str
    """The arithmetic that predicts it: exactly, unless `is_exact` says otherwise."""
    refusals: Callable[[Graph], Sequence[Refusal]]
    """The layers of a quantized graph that it cannot take (or, for an NPU, leaves to the CPU)."""
    write: Callable[[Model, WriteOptions], Artifact]
    """Fit a model, whoever quantized it, to the target, or raise `UnsupportedError`."""
    verify: Callable[[Path, Feed], Sequence[Check]] | None = None
    """Check a written file on each real runtime that is installed."""
    is_exact: bool = True
    ports: Callable[[Graph, WriteOptions], Graph] = lambda graph, options: graph
    """A graph with the written file's ports, where their types or layouts are the target's own."""
    refusing: str = "declines"
    """What it does with the layers of `refusals`, as in "it declines 3 layers"."""


def first_graph(model: Model, target: str) -> Graph:
    if left_out := [each.key for each in model.signatures if each.graph != 0]:
        diagnostics.warn(
            f"{target} holds one graph, so these signatures are left out: {', '.join(left_out)}. "
            "Export each as a model of its own."
        )
    return model.graph()
