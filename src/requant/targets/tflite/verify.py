"""Holding the executor against the real runtimes on a .tflite, value for value."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from requant.formats.tflite import read_tflite, write_tflite
from requant.ir import Batch, DType, Graph, Model, Node
from requant.lowering import is_left_to_litert
from requant.options import ReadOptions
from requant.runtime.base import real
from requant.runtime.streams import run_stream
from requant.support.errors import ModelError
from requant.support.files import read_file
from requant.support.processes import RuntimeCrashedError, RuntimeFailedError
from requant.targets.base import Check, Feed
from requant.targets.tflite.runtimes import (
    DEFAULT_LITERT_LIBRARY,
    LITERT_LIBRARY,
    MICRO_LIBRARY,
    TFLiteLibrary,
)

_FARTHEST = 0.1
"""As a share of an output's RMS, how far another runtime's float kernels may move it."""


def verify_tflite(own: TFLiteLibrary, path: Path, feed: Feed) -> list[Check]:
    """A check for each runtime and each entry point. `own` is the target's, and cannot skip."""
    data = read_file(path)
    model = read_tflite(data, str(path), ReadOptions())
    keys = {signature.graph: signature.key for signature in model.signatures}
    checks = []
    for index, graph in enumerate(model.graphs):
        batch = feed(graph.signals, keys.get(index))
        signature = keys.get(index) if index else None
        for library in (DEFAULT_LITERT_LIBRARY, LITERT_LIBRARY, MICRO_LIBRARY):
            check = _check(library, data, graph, batch, signature, library.title == own.title)
            if len(model.graphs) > 1:
                check = replace(check, runtime=f"{check.runtime}, {keys.get(index, graph.name)}")
            checks.append(check)
    return checks


def _check(
    library: TFLiteLibrary,
    data: bytes,
    graph: Graph,
    batch: Batch,
    signature: str | None,
    is_needed: bool,
) -> Check:
    if not library.is_installed:
        return Check.not_run(library.name, library.absence, is_needed)
    if signature is not None and not library.has_signatures:
        data, signature = write_tflite(Model((graph,))), None
    try:
        theirs = library.load(data, graph, signature).run(batch)
    except RuntimeFailedError as failure:
        is_fatal = is_needed or isinstance(failure, RuntimeCrashedError)
        return Check.not_run(library.name, f"it cannot run the model: {failure}", is_fatal)
    if graph.nodes and all(map(is_left_to_litert, graph.nodes)):
        return Check(library.name, "skipped", "it runs, but there is no integer layer to predict")
    try:
        ours = run_stream(graph, library.arithmetic, batch)
    except ModelError as failure:
        return Check(library.name, "failed", f"it runs, but requant cannot predict it: {failure}")
    check = Check.exact(library.name, ours, theirs)
    if check.status == "passed":
        return check
    if library is not LITERT_LIBRARY and any(v.dtype is DType.FOREIGN for v in graph.values()):
        detail = "requant leaves a model with varying shapes to LiteRT"
        check = replace(check, status="skipped", detail=detail)
    else:
        check = _locate(check, library, graph, batch, min(_differing_samples(ours, theirs)))
    return _by_distance(check, graph, ours, theirs) if is_needed else check


def _by_distance(check: Check, graph: Graph, ours: Batch, theirs: Batch) -> Check:
    """Where no exact prediction exists, the runtime must still compute the same model."""
    if check.status != "skipped":
        return check
    shares = []
    for port, y in graph.public_outputs.items():
        wanted, found = (real(each[port], y.type).astype(np.float64) for each in (ours, theirs))
        shares.append(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1))
    share = np.max(shares)
    return replace(
        check,
        status="passed" if share <= _FARTHEST else "failed",
        detail=f"{check.detail}; the outputs are {share:.2%} apart, and may be {_FARTHEST:.0%}",
    )


def _differing_samples(ours: Batch, theirs: Batch) -> list[int]:
    gaps = {port: (ours[port] - theirs[port].astype(np.float64)) != 0 for port in ours}
    return [int(np.argwhere(gap)[0, 0]) for gap in gaps.values() if gap.any()]


def _locate(check: Check, library: TFLiteLibrary, graph: Graph, batch: Batch, sample: int) -> Check:
    """`check`, saying where the two first part on a sample."""
    needed = slice(0 if graph.states else sample, sample + 1)
    try:
        node = _first_difference(library, graph, {port: x[needed] for port, x in batch.items()})
    except RuntimeFailedError as failure:
        return replace(check, detail=f"sample {sample} differs; no layer can be read: {failure}")
    if node is None:
        detail = "no layer differs once the file is written again: try `requant convert` on it"
        return replace(check, detail=f"sample {sample} differs, but {detail}")
    detail = f"sample {sample} first differs at {node.layer} ({node.op.name})"
    if is_left_to_litert(node) and library is MICRO_LIBRARY:
        return replace(check, status="skipped", detail=f"{detail}, which requant leaves to LiteRT")
    if distance := library.arithmetic.distance(node):
        detail += f", which requant predicts only to within {distance}"
    return replace(check, detail=detail)


def _first_difference(library: TFLiteLibrary, graph: Graph, batch: Batch) -> Node | None:
    results = (each for node in graph.nodes for each in node.outputs)
    taps = {each.name: each for each in results if each.dtype is not DType.FOREIGN}
    tapped = graph.with_outputs(taps)
    theirs = library.load(write_tflite(Model((tapped,))), tapped).run(batch)
    ours = run_stream(tapped, library.arithmetic, batch)
    steps = {name: _differing_samples({name: ours[name]}, theirs) for name in taps}
    earliest = min(filter(steps.__getitem__, taps), key=steps.__getitem__, default=None)
    return taps[earliest].producer if earliest else None
