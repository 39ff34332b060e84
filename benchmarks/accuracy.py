"""Score requant beside TensorFlow's quantizer.

The score is the SQNR of the worst output against the float model's, in LiteRT with its default
delegate, on samples that calibration never saw. Times and memory are those of the whole process.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import accuracy_suite as suite
import numpy as np


@dataclass(frozen=True)
class Mode:
    ours: tuple[str, ...]
    theirs: tuple[str, ...] | None
    scored_samples: int | None = None


MODES = {
    "int8": Mode((), ()),
    "16x8": Mode(("--activations", "int16"), ("int16",), scored_samples=16),
    "per-tensor": Mode(("--per-tensor",), ("per-tensor",)),
    "int4": Mode(("--weights", "int4"), None),
}
COLUMNS = {
    "sqnr_db": "dB",
    "top1": "top-1",
    "kilobytes": "kB",
    "seconds": "s",
    "peak_mb": "MB",
}


class Trial:
    """One model, laid out in a folder as both quantizers read it."""

    def __init__(self, name, folder, with_top1):
        self.name, self.data = name, suite.MODELS[name]
        self.reference = suite.float_model(name)
        self.model, self.samples = folder / "float.tflite", folder / "samples.npy"
        self.out = folder / "quantized.tflite"
        self.model.write_bytes(self.reference)
        np.save(self.samples, self.data.calibration())
        self.with_top1 = with_top1 and name in suite.CLASSIFIERS

    def requant(self, mode, effort):
        command = [sys.executable, "-m", "requant", "quantize"]
        command += [self.model, "--samples", self.samples, "-o", self.out, "--effort", effort]
        command += ["--input-type", "float32", "--output-type", "float32", *mode.ours]
        with tempfile.TemporaryDirectory() as cold_cache:
            return self._measure(command, mode, {"REQUANT_CACHE": cold_cache})

    def tensorflow(self, mode, python):
        script = Path(__file__).with_name("accuracy_tensorflow.py")
        return self._measure(
            [python, script, self.model, self.samples, self.out, *mode.theirs], mode
        )

    def top1(self, model):
        return {"top1": suite.top1_percent(model, *self.data.labelled())} if self.with_top1 else {}

    def _measure(self, command, mode, variables=None):
        figures = suite.run_process(command, variables or {})
        if "refused" in figures:
            return figures
        quantized = self.out.read_bytes()
        samples = self.data.scored()[: mode.scored_samples]
        figures["sqnr_db"] = suite.sqnr_db(self.reference, quantized, samples)
        figures["kilobytes"] = len(quantized) / 1000
        # LiteRT's 16x8 kernels are too slow for a whole data set.
        return figures if mode.scored_samples else figures | self.top1(quantized)


def peer_figures(trial, mode_name, arguments):
    """TensorFlow's figures, measured now or kept from an earlier run; None if there are none."""
    label = f"{trial.name}-{mode_name}{'-top1' * trial.with_top1}.json"
    kept = arguments.cache and arguments.cache / label
    if kept and kept.exists():
        return json.loads(kept.read_text())
    if not arguments.tensorflow or MODES[mode_name].theirs is None:
        return None
    figures = trial.tensorflow(MODES[mode_name], arguments.tensorflow)
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(figures))
    return figures


def show(label, figures):
    cells = [f"{figures[key]:8.2f} {unit}" for key, unit in COLUMNS.items() if key in figures]
    if "cpu_seconds" in figures:
        cells.append(f"({figures['cpu_seconds']:.1f} s of CPU)")
    print(f"  {label:<24}", figures.get("refused") or " ".join(cells), flush=True)
    for line in figures.get("printed", ()):
        if "minmax" in line:
            print(f"    {line}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[""], help="parts of names; default all")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["int8", "16x8"])
    parser.add_argument("--effort", nargs="*", default=["default"])
    parser.add_argument("--top1", action="store_true", help="also run the labelled data sets")
    parser.add_argument("--tensorflow", metavar="PYTHON", help="a Python that has TensorFlow")
    parser.add_argument("--cache", type=Path, help="a folder that keeps TensorFlow's figures")
    return parser.parse_args()


def score_model(trial, arguments):
    """Print the model's figures, and yield requant's gain over TensorFlow in each setting."""
    print(trial.name)
    if trial.with_top1:
        show("float", trial.top1(trial.reference))
    for mode in arguments.modes:
        theirs = peer_figures(trial, mode, arguments) or {}
        if theirs:
            show(f"{mode} TensorFlow", theirs)
        for effort in arguments.effort:
            ours = trial.requant(MODES[mode], effort)
            show(f"{mode} {effort}", ours)
            if "sqnr_db" in ours and "sqnr_db" in theirs:
                yield f"{mode} {effort}", ours["sqnr_db"] - theirs["sqnr_db"]


def main():
    arguments = parse_arguments()
    gains = {}
    for name in suite.MODELS:
        if any(part in name for part in arguments.models):
            with tempfile.TemporaryDirectory() as folder:
                trial = Trial(name, Path(folder), arguments.top1)
                for setting, gain in score_model(trial, arguments):
                    gains.setdefault(setting, []).append(gain)
    for setting, each in gains.items():
        mean = statistics.mean(each)
        print(f"{setting}: {mean:+.1f} dB over TensorFlow on average, {min(each):+.1f} at worst")


if __name__ == "__main__":
    main()
