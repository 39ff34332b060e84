"""The MLPerf Tiny models of REQUANT_CORPUS on emulated Cortex-M boards, beside CMSIS-NN.

The baseline is TFLite Micro with CMSIS-NN, built by gcc at -O2 and counted under the same emulator.
Its figures are stated here, and not measured again.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import requant
from requant.backends.c.interface import known_input
from requant.lowering import TFLITE_MICRO
from requant.runtime.graph import GraphRuntime
from requant.targets.c.machines import MPS2_AN386, MPS3_AN547, execute

CORPUS = Path(os.environ.get("REQUANT_CORPUS", "."))
BOARDS = {"cortex-m4": MPS2_AN386, "cortex-m55": MPS3_AN547}


class Baseline(NamedTuple):
    file: str
    instructions: tuple[int, int]
    """On each of the boards."""
    arena_kb: float
    flash_kb: int
    """On the Cortex-M4."""


BASELINES = {
    "resnet8": Baseline("resnet8_cifar10", (28_619_463, 4_422_227), 55.0, 151),
    "kws": Baseline("kws_dscnn", (7_422_925, 1_696_775), 22.8, 110),
    "vww": Baseline("vww_mobilenetv1", (23_429_840, 6_034_420), 100.7, 389),
    "ad01": Baseline("ad01_autoencoder", (573_228, 63_260), 2.6, 305),
}


def measure(name, target, by_layer):
    """Print a model's row, and return how many times fewer instructions it takes."""
    baseline, board = BASELINES[name], BOARDS[target]
    with tempfile.TemporaryDirectory() as folder:
        source = CORPUS / "models" / f"{baseline.file}_ref_int8.tflite"
        result = requant.convert(source, folder, target=target)
        graph, footprint = result.model.graph(), result.summary.footprint
        batch = known_input(graph)
        run = execute(board, Path(folder), "model", graph, batch)
        profile = by_layer and execute(board, Path(folder), "model", graph, batch, profile=True)
    np.testing.assert_equal(run.outputs, GraphRuntime(graph, TFLITE_MICRO).run(batch))

    theirs = baseline.instructions[list(BOARDS).index(target)]
    print(
        f"{name:<8}{run.instructions:>13,}{theirs:>13,}{theirs / run.instructions:>7.2f}"
        f"{footprint.cycles:>14,}{footprint.ram / 1000:>8.1f}{baseline.arena_kb:>7}"
        f"{run.flash / 1000:>9.1f}{footprint.flash / 1000:>9.1f}{baseline.flash_kb:>7}"
    )
    if profile:
        for cost, count in zip(footprint.layers, profile.by_layer, strict=True):
            print(f"{count:>21,}{cost.cycles:>34,}{cost.ram / 1000:>8.1f}  {cost.layer[-50:]}")
    return theirs / run.instructions


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--targets", nargs="+", choices=BOARDS, default=list(BOARDS))
    parser.add_argument("--layers", action="store_true", help="Count each layer too.")
    arguments = parser.parse_args()
    for target in arguments.targets:
        print(f"\n{target}")
        print(
            f"{'':<8}{'instructions':>13}{'baseline':>13}{'gain':>7}{'cycles, est.':>14}"
            f"{'RAM kB':>8}{'base':>7}{'flash kB':>9}{'est.':>9}{'base':>7}"
        )
        gains = [measure(name, target, arguments.layers) for name in arguments.models]
        print(f"Geometric mean {statistics.geometric_mean(gains):.2f}, worst {min(gains):.2f}")


if __name__ == "__main__":
    main()
