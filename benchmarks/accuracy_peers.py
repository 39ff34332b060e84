"""Score requant beside NNCF and ONNX Runtime, on ONNX models of ImageNet-like pictures.

The score is the SQNR against the float model, on pictures that calibration never saw. The peers'
results run in ONNX Runtime, and ours in LiteRT with its default delegate. Each tool's time is the
least of some runs of its whole process, in which the tools take turns.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import accuracy_suite as suite
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from executor import least_times

REQUANT = sys.executable, "-m", "requant"
PEER = Path(__file__).with_name("accuracy_onnx.py")
PEERS = ("nncf", "onnxruntime")
OURS = {"requant": (), "integer-only": ("--integer-only",)}
COLUMNS = {
    "sqnr_db": "{:5.1f} dB",
    "as_float": "{:3.0f}% as in float",
    "seconds": "{:5.1f} s",
    "cpu_seconds": "({:.1f} s of CPU)",
    "narrow": "{}% of multiply-adds in 8 bits",
    "slowdown": "{:.2f} of float's time",
}


class Job:
    """One model, laid out in a folder as all the tools read it."""

    def __init__(self, source, folder):
        self.folder, self.model = folder, folder / "model.onnx"
        self.model.write_bytes(source.read_bytes())  # ONNX Runtime writes beside its input
        self.samples, self.scored = folder / "samples.npy", folder / "scored.npy"
        np.save(self.samples, suite.IMAGENET.calibration())
        np.save(self.scored, suite.IMAGENET.scored())
        self.reference = folder / "float.tflite"
        output_of(*REQUANT, "convert", self.model, "-o", self.reference)

    def result(self, tool):
        return self.folder / f"{tool}.{'onnx' if tool in PEERS else 'tflite'}"

    def quantize(self, tool, python):
        if tool in PEERS:
            command = python, PEER, tool, self.model, self.samples, self.result(tool)
            return suite.run_process(command, {})
        command = *REQUANT, "quantize", self.model, "--samples", self.samples, *OURS[tool]
        with tempfile.TemporaryDirectory() as cold_cache:
            variables = {"REQUANT_CACHE": cold_cache}
            return suite.run_process((*command, "-o", self.result(tool)), variables)

    def score_peer(self, tool, python):
        out = self.folder / "results.npy"
        printed = output_of(python, PEER, "run", self.model, self.result(tool), self.scored, out)
        return agreement(*np.load(out)) | {"in_float": printed.splitlines()[-1]}

    def score_ours(self, tool, printed):
        models = [path.read_bytes() for path in (self.reference, self.result(tool))]
        runs = ([y for (y,) in suite.predictions(each, np.load(self.scored))] for each in models)
        narrow = re.search(r"(\d+)% of the multiply-adds", " ".join(printed))
        figures = {"narrow": narrow[1] if narrow else 100, "slowdown": slowdown(*models)}
        return agreement(*map(np.array, runs)) | figures

    def precision(self, tool):
        coco = suite.corpus() / "samples/coco128"
        command = *REQUANT, "compare", self.model, self.result(tool), "--json"
        command += "--samples", coco / "images", "--labels", coco / "instances.json"
        command += "--mean", "123.675,116.28,103.53", "--std", "58.395,57.12,57.375"
        found = json.loads(output_of(*command, "--resize", "letterbox-top-left", "--pad", "114"))
        return found["detections"]["map"]


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def agreement(expected, found):
    ratio = np.square(expected).sum(dtype=float) / np.square(expected - found).sum(dtype=float)
    figures = {"sqnr_db": 10 * np.log10(ratio)}
    if expected.ndim == 3:  # [pictures, 1, classes]
        figures["as_float"] = 100 * np.mean(expected.argmax(-1) == found.argmax(-1))
    return figures


def slowdown(*models):
    """The second model's least CPU time for a picture in LiteRT, over the first's."""
    interpreters = [Interpreter(model_content=each, num_threads=1) for each in models]
    for interpreter in interpreters:
        interpreter.allocate_tensors()
        (port,) = interpreter.get_input_details()
        interpreter.set_tensor(port["index"], np.zeros(port["shape"], port["dtype"]))
    real, ours = least_times([each.invoke for each in interpreters], 20, clock=time.process_time)
    return ours / real


def score_model(job, pythons, rounds):
    """Print the model's figures, and yield each tool's score."""
    runs = [{tool: job.quantize(tool, x) for tool, x in pythons.items()} for _ in range(rounds)]
    for tool, python in pythons.items():
        figures = min((run[tool] for run in runs), key=lambda each: each.get("seconds", 0))
        if "refused" in figures:
            print(f"  {tool:<15}", figures["refused"])
            continue
        if tool in PEERS:
            figures |= job.score_peer(tool, python)
        else:
            figures |= job.score_ours(tool, figures["printed"])
        cells = [form.format(figures[key]) for key, form in COLUMNS.items() if key in figures]
        print(f"  {tool:<15}", "  ".join(cells), flush=True)
        if tool in PEERS:
            print("    With operands in float:", figures["in_float"])
        elif "as_float" not in figures:
            found = job.precision(tool)
            print(f"    mAP on COCO128: {found['quantized']:.1%}, from {found['float']:.1%}")
        yield tool, figures["sqnr_db"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="classifiers, or a YOLOX")
    parser.add_argument("--nncf", metavar="PYTHON", help="a Python with NNCF and ONNX Runtime")
    parser.add_argument("--onnxruntime", metavar="PYTHON", help="a Python with ONNX Runtime")
    parser.add_argument("--ours", nargs="*", choices=OURS, default=list(OURS), help="default all")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    pythons = {peer: python for peer in PEERS if (python := getattr(arguments, peer))}
    pythons |= dict.fromkeys(arguments.ours, sys.executable)
    gains = defaultdict(list)
    for source in arguments.models:
        print(source.stem)
        with tempfile.TemporaryDirectory() as folder:
            scores = dict(score_model(Job(source, Path(folder)), pythons, arguments.rounds))
        for tool in (tool for tool in OURS if {tool, "nncf"} <= scores.keys()):
            gains[tool].append(scores[tool] - scores["nncf"])
    for tool, each in gains.items():
        mean = statistics.mean(each)
        print(f"{tool}: {mean:+.1f} dB over NNCF on average, {min(each):+.1f} at worst")


if __name__ == "__main__":
    main()
