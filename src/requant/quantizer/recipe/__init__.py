"""Recipes: options, and decisions about single layers, in a TOML file."""

from requant.quantizer.recipe.document import (
    Entries,
    Entry,
    Recipe,
    format_recipe,
    read_recipe,
    with_recipe,
)

__all__ = ["Entries", "Entry", "Recipe", "format_recipe", "read_recipe", "with_recipe"]
