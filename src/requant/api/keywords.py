"""The keyword arguments that the public functions share. Each is a command-line option too."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any, Literal, TypedDict

from requant.ir import Array, Shape
from requant.options import (
    ACTIVATION_TYPES,
    PORT_TYPES,
    WEIGHT_TYPES,
    Effort,
    QuantizeOptions,
    ReadOptions,
    Resizing,
    SampleOptions,
)
from requant.support.errors import UsageError, suggest
from requant.support.files import PathLike

TargetName = Literal["litert", "tflite-micro", "ethos-u", "tosa", "hexagon-nn", "qnn"]
PortType = Literal["float32", "int8", "uint8", "int16"]


class ModelKeywords(TypedDict, total=False):
    input_shape: Mapping[str, Sequence[int]] | None
    inputs: Sequence[str] | None
    outputs: Sequence[str] | None
    keep_layout: bool | None


class SampleKeywords(TypedDict, total=False):
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    resize: Resizing | None
    bgr: bool | None
    labels: PathLike | Sequence[int] | Array | None


class WorkKeywords(ModelKeywords, SampleKeywords, total=False):
    threads: int | None
    scheduler: object
    """A Dask scheduler's address, or a `distributed.Client`."""


class ConvertKeywords(ModelKeywords, total=False):
    target: TargetName | None
    input_type: PortType | None
    output_type: PortType | None
    single_rounding: bool | None


class QuantizeKeywords(ConvertKeywords, WorkKeywords, total=False):
    activations: Literal["int8", "int16"] | None
    weights: Literal["int8", "int4"] | None
    per_tensor: bool | None
    symmetric: bool | None
    power_of_two: bool | None
    effort: Literal["minmax", "default", "max"] | None
    min_sqnr: float | None
    recipe: PathLike | None
    split_outputs: bool | None


Keywords = dict[str, Any]

_CHOICES: Mapping[str, Sequence[object]] = {
    "activations": ACTIVATION_TYPES,
    "weights": WEIGHT_TYPES,
    "input_type": PORT_TYPES,
    "output_type": PORT_TYPES,
    "effort": tuple(Effort),
}


def given(keywords: Mapping[str, Any], known: Any) -> Keywords:
    """The keywords that are set, None being as good as absent. `known` is their TypedDict."""
    for key in keywords.keys() - known.__annotations__.keys():
        raise UsageError(f"There is no option {key!r}. {suggest(key, known.__annotations__)}")
    set_ = {key: value for key, value in keywords.items() if value is not None}
    check_count("threads", set_.get("threads", 1))
    return set_


def check_count(key: str, count: object) -> None:
    if not isinstance(count, Integral) or int(count) < 1:
        raise UsageError(f"--{key} cannot be {count!r}. Give 1 or more.")


def fields_from(keywords: Keywords, dataclass: Any) -> Keywords:
    return {
        field.name: keywords[field.name] for field in fields(dataclass) if field.name in keywords
    }


def read_options(keywords: Keywords) -> ReadOptions:
    shapes = _shapes(keywords.get("input_shape", {}))
    inputs, outputs = (_names(keywords.get(key, ())) for key in ("inputs", "outputs"))
    return ReadOptions(shapes, inputs, outputs, keywords.get("keep_layout", False))


def _shapes(given: Any) -> dict[str, Shape]:
    try:
        shapes = {name: tuple(map(int, shape)) for name, shape in given.items()}
    except (AttributeError, TypeError, ValueError):
        raise UsageError(
            f"input_shape cannot be {given!r}. Write it as {{'NAME': (1, 3, 224, 224)}}."
        ) from None
    for name, shape in shapes.items():
        if min(shape, default=1) < 1:
            raise UsageError(f"--input-shape {name}: every length must be 1 or more.")
    return shapes


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def sample_options(keywords: Keywords) -> SampleOptions:
    return SampleOptions(**fields_from(keywords, SampleOptions))


def quantize_options(keywords: Keywords) -> QuantizeOptions:
    settings = fields_from(keywords, QuantizeOptions)
    for key in _CHOICES.keys() & settings.keys():
        settings[key] = chosen(keywords, key)
    return QuantizeOptions(**settings)


def chosen(keywords: Keywords, key: str) -> Any:
    """The type or the effort that a keyword names, if it is set."""
    if key not in keywords:
        return None
    name = str(getattr(keywords[key], "__name__", keywords[key]))  # np.int8 will do for "int8"
    known = {str(each): each for each in _CHOICES[key]}
    if name not in known:
        raise UsageError(f"--{key.replace('_', '-')} cannot be {name!r}. {suggest(name, known)}")
    return known[name]
