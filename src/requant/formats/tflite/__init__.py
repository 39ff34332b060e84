"""TFLite files. LiteRT's schema is slow to import, so it loads when a file is first touched."""

from requant.ir import Model
from requant.options import ReadOptions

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


def operator_names(data: bytes) -> set[str]:
    """What the schema calls the builtin operators in a file, and the custom ones' own names."""
    from requant.formats.tflite.container import unpack
    from requant.formats.tflite.schema import listed, operator_name

    return {str(operator_name(code)) for code in listed(unpack(data).operatorCodes)}
