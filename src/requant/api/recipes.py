"""Options from a recipe, and into one."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from requant.api.keywords import Keywords
from requant.quantizer.recipe import Entries, Recipe, format_recipe, read_recipe

_NOT_SAVED = ("labels", "min_sqnr", "recipe", "scheduler", "threads")


def with_recipe(keywords: Keywords) -> Keywords:
    """The keywords, over those of the recipe that they name."""
    if "recipe" not in keywords:
        return keywords
    path = Path(keywords["recipe"])
    return {**read_recipe(path).options, **keywords, "recipe": path}


def recipe_text(keywords: Keywords, layers: Entries) -> str:
    """What gives the same types again, without the search."""
    options = {key: _plain(value) for key, value in keywords.items() if key not in _NOT_SAVED}
    stated = {key: value for key, value in options.items() if value != []}
    return format_recipe(Recipe(stated, layers))


def _plain(value: object) -> object:
    """NumPy's numbers, arrays and types, as TOML can hold them."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return value.__name__ if isinstance(value, type) else np.asarray(value).tolist()
