"""The models and samples that accuracy is scored on, and the score. Nothing here uses requant."""

import csv
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

HEADS = (schema.BuiltinOperator.SOFTMAX, schema.BuiltinOperator.LOGISTIC)
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(status)
"""


def corpus():
    if "REQUANT_CORPUS" not in os.environ:
        raise SystemExit("Set REQUANT_CORPUS to the folder of real models and samples.")
    return Path(os.environ["REQUANT_CORPUS"])


@dataclass(frozen=True)
class Arrays:
    """A data set of two .npz files that need no preprocessing."""

    folder: str

    def calibration(self):
        return self._read("calib")[0][:200]

    def scored(self):
        return self.labelled()[0][:500]

    def labelled(self):
        return self._read("eval")

    def _read(self, part):
        with np.load(corpus() / "samples" / self.folder / f"{part}.npz") as file:
            return file["x"].astype(np.float32), file["y"]


@dataclass(frozen=True)
class Pictures:
    """COCO crops to calibrate on, and ImageNet pictures to score on."""

    size: int
    normalize: Callable
    first_class: int = 0

    def calibration(self):
        with np.load(corpus() / "samples/imagenet/calib.npz") as file:
            return self._prepare(map(Image.fromarray, file["x"]))

    def scored(self):
        return self.labelled(step=10)[0]

    def labelled(self, step=1):
        folder = corpus() / "samples/imagenet"
        rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))[::step]
        pictures = self._prepare(Image.open(folder / row["file"]) for row in rows)
        return pictures, np.array([int(row["label"]) + self.first_class for row in rows])

    def _prepare(self, pictures):
        size = (self.size, self.size)
        resized = [
            np.asarray(each.convert("RGB").resize(size, Image.BILINEAR)) for each in pictures
        ]
        return self.normalize(np.array(resized, np.float32))


def unit(x):
    return x / 255


def signed(x):
    return x / 127.5 - 1


def standardized(x):
    return (x / 255 - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])


IMAGENET = Pictures(224, standardized)
MODELS = {
    "resnet8_cifar10": Arrays("cifar10"),
    "kws_dscnn": Arrays("kws"),
    "vww_mobilenetv1": Pictures(96, unit),
    "mobilenet_v1_025_224": Pictures(224, signed, first_class=1),
    "efficientnet_lite0": Pictures(224, lambda x: (x - 127) / 128),
    "deeplabv3_mnv2_257": Pictures(257, signed),
    "mp_face_landmark": Pictures(192, unit),
    "portrait_prisma_unet_fp16": Pictures(256, unit),
}
CLASSIFIERS = ("resnet8_cifar10", "kws_dscnn", "mobilenet_v1_025_224", "efficientnet_lite0")


def float_model(name):
    """The model as both quantizers get it: float32 weights, and no final softmax or logistic."""
    data = (corpus() / "models" / f"{name}.tflite").read_bytes()
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    _widen_weights(model)
    _cut_head(model)
    _drop_unused_codes(model)
    builder = flatbuffers.Builder(len(data))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _kind(model, operator):
    code = model.operatorCodes[operator.opcodeIndex]
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def _widen_weights(model):
    (graph,) = model.subgraphs
    widening = [
        each for each in graph.operators if _kind(model, each) == schema.BuiltinOperator.DEQUANTIZE
    ]
    for operator in widening:
        half, full = graph.tensors[operator.inputs[0]], graph.tensors[operator.outputs[0]]
        buffer = model.buffers[half.buffer]
        buffer.data = buffer.data.view(np.float16).astype(np.float32).view(np.uint8)
        full.buffer, half.buffer = half.buffer, 0
        graph.operators.remove(operator)


def _cut_head(model):
    (graph,) = model.subgraphs
    last = graph.operators[-1]
    if len(graph.outputs) == 1 and _kind(model, last) in HEADS:
        graph.operators.pop()
        graph.outputs = [last.inputs[0]]
        model.signatureDefs = None


def _drop_unused_codes(model):
    """TensorFlow's calibrator refuses a model that lists an operator without using it."""
    (graph,) = model.subgraphs
    used = sorted({each.opcodeIndex for each in graph.operators})
    model.operatorCodes = [model.operatorCodes[index] for index in used]
    for operator in graph.operators:
        operator.opcodeIndex = used.index(operator.opcodeIndex)


def predictions(model, samples):
    """For each sample, the real values of a model's outputs, in LiteRT's default delegate."""
    interpreter = Interpreter(model_content=model, num_threads=1)
    interpreter.allocate_tensors()
    (port,) = interpreter.get_input_details()
    outputs = interpreter.get_output_details()
    for sample in samples:
        interpreter.set_tensor(port["index"], _encoded(sample[None], port))
        interpreter.invoke()
        yield [_decoded(interpreter.get_tensor(each["index"]), each) for each in outputs]


def _encoded(reals, port):
    scale, zero_point = port["quantization"]
    if not scale:
        return reals
    limits = np.iinfo(port["dtype"])
    return np.clip(np.rint(reals / scale) + zero_point, limits.min, limits.max).astype(
        port["dtype"]
    )


def _decoded(codes, port):
    scale, zero_point = port["quantization"]
    return (codes.astype(np.float32) - zero_point) * scale if scale else codes


def sqnr_db(reference, quantized, samples):
    """The SQNR of the worst output."""
    signal = noise = 0
    runs = predictions(reference, samples), predictions(quantized, samples)
    for expected, found in zip(*runs, strict=True):
        signal += np.array([_energy(each) for each in expected])
        noise += np.array([_energy(a - b) for a, b in zip(expected, found, strict=True)])
    return float(np.min(10 * np.log10(signal / noise)))


def top1_percent(model, samples, labels):
    guesses = [outputs[0].argmax() for outputs in predictions(model, samples)]
    return float(100 * np.mean(guesses == labels))


def _energy(values):
    return np.square(values).sum(dtype=np.float64)


def run_process(command, variables):
    # A child's peak memory starts from its parent's, so a small process stands between.
    launcher = [sys.executable, "-S", "-c", LAUNCHER, *command]
    done = subprocess.run(launcher, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        return {"refused": done.stderr.strip().rpartition("\n")[2]}
    *summary, usage = done.stdout.splitlines()
    figures = zip(("seconds", "cpu_seconds", "peak_mb"), map(float, usage.split()), strict=True)
    return {"printed": summary, **dict(figures)}
