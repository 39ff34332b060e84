"""Running an ONNX model on ONNX Runtime. These functions are for a child process."""

from functools import cache
from typing import Any

import numpy as np

from requant.runtime.external import Rows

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
