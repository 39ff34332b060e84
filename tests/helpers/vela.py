"""Asking Arm's Vela compiler where it puts each operator."""

import subprocess
import sys
import tempfile
from enum import Enum
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema


class Npu(Enum):
    U55 = "ethos-u55-128"
    U85 = "ethos-u85-256"


def run_vela(data, suffix, npu):
    """What it prints, and the .tflite that it writes, if it does."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = folder / f"model{suffix}"
        source.write_bytes(data)
        options = ["--accelerator-config", npu.value, "--output-dir", folder]
        done = subprocess.run(
            [sys.executable, "-m", "ethosu.vela", *options, source],
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-1000:]
        compiled = folder / "model_vela.tflite"
        return done.stdout, compiled.read_bytes() if compiled.exists() else None


def left_to_cpu(flatbuffer, npu):
    """The names of the last results of the operators that Vela leaves as they were."""
    _, compiled = run_vela(flatbuffer, ".tflite", npu)
    model = schema.ModelT.InitFromPackedBuf(compiled)
    graph = model.subgraphs[0]
    return {
        graph.tensors[operator.outputs[-1]].name.decode()
        for operator in graph.operators
        if model.operatorCodes[operator.opcodeIndex].customCode != b"ethos-u"
    }
