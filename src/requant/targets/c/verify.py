"""Compiling a folder of generated C, and holding what it computes against the executor."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from requant.formats.c_folder import CFolder
from requant.formats.loading import load_model
from requant.ir import Batch, Graph
from requant.lowering import TFLITE_MICRO
from requant.runtime.streams import run_stream
from requant.support.processes import RuntimeFailedError
from requant.support.wording import abbreviated
from requant.targets.base import Check, Feed
from requant.targets.c.machines import CMachine, TooLargeError, execute


def verify_folder(
    machines: Sequence[CMachine], own: CMachine, path: Path, feed: Feed
) -> list[Check]:
    """`own` stands for the target, and cannot skip."""
    folder = CFolder.read(path)
    graph = load_model(path / folder.model_file).graph()
    batch = feed(graph.signals)
    ours = run_stream(graph, TFLITE_MICRO, batch)
    return [_check(each, path, folder.name, graph, batch, ours, each is own) for each in machines]


def _check(
    machine: CMachine,
    path: Path,
    name: str,
    graph: Graph,
    batch: Batch,
    ours: Batch,
    is_needed: bool,
) -> Check:
    if machine.missing:
        return Check.not_run(machine.name, f"it needs {' and '.join(machine.missing)}", is_needed)
    try:
        run = execute(machine, path, name, graph, batch)
    except TooLargeError as failure:
        return Check.not_run(machine.name, str(failure), is_needed)
    except RuntimeFailedError as failure:
        return Check(machine.name, "failed", str(failure))
    check = Check.exact(machine.name, ours, run.outputs)
    if not run.passed_self_test:
        return replace(check, status="failed", detail="the self-test fails")
    if not machine.emulator:
        return check
    detail = f"{run.instructions:,} instructions a run, {abbreviated(run.flash, 'B')} of flash"
    return replace(check, detail=detail, instructions=run.instructions)
