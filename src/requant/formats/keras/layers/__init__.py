"""The readers of Keras's layers and functions, by family."""

from requant.formats.importer import DeclinedError
from requant.formats.keras.call import READERS, Reader
from requant.formats.keras.layers import (  # noqa: F401 (they enter their readers)
    activations,
    arithmetic,
    dense,
    movement,
    normalization,
    recurrent,
    spatial,
    trained,
)


def find_reader(kind: str) -> Reader:
    if kind == "Lambda":
        raise DeclinedError("it is Python code, which requant never runs")
    if kind not in READERS and not kind.startswith("tf."):
        raise DeclinedError("requant has no such layer, and never runs a custom one's code")
    return READERS[kind]
