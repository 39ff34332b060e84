"""Reading and writing recipe files."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from requant.ir import DType
from requant.quantizer.recipe.keys import LAYER_KEYS, OPTION_KEYS, Kind
from requant.support.errors import UsageError, suggest
from requant.support.files import read_file

VERSION = 1
_LONGEST_QUOTE = 60


@dataclass(frozen=True)
class Entry:
    """One [[layer]] table: decisions for the layers and inputs that its patterns match."""

    match: tuple[str, ...]
    activations: DType | None = None
    weights: DType | None = None
    range: tuple[float, float] | None = None
    scale: float | None = None
    zero_point: int | None = None


Entries = tuple[Entry, ...]


@dataclass(frozen=True)
class Recipe:
    options: Mapping[str, Any] = field(default_factory=dict)
    """By the keywords of `requant.quantize`."""
    layers: Entries = ()
    """Where two decide the same thing, the later one holds."""
    source: str = field(default="the recipe", compare=False)


def read_recipe(path: Path) -> Recipe:
    try:
        table = tomllib.loads(read_file(path, UsageError).decode("utf-8-sig"))
    except (ValueError, RecursionError) as failure:
        raise UsageError(f"{path}: it is not TOML ({failure}). Correct it.") from None
    _check_version(table.pop("version", None), path)
    layers = table.pop("layer", [])
    if not isinstance(layers, list) or not all(isinstance(each, dict) for each in layers):
        raise UsageError(f"{path}: layers need tables of their own. Start each with [[layer]].")
    return Recipe(
        _checked(table, OPTION_KEYS, str(path), others=("version", "layer")),
        tuple(_entry(each, f"{path}, [[layer]] {n}") for n, each in enumerate(layers, 1)),
        str(path),
    )


def format_recipe(recipe: Recipe) -> str:
    lines = _assignments({"version": VERSION, **recipe.options})
    for entry in recipe.layers:
        lines += ["", "[[layer]]", *_assignments(asdict(entry))]
    return "\n".join(lines) + "\n"


def _check_version(version: object, path: Path) -> None:
    if version is None:
        raise UsageError(f"{path}: it names no version. Start it with `version = {VERSION}`.")
    if type(version) is not int or version != VERSION:
        raise UsageError(
            f"{path}: its version is {_quoted(version)}, and this requant reads {VERSION}. "
            "Correct it, or upgrade requant."
        )


def _checked(
    table: Mapping[str, Any], kinds: Mapping[str, Kind], place: str, others: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The table by keyword. A key may be spelled as on the command line or as in Python."""
    values = {}
    for key, value in table.items():
        keyword = key.replace("-", "_")
        if keyword not in kinds:
            hint = suggest(key, map(_spelled, [*kinds, *others]))
            if keyword in OPTION_KEYS:
                hint = "Put it above the first [[layer]]."
            raise UsageError(f"{place}: there is no key {key!r}. {hint}")
        if keyword in values:
            raise UsageError(f"{place}: {key} is given twice. Remove one.")
        if not kinds[keyword].admits(value):
            wanted = kinds[keyword].description
            raise UsageError(f"{place}: {key} cannot be {_quoted(value)}. Give {wanted}.")
        values[keyword] = value
    return values


def _entry(table: Mapping[str, Any], place: str) -> Entry:
    values = _checked(table, LAYER_KEYS, place)
    if "match" not in values:
        raise UsageError(f'{place}: it names no layers. Add a pattern, such as match = "head/*".')
    if len(values) == 1:
        raise UsageError(f"{place}: it decides nothing. Give types, a range or a scale.")
    if "zero_point" in values and "scale" not in values:
        raise UsageError(f"{place}: it has a zero point but no scale. Give both.")
    if "range" in values and "scale" in values:
        raise UsageError(f"{place}: it has both a range and a scale. Keep one.")
    if values.get("activations") == str(DType.FLOAT32) and len(values) > 2:
        raise UsageError(f"{place}: a float layer has no weight type, range or scale. Remove it.")
    match = values.pop("match")
    converters = {"activations": DType, "weights": DType, "range": tuple, "scale": float}
    fields = {key: converters.get(key, int)(value) for key, value in values.items()}
    return Entry((match,) if isinstance(match, str) else tuple(match), **fields)


def _spelled(keyword: str) -> str:
    return keyword.replace("_", "-")


def _quoted(value: object) -> str:
    text = _toml(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{_spelled(key)} = {_toml(each)}" for key, each in values.items() if each is not None]


def _toml(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case int() | float():
            return str(value)
        case list() | tuple():
            return f"[{', '.join(map(_toml, value))}]"
        case Mapping():
            return f"{{ {', '.join(f'{_toml(k)} = {_toml(v)}' for k, v in value.items())} }}"
    # A JSON string is a TOML string, except that it leaves DEL bare.
    return json.dumps(str(value), ensure_ascii=False).replace("\x7f", "\\u007f")
