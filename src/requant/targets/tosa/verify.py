"""Holding the executor against Arm's reference model, which runs in a child process."""

from importlib import metadata
from pathlib import Path

import numpy as np

from requant.formats.tosa import read_tosa
from requant.formats.tosa.program import Element
from requant.ir import Array, Batch, Graph
from requant.lowering import TOSA
from requant.runtime.batches import count_samples
from requant.runtime.runner import Runner
from requant.support import diagnostics, extras
from requant.support.files import read_file
from requant.targets.base import Check, Feed
from requant.targets.judges import RuntimeFailedError, call_in_child

_TITLE = "TOSA reference model"


def verify_tosa(path: Path, feed: Feed) -> list[Check]:
    data = read_file(path)
    graph = read_tosa(data, str(path)).graph()
    if not extras.is_installed("tosa_tools"):
        return [Check(_TITLE, "skipped", "the package tosa_tools is not installed")]
    name = f"{_TITLE} {metadata.version('tosa-tools')}"
    batch = feed(graph.input_types)
    try:
        theirs = run_reference(data, graph, batch)
    except RuntimeFailedError as failure:
        return [Check(name, "failed", f"it does not accept the graph: {failure}")]
    return [Check.exact(name, Runner(graph, TOSA).run(batch), theirs)]


def run_reference(flatbuffer: bytes, graph: Graph, batch: Batch) -> Batch:
    """The reference model's outputs for the file, whose ports are those of `graph`."""
    count = count_samples(batch, graph.inputs)
    signless = [
        batch[port].astype(Element.holding(value.dtype).dtype.numpy)
        for port, value in graph.inputs.items()
    ]
    rows = []
    with diagnostics.progress(f"Running the {_TITLE}", count) as advance:
        for i in range(count):
            rows.append(call_in_child(evaluate, flatbuffer, [each[i, ...] for each in signless]))
            advance(1)
    results = {}
    for (port, value), column in zip(graph.outputs.items(), zip(*rows, strict=True), strict=True):
        if column[0].size != value.type.size:
            raise RuntimeFailedError(f"It gives {column[0].size} values for {port}, {value.type}.")
        results[port] = np.stack(column).astype(value.dtype.numpy).reshape(count, *value.shape)
    return results


def evaluate(flatbuffer: bytes, inputs: list[Array]) -> list[Array]:
    """One sample, in this process. The reference model aborts it on some errors."""
    from tosa_tools import tosa_reference_model as reference

    outputs, status = reference.run(flatbuffer, inputs, tosa_level="EIGHTK")
    if status != reference.GraphStatus.TOSA_VALID:
        raise RuntimeError(f"Its verdict is {status.name}.")
    return list(outputs)
