"""TOSA 1.0's integer profile, computing what TFLite Micro does, as a .tosa file or as MLIR text."""

from dataclasses import replace

import numpy as np

from requant.formats.tosa import encode, to_flatbuffer, to_mlir
from requant.ir import Batch, Graph, Model
from requant.legalize import close_batch
from requant.lowering import TOSA as ARITHMETIC
from requant.lowering import lower
from requant.runtime.graph import GraphRuntime
from requant.support import diagnostics
from requant.support.wording import counted
from requant.targets.base import Target, WriteOptions, ports_after
from requant.targets.tflite import MICRO
from requant.targets.tosa.compiler import legalize_graph
from requant.targets.tosa.cures import rounding_once
from requant.targets.tosa.limits import OPERATOR_LIMITS
from requant.targets.tosa.verify import verify_tosa


def _legalize(graph: Graph, options: WriteOptions) -> Graph:
    for port in sorted(graph.open_batch):
        shape = ",".join(map(str, graph.inputs[port].shape[1:]))
        diagnostics.note(
            f"TOSA's shapes are static, so the open batch of {port} is now 1. "
            f"For another, pass --input-shape {port}=N,{shape}."
        )
    legal = legalize_graph(graph, single_rounding=options.single_rounding)
    if options.single_rounding and options.feed:
        _report_movement(graph, options.feed(graph.input_types))
    return legal


def _serialize(model: Model, options: WriteOptions) -> bytes:
    program = encode(model.graph())
    extensions = ", ".join(f"EXT-{name.upper()}" for name in program.extensions) or "none"
    diagnostics.note(f"TOSA 1.0, profile PRO-INT, level 8K. Extensions needed: {extensions}.")
    return to_mlir(program) if options.suffix == ".mlir" else to_flatbuffer(program)


def _report_movement(graph: Graph, batch: Batch) -> None:
    double = lower(graph, ARITHMETIC)
    before, after = (
        GraphRuntime(each, ARITHMETIC).run(batch) for each in (double, rounding_once(double))
    )
    for port in before:
        gaps = np.abs(after[port].astype(np.int64) - before[port])
        diagnostics.note(
            f"Single rounding moves {np.count_nonzero(gaps):,} of {gaps.size:,} values of {port} "
            f"({counted(len(gaps), 'sample')}), by at most {counted(gaps.max(initial=0), 'code')}."
        )


TOSA = Target(
    replace(
        MICRO.description, name="tosa", like="tosa", limits=OPERATOR_LIMITS, runs_in_litert=False
    ),
    (".tosa", ".mlir"),
    _legalize,
    _serialize,
    verify_tosa,
    ports=ports_after(lambda graph: close_batch(OPERATOR_LIMITS.prepare(graph))),
)
