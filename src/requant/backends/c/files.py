"""The source files of a compiled graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import jinja2
import numpy as np

from requant.backends.c.compiler import Compiled
from requant.backends.c.source import c_type, literal
from requant.formats.c_source import c_identifier, c_string
from requant.ir import Array, Batch, DType, Graph, Value
from requant.plan.cascades import height, nbytes
from requant.plan.fusion import Group

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(quoted=c_string, literal=literal, height=height)
_FILES = ("model.h", "model.c", "model_constants.h", "model_arithmetic.h")
_LONGEST_NAME = 40

_MULTIPLIER, _INCREMENT = 1664525, 1013904223  # the generator of Numerical Recipes
_FNV_BASIS, _FNV_PRIME = 2166136261, 16777619


@dataclass(frozen=True)
class _CPort:
    name: str
    value: Value
    offset: int

    @property
    def c_type(self) -> str:
        return c_type(self.value.dtype.numpy)

    @property
    def nbytes(self) -> int:
        return nbytes(self.value)

    @property
    def scale(self) -> str | None:
        """None unless the whole port has one scale."""
        grid = self.value.type.quantization
        return f"{self.value.scale:.9e}f" if grid and len(grid.scales) == 1 else None

    @property
    def is_noisy(self) -> bool:
        return _takes_noise(self.value)


def source_files(
    compiled: Compiled, name: str, known_output: Batch | None = None
) -> dict[str, str]:
    """`name` is a C identifier. With the outputs for `known_input`, there is a self-test too."""
    graph, layers = compiled.plan.graph, [each.layer for each in compiled.footprint.layers]
    facts = {
        "name": name,
        "NAME": name.upper(),
        "compiled": compiled,
        "roles": {
            "input": _ports(graph.inputs, compiled),
            "output": _ports(graph.outputs, compiled),
        },
        "function_names": {g: _function_name(i, g) for i, g in enumerate(compiled.plan.groups)},
        "layer_numbers": {layer: number for number, layer in enumerate(layers)},
        "checksum": known_output and _checksum([known_output[port] for port in graph.outputs]),
        "generator": (_MULTIPLIER, _INCREMENT),
        "fnv": (_FNV_BASIS, _FNV_PRIME),
    }
    wanted = [*_FILES, "model_self_test.c"] if known_output else [*_FILES]
    wanted += [f"model_{compiled.core.header}"] if compiled.core.header else []
    files = {name + each.removeprefix("model"): _render(each, facts) for each in wanted}
    return files | {"CMakeLists.txt": _render("CMakeLists.txt", facts)}


def _render(file: str, facts: Mapping[str, object]) -> str:
    return _TEMPLATES.get_template(f"{file}.jinja").render(facts)


def _ports(values: Mapping[str, Value], compiled: Compiled) -> list[_CPort]:
    return [_CPort(port, x, compiled.offset(x) if x.type.size else 0) for port, x in values.items()]


def _function_name(number: int, group: Group) -> str:
    """Converters join the names of fused layers with semicolons."""
    name = c_identifier(group.layer.split(";")[0])[-_LONGEST_NAME:].strip("_")
    return f"layer{number}_{name}"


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

    return {port: draw(x).reshape(1, *x.shape) for port, x in graph.inputs.items()}


def _takes_noise(value: Value) -> bool:
    """Plain integers may be indices, for which only 0 is sure to be valid."""
    return value.is_quantized or value.dtype is DType.FLOAT32


def _noise() -> Iterator[int]:
    state = 0
    while True:
        state = (state * _MULTIPLIER + _INCREMENT) % 2**32
        yield state >> 24


def _checksum(arrays: list[Array]) -> int:
    """FNV-1a."""
    state = _FNV_BASIS
    for byte in b"".join(array.tobytes() for array in arrays):
        state = (state ^ byte) * _FNV_PRIME % 2**32
    return state
