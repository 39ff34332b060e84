"""How each stage grows at ten times the layers and at ten times the samples.

The net is synthetic: residual blocks of a convolution, a depthwise one, a pool and an addition.
Each job runs in a process of its own, so that its peak memory can be told. Times are CPU seconds.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import requant
from requant import ops
from requant.formats.samples import open_samples
from requant.formats.tflite import write_tflite
from requant.ir import Builder, DType, Model, TensorType
from requant.numerics.windows import Window
from requant.passes import simplify
from requant.quantizer.application import apply_solution
from requant.quantizer.calibration import calibrate
from requant.quantizer.options import Effort, QuantizeOptions
from requant.quantizer.pipeline import quantize_model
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
    """Each step of quantizing and of running, timed alone."""
    times = {}

    def timed(name, function, *arguments):
        start = time.process_time()
        result = function(*arguments)
        times[name] = time.process_time() - start
        return result

    options = QuantizeOptions(effort=Effort.MINMAX)
    model = requant.load(model_path)
    samples = open_samples(samples_path, model.graph().input_types)
    quantized = quantize_model(model, [samples[:2]], LITERT.description, options)  # loads packages
    (problem,) = quantized.problems
    timed("read", requant.load, model_path)
    timed("simplify", simplify, model.graph())
    timed("calibrate", calibrate, problem.graph, samples)
    timed("apply", apply_solution, problem, timed("solve", solve_problem, problem))
    timed("write", write_tflite, quantized.model)
    requant.Executor(quantized.model)  # fills the code cache
    timed("lower and plan", requant.Executor, quantized.model)
    timed("run", requant.run, quantized.model, samples_path, model_path.with_suffix(".npz"))
    return times


def whole(model_path, samples_path, effort):
    start = time.process_time()
    requant.quantize(model_path, samples_path, effort=effort)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {f"quantize, {effort}": time.process_time() - start, f"peak MB, {effort}": peak}


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(function, *arguments).result()


def measure(folder, layers, count):
    paths = folder / f"{layers}.tflite", folder / f"{count}.npy"
    paths[0].write_bytes(synthetic(layers))
    shape = (count, SIZE, SIZE, CHANNELS)
    np.save(paths[1], np.random.default_rng(0).standard_normal(shape, np.float32))
    return alone(stages, *paths) | alone(whole, *paths, "minmax") | alone(whole, *paths, "default")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--samples", type=int, default=500)
    arguments = parser.parse_args()
    layers, count = arguments.layers, arguments.samples
    with tempfile.TemporaryDirectory() as name:
        sizes = (layers, count), (10 * layers, count), (layers, 10 * count)
        base, deeper, longer = (measure(Path(name), *size) for size in sizes)
    print(f"{layers} layers, {count} samples{'10x layers':>20}{'10x samples':>13}")
    for stage, figure in base.items():
        growth = "".join(f"{larger[stage] / figure:>12.1f}x" for larger in (deeper, longer))
        print(f"{stage:<20}{figure:>10.3f}{growth}")


if __name__ == "__main__":
    main()
