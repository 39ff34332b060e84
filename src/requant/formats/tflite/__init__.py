"""TFLite files. LiteRT's schema is slow to import, so it loads when a file is first touched."""

from requant.formats.options import ReadOptions
from requant.ir import Model

FILE_IDENTIFIER = b"TFL3"


def is_tflite(data: bytes) -> bool:
    return data[4:8] == FILE_IDENTIFIER


def read_tflite(
    data: bytes, source: str = "the model", options: ReadOptions | None = None
) -> Model:
    """The model in `data`, with its weights as they are stored. Messages call it `source`."""
    from requant.formats.tflite.read_model import read_model

    return read_model(data, source, options or ReadOptions())


def write_tflite(model: Model) -> bytes:
    """Any graph that TFLite can spell, whether or not a runtime has kernels for its types."""
    from requant.formats.tflite.write_model import write_model

    return write_model(model)
