"""Reading and writing recipe files."""

import json
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tomli_w
from pydantic import AfterValidator, Field
from pydantic_core import to_jsonable_python

from requant.ir import DType
from requant.options import Names, QuantizeOptions, Real, WeightType
from requant.solver.candidates import SMALLEST_SCALE
from requant.support.declarations import Declaration, Form, Help, declarations
from requant.support.errors import UsageError, suggest
from requant.support.files import read_file

VERSION = 1
_LONGEST_QUOTE = 60
_NOT_SAVED = ("min_sqnr", "threads")
"""A saved recipe needs no search, and suits any machine."""


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError
    return ends


_Ends = Annotated[tuple[Real, Real], AfterValidator(_rising)]
_Scale = Annotated[Real, Field(ge=SMALLEST_SCALE)]
_Code = Annotated[int, Field(strict=True, ge=-(2**15), lt=2**16)]


@dataclass(frozen=True)
class Entry:
    """One [[layer]] table: decisions for the layers and inputs that its patterns match."""

    match: Annotated[Names, Field(min_length=1)]
    activations: Annotated[Literal[DType.INT8, DType.INT16, DType.FLOAT32] | None, Help()] = None
    weights: Annotated[WeightType | None, Help()] = None
    port_type: Annotated[Literal[DType.INT8, DType.INT16, DType.FLOAT32] | None, Help()] = None
    range: Annotated[_Ends | None, Form("[low, high], with low below high")] = None
    scale: Annotated[_Scale | None, Form("a positive number")] = None
    zero_point: Annotated[_Code | None, Form("a code")] = None


Entries = tuple[Entry, ...]

OPTION_KEYS = {
    keyword: each for keyword, each in declarations(QuantizeOptions).items() if each.help.in_recipes
}
LAYER_KEYS = declarations(Entry)


@dataclass(frozen=True)
class Recipe:
    options: QuantizeOptions = field(default_factory=QuantizeOptions)
    layers: Entries = ()
    """Where two decide the same thing, the later one holds."""
    source: str = field(default="the recipe", compare=False)


_Options = TypeVar("_Options", bound=QuantizeOptions)


def with_recipe(options: _Options) -> _Options:
    """The options, over those of the recipe that they name."""
    return options.filled_from(read_recipe(options.recipe).options) if options.recipe else options


def read_recipe(path: Path) -> Recipe:
    try:
        table = tomllib.loads(read_file(path, UsageError).decode("utf-8-sig"))
    except (ValueError, RecursionError) as failure:
        raise UsageError(f"{path}: it is not TOML ({failure}). Correct it.") from None
    _check_version(table.pop("version", None), path)
    layers = table.pop("layer", [])
    if not isinstance(layers, list) or not all(isinstance(each, dict) for each in layers):
        raise UsageError(f"{path}: layers need tables of their own. Start each with [[layer]].")
    values = _checked(table, OPTION_KEYS, str(path), others=("version", "layer"))
    return Recipe(
        QuantizeOptions(given=frozenset(values), **values),
        tuple(_entry(each, f"{path}, [[layer]] {n}") for n, each in enumerate(layers, 1)),
        str(path),
    )


def format_recipe(recipe: Recipe) -> str:
    saved = recipe.options.given.difference(_NOT_SAVED)
    options = _table(recipe.options, (each for key, each in OPTION_KEYS.items() if key in saved))
    # The library would put a short table on one line, and people copy these to make their own.
    layers = (tomli_w.dumps(_table(entry, LAYER_KEYS.values())) for entry in recipe.layers)
    return "\n[[layer]]\n".join([tomli_w.dumps({"version": VERSION, **options}), *layers])


def _table(source: object, declared: Iterable[Declaration]) -> dict[str, object]:
    values = {each.key: getattr(source, each.keyword) for each in declared}
    return {key: to_jsonable_python(each) for key, each in values.items() if each not in (None, ())}


def _check_version(version: object, path: Path) -> None:
    if version is None:
        raise UsageError(f"{path}: it names no version. Start it with `version = {VERSION}`.")
    if type(version) is not int or version != VERSION:
        raise UsageError(
            f"{path}: its version is {_quoted(version)}, and this requant reads {VERSION}. "
            "Correct it, or upgrade requant."
        )


def _checked(
    table: Mapping[str, Any],
    declared: Mapping[str, Declaration],
    place: str,
    others: tuple[str, ...] = (),
) -> dict[str, Any]:
    """The table by keyword. A key may be spelled as on the command line or as in Python."""
    values = {}
    for key, value in table.items():
        keyword = key.replace("-", "_")
        if keyword not in declared:
            hint = suggest(key, [*(each.key for each in declared.values()), *others])
            if keyword in OPTION_KEYS:
                hint = "Put it above the first [[layer]]."
            raise UsageError(f"{place}: there is no key {key!r}. {hint}")
        if keyword in values:
            raise UsageError(f"{place}: {key} is given twice. Remove one.")
        try:
            values[keyword] = declared[keyword].convert(value)
        except ValueError:
            wanted = declared[keyword].form.wanted
            raise UsageError(f"{place}: {key} cannot be {_quoted(value)}. Give {wanted}.") from None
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
    if values.get("activations") is DType.FLOAT32 and len(values.keys() - {"port_type"}) > 2:
        raise UsageError(f"{place}: a float layer has no weight type, range or scale. Remove it.")
    return Entry(**values)


def _quoted(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
