"""Holding the executor against ONNX Runtime and the HTP emulator on a written model.

Neither documents its roundings, so the check is of a distance and not of equality.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from requant.execute import Runner
from requant.extras import is_installed
from requant.files import read_file
from requant.formats.loading import load_model
from requant.formats.options import ReadOptions
from requant.ir import Array, Batch, TensorType
from requant.lowering import LITERT_REFERENCE
from requant.targets.base import Check, Feed
from requant.targets.judges import RuntimeFailedError, call_in_child
from requant.targets.qnn.runtimes import run_on_cpu, run_on_htp

_RUNTIMES: dict[str, tuple[str, Callable[[bytes, Batch], Batch]]] = {
    "ONNX Runtime": ("onnxruntime", run_on_cpu),
    "QNN HTP emulator": ("onnxruntime_qnn", run_on_htp),
}

ALLOWED = 0.02
"""The root mean square of the difference in an output, as a share of the output's range."""


def verify_onnx(path: Path, feed: Feed) -> list[Check]:
    graph = load_model(path, ReadOptions(keep_layout=True)).graph()
    batch = feed(graph.input_types)
    ours = Runner(graph, LITERT_REFERENCE).run(batch)
    types = {port: value.type for port, value in graph.outputs.items()}
    checks = []
    for name, (package, run) in _RUNTIMES.items():
        if not is_installed(package):
            checks.append(Check(name, "skipped", f"the package {package} is not installed"))
            continue
        runtime = f"{name} {version(package)}"
        try:
            checks.append(_judge(runtime, types, ours, call_in_child(run, read_file(path), batch)))
        except RuntimeFailedError as failure:
            checks.append(Check(runtime, "failed", f"it cannot run the model: {failure}"))
    return checks


def _judge(runtime: str, types: Mapping[str, TensorType], ours: Batch, theirs: Batch) -> Check:
    distances = {port: _distance(types[port], ours[port], theirs[port]) for port in ours}
    worst = max(distances, key=distances.__getitem__)
    detail = (
        f"{worst} is off by {distances[worst]:.2%} of its range (RMS); {ALLOWED:.0%} is allowed"
    )
    status = "passed" if distances[worst] <= ALLOWED else "failed"
    return replace(Check.exact(runtime, ours, theirs), status=status, detail=detail)


def _distance(type: TensorType, ours: Array, theirs: Array) -> float:
    ours = ours.astype(np.float64)
    span = 2**type.dtype.bits - 1 if type.quantization else np.ptp(np.append(ours, 0)) or 1
    return float(np.nan_to_num(np.sqrt(np.mean(np.square(ours - theirs))) / span, nan=np.inf))
