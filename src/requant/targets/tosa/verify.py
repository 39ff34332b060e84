"""Holding the executor against Arm's reference model, which runs in a child process."""

from collections.abc import Sequence
from pathlib import Path

from requant.formats.tosa import read_tosa
from requant.formats.tosa.program import Element
from requant.ir import Array, Batch, DType, Graph
from requant.lowering import TOSA
from requant.runtime.base import Runtime
from requant.runtime.batches import count_samples, empty_batch
from requant.runtime.external import ExternalRuntime, Rows, with_version
from requant.runtime.graph import GraphRuntime
from requant.support import diagnostics, extras
from requant.support.files import read_file
from requant.support.processes import RuntimeFailedError
from requant.targets.base import Check, Feed

_TITLE = "TOSA reference model"


def verify_tosa(path: Path, feed: Feed) -> list[Check]:
    data = read_file(path)
    graph = read_tosa(data, str(path)).graph()
    if not extras.is_installed("tosa_tools"):
        return [Check(_TITLE, "failed", "the package tosa_tools is not installed")]
    name = with_version(_TITLE, "tosa_tools")
    batch = feed(graph.input_types)
    try:
        theirs = run_reference(data, graph, batch)
    except RuntimeFailedError as failure:
        return [Check(name, "failed", f"it does not accept the graph: {failure}")]
    return [Check.exact(name, GraphRuntime(graph, TOSA).run(batch), theirs)]


def load_reference(flatbuffer: bytes, graph: Graph) -> Runtime:
    """The reference model on a file whose ports are those of `graph`."""
    dtypes = [value.dtype for value in graph.outputs.values()]
    return ExternalRuntime(_evaluate, (flatbuffer, dtypes), graph.input_types, graph.output_types)


def run_reference(flatbuffer: bytes, graph: Graph, batch: Batch) -> Batch:
    """A sample at a time, with progress, as the reference model is slow."""
    runtime, count = load_reference(flatbuffer, graph), count_samples(batch, graph.inputs)
    results = empty_batch(graph.outputs, count)
    with diagnostics.progress(f"Running the {_TITLE}", count) as advance:
        for i in range(count):
            sample = {port: values[i : i + 1] for port, values in batch.items()}
            for port, values in runtime.run(sample, i).items():
                results[port][i] = values[0]
            advance(1)
    return results


def _evaluate(model: tuple[bytes, Sequence[DType]], samples: Rows) -> Rows:
    from tosa_tools import tosa_reference_model as reference

    flatbuffer, dtypes = model
    rows = []
    for sample in samples:
        outputs, status = reference.run(
            flatbuffer, list(map(_signless, sample)), tosa_level="EIGHTK"
        )
        if status != reference.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"Its verdict is {status.name}.")
        rows.append([y.astype(dtype.numpy) for y, dtype in zip(outputs, dtypes, strict=True)])
    return rows


def _signless(values: Array) -> Array:
    return values.astype(Element.holding(DType(values.dtype.name)).dtype.numpy)
