"""What any C that requant writes tells of a model: its ports, its classes, and a self-test."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import jinja2
import numpy as np

from requant.backends.c.source import c_type, literal
from requant.data.preprocessing import choose_port, mean_and_std, reverses_channels
from requant.formats.c_source import c_string
from requant.formats.tflite.normalization import stated_normalization
from requant.ir import Array, Batch, DType, Graph, Model, Value
from requant.options import ScalingOptions
from requant.plan.cascades import height, nbytes
from requant.support.diagnostics import note

_MULTIPLIER, _INCREMENT = 1664525, 1013904223  # the generator of Numerical Recipes
_FNV_BASIS, _FNV_PRIME = 2166136261, 16777619


def _decimal(number: float) -> str:
    """Nine digits tell any float, and C++11 has no hexadecimal ones."""
    return f"{np.float32(number):.8e}f"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(quoted=c_string, literal=literal, decimal=_decimal, height=height)
_TEMPLATES.globals.update(generator=(_MULTIPLIER, _INCREMENT), fnv=(_FNV_BASIS, _FNV_PRIME))


def render(file: str, facts: Mapping[str, object]) -> str:
    return _TEMPLATES.get_template(f"{file}.jinja").render(facts)


@dataclass(frozen=True)
class Encoder:
    """How an input's real values come from raw readings, just as they do from samples."""

    mean: Sequence[float]
    std: Sequence[float]
    """Both have one value, or both have one for each channel."""
    stride: int
    """How many values lie between one channel and the next."""
    reverses: bool

    @staticmethod
    def of(name: str, value: Value, options: ScalingOptions) -> "Encoder":
        port = choose_port(name, value.type, ())
        mean, std = np.broadcast_arrays(*mean_and_std(port, options))
        stride = math.prod(value.shape[port.channel_axis :][1:])
        reverses = reverses_channels(port, options)
        return Encoder(mean.ravel().tolist(), std.ravel().tolist(), stride, reverses)


@dataclass(frozen=True)
class Legend:
    """What a model's numbers stand for."""

    encoders: Mapping[str, Encoder] = field(default_factory=dict)
    class_names: Sequence[str] = ()

    @staticmethod
    def of(model: Model, options: ScalingOptions, labels: Sequence[str]) -> "Legend":
        encoders, stated = {}, stated_normalization(model.metadata)
        for index, (port, value) in enumerate(model.graph().inputs.items()):
            if port not in model.graph().signals:
                continue
            own = options
            if stated and index == 0 and not options.normalizes:
                own = replace(options, mean=stated[0], std=stated[1])
            if value.dtype is DType.FLOAT32 or (value.has_one_scale and value.dtype.bits <= 16):
                encoders[port] = Encoder.of(port, value, own)
        return Legend(encoders, _class_names(model, labels))


def _class_names(model: Model, labels: Sequence[str]) -> Sequence[str]:
    """Those attached to the model, or else the samples', if no class is missing from them."""
    for name, text in model.attachments.items():
        if "label" in name.lower() and name.lower().endswith(".txt"):
            return [line.decode("utf-8-sig", "replace") for line in text.rstrip().splitlines()]
    widths = {max(y.shape[-1], 2) if y.rank else 2 for y in model.graph().outputs.values()}
    if labels and len(labels) not in widths:
        note(f"No output has the samples' {len(labels)} classes, so the C code names none.")
        return ()
    return labels


@dataclass(frozen=True)
class CPort:
    name: str
    value: Value
    offset: int = 0
    """In the arena, where requant plans that."""

    @property
    def is_typed(self) -> bool:
        return self.value.dtype is not DType.FOREIGN

    @property
    def c_type(self) -> str:
        return c_type(self.value.dtype.numpy)

    @property
    def nbytes(self) -> int:
        return nbytes(self.value)

    @property
    def scale(self) -> str | None:
        """None unless the whole port has one scale."""
        return _decimal(self.value.scale) if self.value.has_one_scale else None

    @property
    def is_noisy(self) -> bool:
        return _takes_noise(self.value)


def known_input(graph: Graph) -> Batch:
    """The sample that the self-test generates, so that flash need not hold it."""
    noise = _noise()

    def draw(value: Value) -> Array:
        if not _takes_noise(value):
            return np.zeros(value.type.size, value.dtype.numpy)
        count = value.type.size if value.dtype.is_float else nbytes(value)
        octets = np.fromiter(islice(noise, count), np.uint8, count)
        if value.dtype.is_float:
            return (octets.astype(np.float32) - 128) / 128
        return octets.view(value.dtype.numpy)

    return {port: draw(x).reshape(1, *x.shape) for port, x in graph.public_inputs.items()}


def _takes_noise(value: Value) -> bool:
    """Plain integers may be indices, for which only 0 is sure to be valid."""
    return value.is_quantized or value.dtype is DType.FLOAT32


def _noise() -> Iterator[int]:
    state = 0
    while True:
        state = (state * _MULTIPLIER + _INCREMENT) % 2**32
        yield state >> 24


def checksum(arrays: list[Array]) -> int:
    """FNV-1a."""
    state = _FNV_BASIS
    for byte in b"".join(array.tobytes() for array in arrays):
        state = (state ^ byte) * _FNV_PRIME % 2**32
    return state
