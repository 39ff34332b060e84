"""From TFLite's operators to ours. Importing a module enters its readers."""

from requant.formats.tflite.readers import arithmetic, folded, linear, movement, rows
from requant.formats.tflite.readers.layer import READERS, Layer

__all__ = ["READERS", "Layer", "arithmetic", "folded", "linear", "movement", "rows"]
