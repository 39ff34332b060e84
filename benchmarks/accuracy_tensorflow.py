"""Quantize a float .tflite as TensorFlow's converter does. Run it with TensorFlow's Python.

python accuracy_tensorflow.py MODEL SAMPLES.npy OUT [int16] [per-tensor]
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.lite.python.convert import mlir_quantize
from tensorflow.lite.python.optimize.calibrator import Calibrator


def main(model, samples, out, *choices):
    def dataset():
        return ([sample[None]] for sample in np.load(samples))

    calibrator = Calibrator(Path(model).read_bytes())
    per_tensor = "per-tensor" in choices
    if "int16" in choices:
        quantized = calibrator.calibrate_and_quantize(
            dataset, tf.float32, tf.float32, False, tf.int16, tf.int64, True, per_tensor
        )
    else:
        quantized = mlir_quantize(calibrator.calibrate(dataset), per_tensor)
    Path(out).write_bytes(quantized)


if __name__ == "__main__":
    main(*sys.argv[1:])
