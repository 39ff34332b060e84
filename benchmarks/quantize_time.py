"""Time whole processes: `requant quantize` beside TensorFlow and ai-edge-quantizer.

All get the same float model and the same samples, take turns, and are judged by their least time.
requant's code cache is warm after the first round; that round is shown as "cold".
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from accuracy_suite import MODELS, corpus
from executor import processor

import requant
from requant.formats.tflite import write_tflite
from requant.ir import Signature

HERE = Path(__file__).parent
REQUANT = (sys.executable, "-m", "requant")
TIMED = ("resnet8_cifar10", "vww_mobilenetv1", "mobilenet_v1_025_224")


def seconds(command, **variables):
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)
    return time.perf_counter() - start


def with_signature(name):
    """ai-edge-quantizer takes only models that have one."""
    model = requant.load(corpus() / "models" / f"{name}.tflite")
    graph = model.graph()
    signature = Signature("serving_default", 0, tuple(graph.inputs), tuple(graph.outputs))
    return write_tflite(replace(model, signatures=(signature,)))


def race(name, folder, arguments):
    model, samples, out = (folder / each for each in ("float.tflite", "x.npy", "int8.tflite"))
    model.write_bytes(with_signature(name))
    np.save(samples, MODELS[name].calibration())
    commands = {
        "requant": (
            *REQUANT,
            "quantize",
            model,
            "--samples",
            samples,
            "-o",
            out,
            "--effort",
            "minmax",
        ),
        "TensorFlow": (arguments.tensorflow, HERE / "accuracy_tensorflow.py", model, samples, out),
        "ai-edge-quantizer": (arguments.edge, HERE / "quantize_edge.py", model, samples, out),
    }
    cache = str(folder / name)
    rounds = [
        {tool: seconds(command, REQUANT_CACHE=cache) for tool, command in commands.items()}
        for _ in range(arguments.rounds)
    ]
    return {"cold": rounds[0]["requant"]} | {
        tool: min(r[tool] for r in rounds) for tool in commands
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorflow", required=True, help="a Python that has TensorFlow")
    parser.add_argument("--edge", required=True, help="a Python that has ai-edge-quantizer")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(processor())
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for name in TIMED:
            times = race(name, Path(folder), arguments)
            ratios.append(min(times["TensorFlow"], times["ai-edge-quantizer"]) / times["requant"])
            shown = ", ".join(f"{tool} {figure:.2f} s" for tool, figure in times.items())
            print(f"{name}: {shown}; {ratios[-1]:.1f} times the faster peer")
    print(f"geometric mean: {statistics.geometric_mean(ratios):.1f}")
    print(f"requant --help: {min(seconds((*REQUANT, '--help')) for _ in range(10)):.2f} s")


if __name__ == "__main__":
    main()
