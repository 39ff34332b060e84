"""Without the optional packages, the main job works and the others name what to install."""

import json
import subprocess
import sys

from tests.helpers.example import MODEL, TEST, quantized
from tests.helpers.needs import need_package

SCRIPT = """
import json, sys
import numpy as np

for package in ("distributed", "onnx", "onnxruntime", "tflite_micro", "tosa_tools"):
    sys.modules[package] = None

import requant

model, samples = sys.argv[1], np.load(sys.argv[2])["x"][:8]


def quantize(output, **options):
    return requant.quantize(model, samples, output, effort="minmax", **options)


def outcome(call, *arguments, **options):
    # The extra that it asks for, or else the status of each check that it made.
    try:
        result = call(*arguments, **options)
    except requant.MissingExtraError as error:
        return str(error).split("[")[-1].split("]")[0]
    return [each.status for each in getattr(result, "checks", ())]


outcomes = {
    "write tflite": outcome(quantize, "new.tflite", target="tflite-micro"),
    "write hexagon": outcome(quantize, "folder", target="hexagon-nn"),
    "write onnx": outcome(quantize, "new.onnx"),
    "write tosa": outcome(quantize, "new.tosa"),
    "cluster": outcome(requant.run, model, samples, scheduler="unused"),
    "inspect": outcome(requant.inspect, model),
    "verify tflite": outcome(requant.verify, "new.tflite", count=1),
}
for format in ("onnx", "tosa"):
    outcomes[f"run {format}"] = outcome(requant.run, f"old.{format}", samples)
    outcomes[f"verify {format}"] = outcome(requant.verify, f"old.{format}")
print(json.dumps(outcomes))
"""


def test_each_job_works_or_names_its_extra(tmp_path):
    need_package("onnx")
    need_package("tosa_tools")
    quantized(target="qnn").save(tmp_path / "old.onnx")
    quantized(target="tosa").save(tmp_path / "old.tosa")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, MODEL, TEST], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes == {
        "write tflite": [],
        "write hexagon": [],
        "write onnx": "onnx",
        "write tosa": "tosa",
        "cluster": "dask",
        "inspect": [],
        "verify tflite": ["passed", "passed", "failed"],
        "run onnx": "onnx",
        "verify onnx": "onnx",
        "run tosa": [],
        "verify tosa": ["failed"],
    }
