"""A TensorFlow SavedModel, as the float `.tflite` that the user's own TensorFlow makes of it."""

from pathlib import Path

from requant.support import extras
from requant.support.errors import ModelError
from requant.support.processes import RuntimeFailedError, call_once_in_child

GRAPH_FILE = "saved_model.pb"
_LONGEST_CAUSE = 400


def export_saved_model(path: Path) -> bytes:
    """`path` is the folder, or the graph's file in it."""
    extras.require_framework("tensorflow", purpose=f"Reading the SavedModel {path}")
    try:
        return call_once_in_child(_to_tflite, path if path.is_dir() else path.parent)
    except RuntimeFailedError as failure:
        raise ModelError(
            f"{path}: TensorFlow cannot convert it. {str(failure)[:_LONGEST_CAUSE]}\n"
            "If it is a Keras model, save it as .keras and name that file. "
            "Otherwise export it with fixed shapes, and with operators that TFLite has."
        ) from None


def _to_tflite(folder: Path) -> bytes:
    import tensorflow as tf

    return bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder.resolve())).convert())
