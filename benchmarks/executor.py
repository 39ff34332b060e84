"""Time the executor beside LiteRT's fastest kernels, which for int8 are XNNPACK's.

Both must give the same bytes. Each figure is the least CPU time of many rounds in which the two
take turns, on one thread, for whole models: `Executor.run` on a few samples, against a loop of set,
invoke and get. A round covers every model, so that a busy second on the machine does not take all
the turns of one. All but the streaming model come from the corpus that REQUANT_CORPUS names.
"""

import argparse
import ctypes
import math
import os
import platform
import statistics
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import requant
from requant import ops
from requant.backends.llvm.ir_builder import ADDRESS, FunctionBuilder
from requant.backends.llvm.isa import dot
from requant.backends.llvm.jit import choose_instruction_set, load_functions
from requant.backends.llvm.kernels import I8, I16, I32, U8
from requant.formats.loading import load_model
from requant.ir import Builder, DType, Model, Signature, State, TensorType
from requant.numerics.windows import Window
from requant.options import ReadOptions
from requant.prims.bounds import CodeRange

CORPUS = Path(os.environ.get("REQUANT_CORPUS", "corpus"))


def published(name, folder):
    return CORPUS / "models" / f"{name}.tflite"


def quantized(source, samples, folder, **options):
    """Unless it is in the folder already. No layer is widened, however much it loses."""
    path = folder / Path(source).with_suffix(".tflite")
    if not path.exists():
        model, calibration = CORPUS / "models" / source, CORPUS / "samples" / samples / "calib.npz"
        requant.quantize(model, calibration, effort="minmax", min_sqnr=0, **options).save(path)
    return path


def wake_word(folder, features=40, channels=64, kernels=(5, 9, 13, 21)):
    """Separable convolutions along time, each of which keeps its past inputs in a variable."""
    b, rng = Builder(), np.random.default_rng(0)

    def weights(*shape, fan_in):
        return b.constant(rng.normal(size=shape) / math.sqrt(fan_in))

    x = b.input("x", TensorType(DType.FLOAT32, (1, 1, 1, features)))
    outputs, states = {}, []
    for i, length in enumerate(kernels):
        depth, state = x.shape[3], State(f"past{i}", f"next{i}", is_variable=True)
        past = b.input(state.input, TensorType(DType.FLOAT32, (1, length - 1, 1, depth)))
        recent = b.add(ops.Concat(1), past, x)
        outputs[state.output] = b.add(ops.Slice.along(1, ops.Span(1), 4), recent)
        states.append(state)
        taps = weights(1, length, 1, depth, fan_in=length)
        x = b.add(ops.DepthwiseConv2D(Window((length, 1))), recent, taps)
        mix = weights(channels, 1, 1, depth, fan_in=depth)
        x = b.add(ops.Conv2D(Window((1, 1)), activation=ops.RELU), x, mix)
    x = b.add(ops.Reshape((1, channels)), x)
    outputs["y"] = b.add(ops.FullyConnected(), x, weights(2, channels, fan_in=channels))
    model = Model((b.finish(outputs, states=states),), (Signature("step", 0, ("x",), ("y",)),))
    source, path = folder / "wake_word_float.tflite", folder / "wake_word.tflite"
    requant.convert(model, source)
    steps = rng.normal(size=(200, 1, 1, features)).astype(np.float32)
    requant.quantize(source, steps, effort="minmax", min_sqnr=0).save(path)
    return path


IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
INT8_MODELS = {
    "ResNet-8": partial(published, "resnet8_cifar10_ref_int8"),
    "KWS": partial(published, "kws_dscnn_ref_int8"),
    "VWW": partial(published, "vww_mobilenetv1_ref_int8"),
    "MobileNetV2": partial(published, "mobilenet_v2_224_int8"),
    "EfficientNet-lite0": partial(
        quantized, "efficientnet_lite0.tflite", "imagenet", mean=127, std=128
    ),
}
OTHER_MODELS = {
    "ResNet-8, 16x8": partial(quantized, "resnet8_cifar10.tflite", "cifar10", activations="int16"),
    "autoencoder": partial(published, "ad01_autoencoder_ref_int8"),
}
FURTHER_MODELS = {
    "YOLOX-nano": partial(quantized, "yolox_nano_224.onnx", "imagenet", **IMAGENET),
    "wake word, one step a call": wake_word,
    "wake word, 100 steps a call": wake_word,
}
SAMPLES = {
    "ResNet-8": 30,
    "KWS": 30,
    "VWW": 30,
    "autoencoder": 60,
    "wake word, 100 steps a call": 100,
}
"""For one call, if not 1. Calls are kept short, so that some run undisturbed on a busy machine."""


def least_times(jobs, rounds, repeats=1, clock=time.perf_counter):
    """The least seconds that each job takes, with the jobs taking turns of so many calls."""
    least = [math.inf] * len(jobs)
    for _, (i, job), _ in product(range(rounds), enumerate(jobs), range(repeats)):
        start = clock()
        job()
        least[i] = min(least[i], clock() - start)
    return least


def random_codes(path, count):
    (value,) = load_model(path, ReadOptions()).graph().signals.values()
    shape, rng = (count, *value.shape[1:]), np.random.default_rng(0)
    return rng.integers(value.dtype.lowest, value.dtype.highest, shape, value.dtype.numpy, True)


def litert_loop(path, samples):
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()

    def step(sample):
        interpreter.set_tensor(source["index"], sample)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    steps = list(samples[:, None])
    return lambda: list(map(step, steps))


def multiply_adds(path):
    """Of one sample, counted the direct way."""
    nodes = load_model(path, ReadOptions()).graph().nodes
    return sum(
        node.output.type.size * node.inputs[1].type.size // node.output.shape[-1]
        for node in nodes
        if isinstance(node.op, ops.Weighted)
    )


def peak_loop(isa, turns=256, rounds=250):
    """A function that does nothing but the executor's multiply-add, and how many it does."""
    width, factor = isa.widths[0], I8 if isa.byte_type else I16
    lanes, rows = 4 * width // factor.itemsize, (isa.registers - 4) // 2

    def emit(name):
        code = FunctionBuilder(name, [ADDRESS])
        memory = code.pointer(code.parameters[0], U8, CodeRange(0, 2**16))
        columns = [(memory + 4 * width * i).load(lanes, factor) for i in range(2)]
        sums = [code.full(I32, width)] * (2 * rows)
        with code.loops([rounds, turns], sums) as (_, turn):
            for row in range(rows):
                data = (memory + turn * 64 + row * 64).load(lanes, factor)
                for i, column in enumerate(columns, start=2 * row):
                    sums[i] = dot(isa, sums[i], data, column)
        memory.store(sum(sums[1:], sums[0]).bits_as(U8))
        return code.finish()

    (address,) = load_functions({f"peak {Path(__file__).read_text()}": emit}, isa)
    function, room = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), np.zeros(2**17, np.uint8)
    return lambda: function(
        room.ctypes.data + -room.ctypes.data % 64
    ), rounds * turns * rows * 2 * lanes


def print_row(name, path, ours, theirs, peak_rate):
    count = SAMPLES.get(name, 1)
    share = multiply_adds(path) * count / ours / peak_rate
    times = f"{ours * 1e6 / count:,.1f} | {theirs * 1e6 / count:,.1f}"
    print(f"| {name} | {times} | {theirs / ours:.2f} | {share:.0%} |")


def rivals(name, path):
    samples = random_codes(path, SAMPLES.get(name, 1))
    ours = partial(requant.Executor(path, like="litert", threads=1).run, samples)
    theirs = litert_loop(path, samples)
    (codes,) = ours().values()
    np.testing.assert_array_equal(codes, np.concatenate(theirs()), name, strict=True)
    return ours, theirs


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--models", type=Path, help="a folder that keeps the quantized models")
    options = parser.parse_args()
    print(f"{processor()}, {choose_instruction_set().name}\n")
    print("| Model | requant, µs | LiteRT, µs | Ratio | Share of peak |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.models or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        models = INT8_MODELS | FURTHER_MODELS | OTHER_MODELS
        paths = {name: find(folder) for name, find in models.items()}
        peak, peak_count = peak_loop(choose_instruction_set())
        jobs = [job for name, path in paths.items() for job in rivals(name, path)]
        peak_seconds, *times = least_times([peak, *jobs], options.rounds, 4, time.thread_time)
        pairs = dict(zip(paths, zip(times[::2], times[1::2], strict=True), strict=True))
        for name, path in paths.items():
            print_row(name, path, *pairs[name], peak_count / peak_seconds)
    mean = statistics.geometric_mean(pairs[name][1] / pairs[name][0] for name in INT8_MODELS)
    print(f"\ngeometric mean of the first {len(INT8_MODELS)}: {mean:.2f}")


if __name__ == "__main__":
    main()
