"""Models with state meeting their samples: which inputs are states, and where streams start."""

import math
from collections.abc import Mapping

from requant.data import Samples, Source, open_samples
from requant.data.binding import lacking, named_arrays
from requant.ir import Graph
from requant.options import SampleOptions
from requant.passes.states import feeders, flags, infer_pairs, pair_states
from requant.runtime.base import Runtime
from requant.runtime.streams import ports_of, step_of, streamed
from requant.support.diagnostics import note
from requant.support.errors import SamplesError


def open_for(
    graph: Graph, source: Source, options: SampleOptions, signature: str | None
) -> Samples:
    """The samples for the inputs that are no states. With any state, they are streams."""
    samples = open_samples(source, graph.signals, options, signature)
    return samples.as_streams() if graph.states else samples


def implied_pairs(graph: Graph, source: Source, signature: str | None) -> dict[str, str]:
    """The output that feeds each input for which there are no samples."""
    if not (unfed := _unfed(graph, source, signature)):
        return {}
    if pairs := infer_pairs(graph, unfed):
        taken = flags({port: [output] for port, output in pairs.items()})
        note(f"The samples lack {', '.join(unfed)}, so they are streamed as with {taken}.")
        return pairs
    if likely := flags({port: feeders(graph, port) for port in unfed}):
        hint = f"If the model has state, say which output feeds which input, perhaps: {likely}"
    else:
        alone = ", ".join(port for port in unfed if not feeders(graph, port)) or "each"
        hint = f"No output has the shape and type to feed {alone} by --state IN=OUT."
    raise SamplesError(f"{lacking(source, unfed, list(source.arrays))}\n{hint}")


def _unfed(graph: Graph, source: Source, signature: str | None) -> list[str]:
    """Samples that name no input are for the only one that is no state, or is of their size."""
    arrays, signals = named_arrays(source, signature), graph.signals
    fed = [port for port in signals if port in arrays]
    if not fed and len(arrays) < len(signals) > 1:
        sizes = {math.prod(pieces[0].shape[1:]) for pieces in arrays.values()}
        fed = [port for port in signals if not feeders(graph, port)]
        fed = fed or [port for port, type in signals.items() if type.size in sizes]
        fed = fed if len(fed) == 1 else []
    return [port for port in signals if port not in fed] if fed else []


def with_pairs(runtime: Runtime, pairs: Mapping[str, str]) -> Runtime:
    """With these further states, where it has their inputs."""
    if not pairs:
        return runtime
    return streamed(step_of(runtime), pair_states(ports_of(runtime), pairs).states)


def fed_by(runtime: Runtime, source: Source, signature: str | None) -> Runtime:
    """With a state for each input that the samples lack."""
    return with_pairs(runtime, implied_pairs(ports_of(runtime), source, signature))


def port_pairs(graph: Graph) -> dict[str, str]:
    return {state.input: state.output for state in graph.states}
