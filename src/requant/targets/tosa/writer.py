"""A model as a .tosa file or as MLIR text."""

from dataclasses import replace

import numpy as np

from requant.formats.tosa import to_flatbuffer, to_mlir
from requant.ir import Batch, DType, Graph, Model
from requant.lowering import TOSA, lower
from requant.runtime.runner import Runner
from requant.support import diagnostics
from requant.support.wording import counted
from requant.targets.base import WriteOptions, first_graph
from requant.targets.tosa.compiler import compile_graph
from requant.targets.tosa.legalize.indices import narrow_indices
from requant.targets.tosa.legalize.rescales import rounding_once


def write_tosa(model: Model, options: WriteOptions) -> bytes:
    graph = _only_graph(model)
    program = compile_graph(graph, single_rounding=options.single_rounding)
    if options.single_rounding and options.feed:
        _report_movement(graph, options.feed(graph.input_types))
    extensions = ", ".join(f"EXT-{name.upper()}" for name in program.extensions) or "none"
    diagnostics.note(f"TOSA 1.0, profile PRO-INT, level 8K. Extensions needed: {extensions}.")
    return to_mlir(program) if options.suffix == ".mlir" else to_flatbuffer(program)


def written_ports(graph: Graph, options: WriteOptions) -> Graph:
    """A graph with the file's ports: a batch of a fixed size, and int32 indices."""
    ports = (*graph.inputs.values(), *graph.outputs.values())
    if any(value.dtype is DType.INT64 for value in ports):
        with diagnostics.collect_remarks():
            graph = narrow_indices(lower(graph, TOSA))
    return replace(graph, open_batch=frozenset())


def _only_graph(model: Model) -> Graph:
    graph = first_graph(model, "A TOSA file")
    for port in sorted(graph.open_batch):
        shape = ",".join(map(str, graph.inputs[port].shape[1:]))
        diagnostics.note(
            f"TOSA's shapes are static, so the open batch of {port} is now 1. "
            f"For another, pass --input-shape {port}=N,{shape}."
        )
    return graph


def _report_movement(graph: Graph, batch: Batch) -> None:
    double = lower(graph, TOSA)
    before, after = (Runner(each, TOSA).run(batch) for each in (double, rounding_once(double)))
    for port in before:
        gaps = np.abs(after[port].astype(np.int64) - before[port])
        diagnostics.note(
            f"Single rounding moves {np.count_nonzero(gaps):,} of {gaps.size:,} values of {port} "
            f"({counted(len(gaps), 'sample')}), by at most {counted(gaps.max(initial=0), 'code')}."
        )
