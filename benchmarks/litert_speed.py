"""Time int8 models beside their float ones in LiteRT as it comes, on one thread.

Each is quantized with plain ranges twice: for the fast path, and under `integer_only`, which keeps
the plain operators. A figure is the least CPU time of many rounds in which the three take turns.
The models and pictures come from the corpus that REQUANT_CORPUS names.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from executor import least_times

import requant
from requant.runtime.litert import Interpreter, Resolver, first_to_load

CORPUS = Path(os.environ.get("REQUANT_CORPUS", "corpus"))
ROUNDS = 20

CENTRED, UNIT = {"mean": 127.5, "std": 127.5}, {"std": 255}
IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
SINET = {"mean": (107.30, 115.70, 132.36), "std": (16312, 16608, 17417)}
MODELS = {
    "mp_face_landmark.tflite": ({}, UNIT),
    "mp_selfie_segmentation.tflite": ({}, UNIT),
    "portrait_sinet.onnx": ({}, SINET),
    "portrait_prisma_unet_fp16.tflite": ({}, UNIT),
    "mobilenetv3_small.onnx": ({}, IMAGENET),
    "ppocr_cls_mobilenetv3.onnx": ({"input_shape": {"x": (1, 3, 48, 192)}}, CENTRED),
}


def forms(name: str, folder: Path) -> list[Interpreter]:
    """In float, with the plain operators, and on the fast path. All have float ports."""
    reading, scaling = MODELS[name]
    source, path = folder / "float.tflite", folder / "int8.tflite"
    requant.convert(CORPUS / "models" / name, source, **reading)
    files = [source.read_bytes()]
    pictures = CORPUS / "samples" / "coco128" / "images"
    options = {"effort": "minmax", "input_type": "float32", "output_type": "float32", **scaling}
    for integer_only in (True, False):
        requant.quantize(source, pictures, path, integer_only=integer_only, **options)
        files.append(path.read_bytes())
    return [first_to_load(each, [Resolver.DELEGATED]) for each in files]


def main() -> None:
    print("| Model | Float, ms | Plain operators | Fast path |\n|---|---|---|---|")
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            interpreters = forms(name, Path(folder))
            (port,) = requant.load(Path(folder) / "float.tflite").graph().inputs.values()
        x = np.random.default_rng(0).random(port.shape, np.float32)
        jobs = [partial(each.invoke, [x]) for each in interpreters]
        # The first call of a turn brings the weights into the cache.
        real, plain, fast = least_times(jobs, ROUNDS, 2, time.process_time)
        print(f"| {name} | {1e3 * real:.2f} | {plain / real:.2f} | {fast / real:.2f} |", flush=True)


if __name__ == "__main__":
    main()
