"""The bundled example, and the command line as a user calls it."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np

import requant

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples" / "digits"
MODEL, CALIBRATION, TEST = (
    DIGITS / name for name in ("model.tflite", "calibration.npz", "test.npz")
)


@cache
def quantized(**options):
    return requant.quantize(MODEL, CALIBRATION, **{"effort": "minmax", **options})


def pictures(count=None):
    return np.load(TEST)["x"][:count]


def command(*arguments):
    return [sys.executable, "-m", "requant", *map(str, arguments)]


def call(*arguments, **variables):
    environment = os.environ | {"REQUANT_DEBUG": ""} | variables
    return subprocess.run(command(*arguments), capture_output=True, text=True, env=environment)
