"""Holding the executor against ONNX Runtime and the HTP emulator, each in a child process.

Neither promises its roundings, and one code of difference in an early layer can grow a hundredfold.
How far it grows depends on the model, so that is measured: by rounding every layer differently.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from requant import ops
from requant.formats.loading import load_model
from requant.ir import Array, Batch, Graph, Node, Rewriter, TensorType, Value, rebuild
from requant.lowering import LITERT_REFERENCE
from requant.options import ReadOptions
from requant.runtime.external import ExternalRuntime, Rows, with_version
from requant.runtime.graph import GraphRuntime
from requant.support.diagnostics import collect_remarks
from requant.support.extras import is_installed
from requant.support.files import read_file
from requant.support.processes import RuntimeFailedError
from requant.targets.base import Check, Feed

_ERRORS_ONLY = 3


def evaluate_on_cpu(model: bytes, samples: Rows) -> Rows:
    """Unoptimized, as the fused integer kernels saturate on processors without VNNI."""
    import onnxruntime

    options = _options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _run(onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]), samples)


def evaluate_on_htp(model: bytes, samples: Rows) -> Rows:
    """Every node on Qualcomm's emulator: one that it does not take is an error."""
    import onnxruntime
    import onnxruntime_qnn

    options = _options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    backend = onnxruntime_qnn.get_qnn_htp_path()
    settings = {"backend_path": backend, "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(_qnn_devices(), settings)
    return _run(onnxruntime.InferenceSession(model, options, enable_fallback=False), samples)


@cache
def _qnn_devices() -> list[Any]:
    import onnxruntime
    import onnxruntime_qnn

    name = onnxruntime_qnn.EP_NAME
    onnxruntime.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]


def _options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    options.intra_op_num_threads = 1
    return options


def _run(session: Any, samples: Rows) -> Rows:
    ports = [each.name for each in session.get_inputs()]
    feeds = (dict(zip(ports, map(np.array, sample), strict=True)) for sample in samples)
    return [session.run(None, each) for each in feeds]


_RUNTIMES: dict[str, tuple[str, Callable[[bytes, Rows], Rows]]] = {
    "ONNX Runtime": ("onnxruntime", evaluate_on_cpu),
    "QNN HTP emulator": ("onnxruntime_qnn", evaluate_on_htp),
}

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_TRIALS = 3
_MARGIN = 2
"""A runtime may be this many times as far from us as the worst trial, and its last rounding."""


def verify_onnx(path: Path, feed: Feed) -> list[Check]:
    with collect_remarks():  # They are about quantizing the model again.
        graph = load_model(path, ReadOptions(keep_layout=True)).graph()
    batch = feed(graph.input_types)
    variants = (graph, *(_dithered(graph, seed) for seed in range(_TRIALS)))
    ours, *trials = (GraphRuntime(each, LITERT_REFERENCE).run(batch) for each in variants)
    allowed = {
        port: _MARGIN * max(_distance(ours[port], trial[port]) for trial in trials)
        + _last_rounding(value.type, ours[port])
        for port, value in graph.outputs.items()
    }
    return [_check(name, read_file(path), graph, batch, ours, allowed) for name in _RUNTIMES]


def _check(
    name: str, model: bytes, graph: Graph, batch: Batch, ours: Batch, allowed: Mapping[str, float]
) -> Check:
    package, evaluate = _RUNTIMES[name]
    if not is_installed(package):
        return Check.not_run(
            name, f"the package {package} is not installed", package == "onnxruntime"
        )
    runtime = with_version(name, package)
    try:
        theirs = ExternalRuntime(evaluate, model, graph.input_types, graph.output_types).run(batch)
    except RuntimeFailedError as failure:
        account = " ".join(_COLOURS.sub("", str(failure)).split())
        return Check(runtime, "failed", f"it cannot run the model: {account}")
    distances = {port: _distance(ours[port], theirs[port]) for port in ours}
    worst = max(ours, key=lambda port: distances[port] / allowed[port])
    return replace(
        Check.exact(runtime, ours, theirs),
        status="passed" if distances[worst] <= allowed[worst] else "failed",
        detail=f"{worst} is {distances[worst]:.3g} away (RMS), "
        f"and rounding accounts for up to {allowed[worst]:.3g}",
    )


def _dithered(graph: Graph, seed: int) -> Graph:
    """The graph with each rounding moved at random."""
    rng = np.random.default_rng(seed)

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        op = node.op
        if not isinstance(op, ops.FakeQuant) or node.input.is_constant:
            return b.reconnect(node).outputs
        reach = min(op.grid.scales) * _slack(op.highest - op.lowest)
        dither = b.constant(rng.uniform(-reach, reach, node.input.shape))
        return (b.add(op, b.add(ops.Add(), b.mapped(node.input), dither)),)

    return rebuild(graph, visit)


def _slack(steps: int) -> float:
    """How many codes one layer's rounding may be off. The HTP keeps about 10 of 16 bits."""
    return 64 if steps > 255 else 0.5


def _last_rounding(type: TensorType, values: Array) -> float:
    if type.quantization:
        return _slack(type.dtype.highest - type.dtype.lowest)
    return float(np.ptp(np.append(values.astype(np.float64), 0)) or 1) / 255 / 2


def _distance(one: Array, other: Array) -> float:
    mean_square = np.mean(np.square(one.astype(np.float64) - other))
    return float(np.nan_to_num(np.sqrt(mean_square), nan=np.inf))
