"""Quantize a float .tflite to int8 with ai-edge-quantizer. Run it with that package's Python.

python quantize_edge.py MODEL SAMPLES.npy OUT
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe


def main(model, samples, out):
    ((key, signature),) = Interpreter(model).get_signature_list().items()
    (name,) = signature["inputs"]
    job = quantizer.Quantizer(model, recipe.static_wi8_ai8())
    statistics = job.calibrate({key: [{name: each[None]} for each in np.load(samples)]})
    Path(out).write_bytes(job.quantize(statistics).quantized_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
