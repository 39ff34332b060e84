"""What the rest of requant needs to know of a target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol, Self

import numpy as np

from requant.backends.c.array import CArray
from requant.backends.c.compiler import Footprint
from requant.ir import Batch, Graph, Model, TensorType
from requant.options import ConvertOptions
from requant.quantizer.problem import Description
from requant.support import diagnostics
from requant.support.errors import Refusal, UnsupportedError, UsageError

Artifact = bytes | Mapping[str, bytes] | CArray
"""A file's contents, a folder's by file name, or source code that awaits its name."""

DEFAULT_SIGNATURE = "serving_default"


class Feed(Protocol):
    def __call__(self, inputs: Mapping[str, TensorType], signature: str | None = None) -> Batch:
        """A few samples for the inputs of an entry point: the user's, or seeded noise."""


@dataclass(frozen=True, kw_only=True)
class WriteOptions(ConvertOptions):
    suffix: str = ""
    """The output's suffix, in lower case, for a target with several formats."""
    feed: Feed | None = None
    """Samples on which to measure what legalizing the model changed."""
    class_names: Sequence[str] = ()
    """Those of the samples' labels, for a target that writes C."""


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
    instructions: int | None = None
    """Of one run, where an emulator counted them."""

    @classmethod
    def not_run(cls, runtime: str, why: str, is_fatal: bool) -> Self:
        """That is fatal if the runtime is the target's own, or if it crashed or hung."""
        return cls(runtime, "failed" if is_fatal else "skipped", why)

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
    description: Description
    """What the quantizer is handed."""
    suffixes: tuple[str, ...]
    """What its files end in, the usual one first. A target that writes a folder has none."""
    legalize: Callable[[Graph, WriteOptions], Graph]
    """A finished graph, whoever quantized it, within the target's limits; or `UnsupportedError`."""
    serialize: Callable[[Model, WriteOptions], Artifact]
    """For a model whose graphs are legal."""
    verify: Callable[[Path, Feed], Sequence[Check]] | None = None
    """Check a written file on each real runtime that is installed."""
    ports: Callable[[Graph, WriteOptions], Graph] = lambda graph, options: graph
    """A graph with the written file's ports, where their types or layouts are the target's own."""
    cpu_layers: Callable[[Graph], Sequence[Refusal]] = lambda graph: ()
    """For an NPU, the layers that it leaves to the CPU."""
    slow_layers: Callable[[Graph], Sequence[Refusal]] = lambda graph: ()
    """For LiteRT, the layers that XNNPACK leaves to slower kernels."""
    footprint: Callable[[Graph, WriteOptions], Footprint] | None = None
    """For generated code, what a legal graph takes of the device."""
    is_exact: bool = True
    """Whether `like` predicts it exactly."""
    has_signatures: bool = False
    """Whether its files hold several graphs."""
    state_as: Literal["ports", "variables", "either"] = "ports"
    """How its files hold a state. With either, that is as the source did."""

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def like(self) -> str:
        return self.description.like

    def entry_points(self, model: Model, signature: str | None) -> Model:
        """The part of a model that is to be written: the signature named, or all that fits."""
        if signature is None:
            if self.has_signatures or len(model.graphs) == 1:
                return model
            signature, keys = DEFAULT_SIGNATURE, [each.key for each in model.signatures]
            if signature not in keys:
                raise UsageError(
                    f"{self.name} holds one graph, and {model.source} has several: "
                    f"{', '.join(keys)}. Choose one with --signature."
                )
            diagnostics.note(
                f"{self.name} holds one graph, so only {signature} is written. "
                "--signature picks another."
            )
        graph = model.graph(signature)
        kept = tuple(replace(each, graph=0) for each in model.signatures if each.key == signature)
        # Metadata describes graphs by their place in the file.
        metadata = model.metadata if graph is model.graph() else {}
        return replace(model, graphs=(graph,), signatures=kept, metadata=metadata)

    def with_own_states(self, graph: Graph) -> Graph:
        if self.state_as == "either":
            return graph
        for state in graph.states if self.state_as == "ports" else ():
            if state.is_variable:
                diagnostics.note(
                    f"{self.name} has no variables, so feed the output {state.output} back to the "
                    f"input {state.input}."
                )
            if state.initial is not None:
                codes = state.start(graph.inputs[state.input].type).ravel().tolist()
                listed = codes[0] if len(set(codes)) == 1 else codes
                diagnostics.warn(f"{state.input} does not start at zero. Fill it with {listed}.")
        return graph.with_state_as(variables=self.state_as == "variables")

    def write(self, model: Model, options: WriteOptions) -> Artifact:
        model = self.entry_points(model, options.signature).map(self.with_own_states)
        return self.serialize(model.map(lambda graph: self.legalize(graph, options)), options)

    def footprint_of(self, model: Model, options: WriteOptions) -> Footprint | None:
        if self.footprint is None:
            return None
        with diagnostics.collect_remarks():
            return self.footprint(
                self.legalize(self.with_own_states(model.graph()), options), options
            )

    def refusals(self, graph: Graph) -> Sequence[Refusal]:
        """The layers for which `write` would fail."""
        try:
            with diagnostics.collect_remarks():
                self.legalize(graph, WriteOptions())
        except UnsupportedError as error:
            return error.refusals
        return ()


def refuse(target: str, refusals: Sequence[Refusal]) -> None:
    """Raise `UnsupportedError`, if there are any."""
    if refusals:
        advice = "Quantize the float model for this target, or cut them off with --outputs."
        raise UnsupportedError(f"{target} cannot run these layers:", refusals, advice)


def ports_after(transform: Callable[[Graph], Graph]) -> Callable[[Graph, WriteOptions], Graph]:
    """`Target.ports`, for a target whose legalization changes them by this pass alone."""

    def ports(graph: Graph, options: WriteOptions) -> Graph:
        with diagnostics.collect_remarks():  # legalizing has said it all
            return transform(graph)

    return ports
