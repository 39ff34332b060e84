"""What the user can ask for.

A field here is all there is to an option. The flag, the keyword, the recipe key, their checks, the
help and the manual's table all come from it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, StrictBool

from requant.numerics.dtypes import DType
from requant.support.declarations import Form, Help, declarations
from requant.support.errors import UsageError, suggest

TargetName = Literal[
    "litert", "tflite-micro", "ethos-u", "tosa", "hexagon-nn", "qnn", "c", "cortex-m4", "cortex-m55"
]
Like = Literal[
    "litert",
    "litert-x86-64",
    "litert-arm64",
    "litert-windows",
    "litert-reference",
    "tflite-micro",
    "tosa",
]
Resizing = Literal["stretch", "crop", "letterbox", "letterbox-top-left"]
HeadName = Literal["yolov5", "yolov8", "yolox", "ssd", "ssd-xyxy"]
Decoder = Callable[[dict[str, NDArray[np.generic]]], Iterable[object]]
"""From one picture's outputs to its boxes, their scores and their classes."""
WeightType = Literal[DType.INT8, DType.INT4]
PortType = Literal[DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16]


class Effort(StrEnum):
    MINMAX = "minmax"
    DEFAULT = "default"

    @classmethod
    def _missing_(cls, value: object) -> "Effort | None":
        """Recipes of version 1 may ask for a greater effort, which gained nothing."""
        return cls.DEFAULT if value == "max" else None


def _one_or_more(value: object) -> object:
    return np.ravel(np.array(value, object)).tolist()


def _not_zero(number: float) -> float:
    if number == 0:
        raise ValueError
    return number


def _no_standard_header(name: str) -> str:
    """NAME.h would hide it from the whole of the user's project."""
    if name.lower() in ("math", "stddef", "stdint", "stdio", "stdlib", "string", "time"):
        raise ValueError
    return name


def _parse_numbers(texts: list[str]) -> list[float]:
    return [float(part) for part in texts[-1].strip("[]()").replace(",", " ").split() or [""]]


def _parse_names(texts: list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def _parse_shapes(texts: list[str]) -> dict[str, list[int]]:
    shapes = {}
    for text in texts:
        name, lengths = text.rsplit("=", 1)
        shapes[name] = list(map(int, lengths.strip("[]()").replace("x", ",").split(",")))
    return shapes


def _parse_pairs(texts: list[str]) -> dict[str, str]:
    pairs = [pair.split("=") for pair in _parse_names(texts)]
    if len(dict(pairs)) < len(pairs):
        raise ValueError
    return dict(pairs)


_LARGEST = float(np.finfo(np.float32).max)
_LISTED = BeforeValidator(_one_or_more)

Real = Annotated[float, Field(strict=True, ge=-_LARGEST, le=_LARGEST)]
Positive = Annotated[int, Field(strict=True, ge=1)]
Text = Annotated[str, Field(min_length=1)]

File = Annotated[Path, Form("a path", "PATH")]
Name = Annotated[Text, Form("a name")]
Number = Annotated[Real, Form("a number", parse=lambda texts: float(texts[-1]))]
Count = Annotated[Positive, Form("a whole number, 1 or more", "N", lambda texts: int(texts[-1]))]
Size = Annotated[
    ByteSize, Field(ge=1), AfterValidator(int), Form("bytes, such as 24000, 24kB or 24KiB", "SIZE")
]
Prefix = Annotated[
    str,
    Field(pattern="^[A-Za-z][A-Za-z0-9_]*$", max_length=64),
    AfterValidator(_no_standard_header),
    Form("a C identifier that names no standard header", "NAME"),
]
Names = Annotated[
    tuple[Text, ...], _LISTED, Form("a name or a list of them", "NAME[,NAME...]", _parse_names)
]
Numbers = Annotated[
    tuple[Real, ...],
    _LISTED,
    Field(min_length=1),
    Form("a number or a list of them", "", _parse_numbers, "numbers, such as 127.5 or 1,2,3"),
]
Divisors = Annotated[
    tuple[Annotated[Real, AfterValidator(_not_zero)], ...],
    _LISTED,
    Field(min_length=1),
    Form("a number other than 0, or a list of them", "", _parse_numbers, "numbers, such as 1,2,3"),
]
Shapes = Annotated[
    Mapping[Text, tuple[Positive, ...]],
    Form(
        "lengths of 1 or more by name, as for image: [1, 3, 224, 224]",
        "NAME=1,3,224,224",
        _parse_shapes,
        "it as NAME=1,3,224,224",
    ),
]
Pairs = Annotated[
    Mapping[Text, Text],
    Form(
        "an output for each input, by name, as for h_in: h_out",
        "IN=OUT",
        _parse_pairs,
        "it as IN=OUT, once for each input",
    ),
]


@dataclass(frozen=True, kw_only=True)
class Options:
    given: frozenset[str] = frozenset()
    """The keywords that the user set, even if to their defaults."""

    @classmethod
    def of(cls, keywords: Mapping[str, object]) -> Self:
        """A public function's keyword arguments, checked. None is as good as absent."""
        declared = declarations(cls)
        for key in keywords.keys() - declared.keys():
            raise UsageError(f"There is no option {key!r}. {suggest(key, declared)}")
        values: dict[str, Any] = {
            key: declared[key].check(value) for key, value in keywords.items() if value is not None
        }
        return cls(given=frozenset(values), **values)

    def names(self, keyword: str) -> bool:
        """Whether the user chose this option's value."""
        return keyword in self.given or getattr(self, keyword) != getattr(type(self), keyword)

    def filled_from(self, defaults: "Options") -> Self:
        """With what `defaults` was given, where this was not."""
        keywords = (defaults.given - self.given).intersection(declarations(type(self)))
        values = {key: getattr(defaults, key) for key in keywords}
        return replace(self, given=self.given | keywords, **values)


@dataclass(frozen=True, kw_only=True)
class StateOptions(Options):
    state: Annotated[
        Pairs, Help("The output OUT feeds the input IN at the next step. Repeatable.")
    ] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(StateOptions):
    """Names are ports or tensors of the source model, and shapes are in its own layout."""

    input_shape: Annotated[Shapes, Help("Fix an input's shape. Repeatable.")] = field(
        default_factory=dict
    )
    inputs: Annotated[Names, Help("Start the graph at these tensors.")] = ()
    outputs: Annotated[Names, Help("End the graph at these tensors.")] = ()
    keep_layout: Annotated[StrictBool, Help("Keep the source's layout of pictures at I/O.")] = False


@dataclass(frozen=True, kw_only=True)
class ScalingOptions(Options):
    """What makes real values of raw readings: of samples here, and in C on the device."""

    mean: Annotated[Numbers | None, Help("Samples become (x - mean) / std.", "M[,M...]")] = None
    std: Annotated[
        Divisors | None, Help("Like --mean, one value or one per channel.", "S[,S...]")
    ] = None
    bgr: Annotated[StrictBool, Help("Reverse the colour channels, before --mean and --std.")] = (
        False
    )

    @property
    def normalizes(self) -> bool:
        return self.mean is not None or self.std is not None


@dataclass(frozen=True, kw_only=True)
class SampleOptions(ScalingOptions):
    resize: Annotated[
        Resizing | None, Help("How pictures of other sizes are fitted. Default: stretch.")
    ] = None
    pad: Annotated[
        Number, Help("The pixel value around a letterbox. Default: 0. YOLO's is 114.", "VALUE")
    ] = 0
    no_antialias: Annotated[
        StrictBool, Help("Resize without smoothing, as OpenCV and TensorFlow do.")
    ] = False
    columns: Annotated[
        Names, Help("The columns of a table to read, by heading or by number from 1.")
    ] = ()
    hop: Annotated[
        Count | None,
        Help("Steps from one window of a log or sound to the next. Default: a window."),
    ] = None
    codes: Annotated[
        StrictBool,
        Help("Take samples of a quantized input's type as its codes.", in_recipes=False),
    ] = False
    labels: Annotated[
        File | list[Any] | None,
        Help("A text or CSV file of classes or targets, or COCO's JSON.", in_recipes=False),
    ] = None
    stated_scale: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and deviation of pixels, where the model's metadata states them."""


@dataclass(frozen=True, kw_only=True)
class WorkOptions(SampleOptions, ReadOptions):
    """For any job that runs a model on samples."""

    threads: Annotated[Count | None, Help("How many threads to use. Default: one a core.")] = None
    scheduler: Annotated[
        object,
        Form("an address, or a distributed.Client"),
        Help("Work on this Dask cluster.", "ADDRESS", in_recipes=False),
    ] = None


@dataclass(frozen=True, kw_only=True)
class InspectOptions(ReadOptions):
    target: Annotated[TargetName | None, Help("Judge the model for this one alone.")] = None


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(ScalingOptions, ReadOptions):
    target: Annotated[
        TargetName | None, Help("The runtime or device. Default: what the output's name implies.")
    ] = None
    input_type: Annotated[
        PortType | None, Help("Default: the activations' type; for convert, the model's own.")
    ] = None
    output_type: Annotated[PortType | None, Help("As --input-type.")] = None
    signature: Annotated[
        Name | None,
        Help("Write this entry point alone. Default: all that fit, or serving_default.", "KEY"),
    ] = None
    single_rounding: Annotated[
        StrictBool, Help("For TOSA hardware without the doubleround extension.")
    ] = False
    name: Annotated[Prefix, Help("For C: the prefix of its files and symbols. Default: model.")] = (
        "model"
    )
    ram: Annotated[Size | None, Help("For C: the largest arena. Default: the least.")] = None
    flash: Annotated[Size | None, Help("For C: the most that code and weights may take.")] = None


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(ConvertOptions, WorkOptions):
    """All that decides what a model becomes."""

    activations: Annotated[
        Literal[DType.INT8, DType.INT16],
        Help("The type of the tensors between layers. Default: int8."),
    ] = DType.INT8
    weights: Annotated[WeightType, Help("The type of the weights. Default: int8.")] = DType.INT8
    per_tensor: Annotated[StrictBool, Help("One weight scale a layer, not one a channel.")] = False
    symmetric: Annotated[StrictBool, Help("Zero points of 0 wherever kernels allow.")] = False
    power_of_two: Annotated[StrictBool, Help("Scales that are powers of two.")] = False
    split_outputs: Annotated[
        StrictBool, Help("Split an output that mixes ranges, such as boxes and scores.")
    ] = False
    effort: Annotated[
        Effort, Help("minmax is plain ranges and nearest rounding; default refines them.")
    ] = Effort.DEFAULT
    min_sqnr: Annotated[
        Number | None,
        Help("Widen as little as reaches this figure. Default: 10. 0 takes any model.", "DB"),
    ] = None
    integer_only: Annotated[StrictBool, Help("Leave no layer in float, as an NPU needs.")] = False
    recipe: Annotated[
        File | None, Help("Options, and settings by layer.", "FILE.toml", in_recipes=False)
    ] = None


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    report: Annotated[
        File | None, Help("Write a page that shows each layer's error.", "FILE.html")
    ] = None


@dataclass(frozen=True, kw_only=True)
class SaveRecipeOptions(Options):
    save_recipe: Annotated[
        File | None, Help("Save the options and the types chosen.", "FILE.toml")
    ] = None


@dataclass(frozen=True, kw_only=True)
class QuantizeCommandOptions(QuantizeOptions, ReportOptions, SaveRecipeOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(QuantizeOptions):
    graphviz: Annotated[File | None, Help("Write the constraint graph.", "FILE.dot")] = None


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(WorkOptions):
    """For a job that predicts what a device computes."""

    like: Annotated[
        Like | None, Help("Whose arithmetic to reproduce. Default: the model's target's.")
    ] = None
    signature: Annotated[Name | None, Help("The entry point. Default: the first.", "KEY")] = None


@dataclass(frozen=True, kw_only=True)
class RunOptions(RuntimeOptions):
    dequantize: Annotated[StrictBool, Help("Save real values instead of codes.")] = False


@dataclass(frozen=True, kw_only=True)
class CompareOptions(RuntimeOptions, ReportOptions):
    detector: Annotated[
        HeadName | Decoder | None, Help("A detector's head. Default: what its outputs show.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(SampleOptions, StateOptions):
    count: Annotated[
        Count | None, Help("How many samples to try. Default: 4, or 100 steps of a stream.")
    ] = None
    target: Annotated[
        TargetName | None, Help("Whose runtime must run the model. Default: the model's target's.")
    ] = None
    timeout: Annotated[
        Count | None, Help("When a runtime counts as hung. Default: 30, or more.", "SECONDS")
    ] = None
