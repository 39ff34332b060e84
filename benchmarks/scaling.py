"""How each stage grows at ten times the layers and at ten times the samples.

The net is synthetic: residual blocks of a convolution, a depthwise one, a pool and an addition.
Times are CPU seconds on one thread. Each stage runs on the larger job once, and on the small one
five times before and five times after, so that a machine whose speed drifts treats both alike.
"""

import argparse
import gc
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import requant
from requant import ops
from requant.data import open_samples
from requant.formats.tflite import write_tflite
from requant.ir import Builder, DType, Model, TensorType
from requant.numerics.windows import Window
from requant.options import Effort, QuantizeOptions
from requant.passes import simplify
from requant.quantizer.application import apply_solution
from requant.quantizer.calibration import calibrate, observed_values
from requant.quantizer.pipeline import quantize_model
from requant.quantizer.refine.channel_statistics import observe_channels
from requant.quantizer.refine.equalization import equalize
from requant.quantizer.refine.fitting import fit_layers
from requant.quantizer.refine.histograms import observe_histograms
from requant.quantizer.refine.observations import Observations
from requant.quantizer.refine.ranges import choose_ranges
from requant.quantizer.refine.trial import Evaluator, RefinementContext, Trial
from requant.quantizer.statement import solve_problem
from requant.targets.tflite import LITERT

SIZE, CHANNELS = 16, 16


def synthetic(layers):
    rng, b = np.random.default_rng(0), Builder()
    window = Window((3, 3)).same((SIZE, SIZE))
    x = b.input("x", TensorType(DType.FLOAT32, (1, SIZE, SIZE, CHANNELS)))
    for _ in range(layers // 4):
        dense = b.constant(rng.normal(0, 0.1, (CHANNELS, 1, 1, CHANNELS)))
        y = b.add(ops.Conv2D(Window((1, 1)), activation=ops.RELU), x, dense)
        y = b.add(
            ops.DepthwiseConv2D(window), y, b.constant(rng.normal(0, 0.03, (1, 3, 3, CHANNELS)))
        )
        x = b.add(ops.Add(), x, b.add(ops.MaxPool(window), y))
    return write_tflite(Model((b.finish([x]),)))


def stages(model_path, samples_path):
    """Each step of quantizing, of refining and of running, ready to be called."""
    options = QuantizeOptions(effort=Effort.MINMAX, threads=1)
    model = requant.load(model_path)
    samples = open_samples(samples_path, model.graph().input_types)
    quantized = quantize_model(model, [samples], LITERT.description, options)
    (problem,), (solution,) = quantized.problems, quantized.solutions
    refining = replace(problem, options=replace(options, effort=Effort.DEFAULT))
    trial = Trial(refining)
    context = RefinementContext(Observations(samples), refining.options, frozenset())
    tensors = [value.name for value in observed_values(problem.graph)]
    for method in (equalize, choose_ranges):  # so that their times leave out the passes
        method(trial, context)
    executor = requant.Executor(quantized.model, threads=1)  # fills the code cache
    evaluator = Evaluator(problem.graph, samples.spread(64), threads=1)
    return {
        "read": partial(requant.load, model_path),
        "simplify": partial(simplify, model.graph()),
        "calibrate": partial(calibrate, problem.graph, samples, threads=1),
        "solve": partial(solve_problem, problem),
        "apply": partial(apply_solution, problem, solution),
        "write": partial(write_tflite, quantized.model),
        "all of minmax": partial(
            requant.quantize, model_path, samples_path, effort="minmax", threads=1
        ),
        "channels": partial(observe_channels, problem.graph, samples, threads=1),
        "histograms": partial(observe_histograms, problem.graph, tensors, samples, threads=1),
        "equalize": partial(equalize, trial, context),
        "choose ranges": partial(choose_ranges, trial, context),
        "fit layers": partial(fit_layers, trial, context),
        "score a trial": lambda: evaluator.score(trial.runtime(trial.integer)),
        "lower and plan": partial(requant.Executor, quantized.model, threads=1),
        "run": partial(executor.run, samples_path),
    }


def seconds(stage):
    gc.collect()
    start = time.process_time()
    stage()
    return time.process_time() - start


def print_growth(base, deeper, longer):
    print("| Stage | Seconds | At 10 times the layers | At 10 times the samples |")
    small, *larger = (stages(*job) for job in (base, deeper, longer))
    gc.freeze()  # or the small job's collections would have to walk the large one's graphs
    for name, stage in small.items():
        stage()
        before = [seconds(stage) for _ in range(5)]
        large = [seconds(each[name]) for each in larger]
        usual = statistics.mean(before + [seconds(stage) for _ in range(5)])
        print(f"| {name} | {usual:.3f} | {large[0] / usual:.1f} | {large[1] / usual:.1f} |")


def whole(model_path, samples_path, effort):
    """As a user runs it, on all cores."""
    used = seconds(partial(requant.quantize, model_path, samples_path, effort=effort))
    return used, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def print_wholes(jobs, effort):
    figures = zip(*(alone(whole, *job, effort) for job in jobs), strict=True)
    for unit, (base, *larger) in zip(("seconds", "peak MB"), figures, strict=True):
        print(f"| {effort}, {unit} | {base:.1f} |", *(f"{each / base:.1f} |" for each in larger))


def alone(function, *arguments):
    """In a process of its own, so that its peak memory can be told."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(function, *arguments).result()


def saved_job(folder, layers, count):
    paths = folder / f"{layers}.tflite", folder / f"{count}.npy"
    paths[0].write_bytes(synthetic(layers))
    rng = np.random.default_rng(0)
    levels = rng.uniform(0.5, 2, (count, 1, 1, 1))  # or refinement would find them all alike
    np.save(paths[1], np.float32(levels * rng.standard_normal((count, SIZE, SIZE, CHANNELS))))
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--stages-only", action="store_true", help="leave out the whole jobs")
    arguments = parser.parse_args()
    layers, count = arguments.layers, arguments.samples
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, which counts as CPU time
    with tempfile.TemporaryDirectory() as folder:
        sizes = (layers, count), (10 * layers, count), (layers, 10 * count)
        jobs = [saved_job(Path(folder), *size) for size in sizes]
        alone(print_growth, *jobs)
        for effort in () if arguments.stages_only else ("minmax", "default"):
            print_wholes(jobs, effort)


if __name__ == "__main__":
    main()
