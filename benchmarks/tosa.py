"""Time the executor beside Arm's TOSA reference model, on the same .tosa files.

Each figure is the least of several rounds in which the two take turns, on one thread. The
reference model takes one sample a call, and loads the graph each time: it has no other interface.
The models come from the corpus that REQUANT_CORPUS names.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from executor import INT8_MODELS, OTHER_MODELS, least_times

import requant
from requant.data.samples import noise
from requant.targets.tosa.verify import run_reference

MODELS = ("ResNet-8", "ResNet-8, 16x8", "KWS", "VWW")
SAMPLES = 64


def measure(path, rounds):
    """Seconds for a sample: on the executor, and on the reference model."""
    graph = requant.load(path).graph()
    batch = noise(graph.input_types, SAMPLES)
    first = {port: codes[:1] for port, codes in batch.items()}
    ours = partial(requant.Executor(path, threads=1).run, batch)
    theirs = partial(run_reference, path.read_bytes(), graph, first)
    found, expected = ours(), theirs()
    for port in expected:
        assert np.array_equal(found[port][0].ravel(), expected[port].ravel()), port
    executor, reference = least_times([ours, theirs], rounds)
    return executor / SAMPLES, reference


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    os.environ["OMP_NUM_THREADS"] = "1"  # for the reference model's process
    print("| Model | Executor | Reference model | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tosa")
        for name in MODELS:
            requant.convert((INT8_MODELS | OTHER_MODELS)[name](Path(folder)), path)
            ours, theirs = measure(path, rounds)
            print(f"| {name} | {ours * 1e3:.3f} ms | {theirs * 1e3:.1f} ms | {theirs / ours:.0f} |")


if __name__ == "__main__":
    main()
