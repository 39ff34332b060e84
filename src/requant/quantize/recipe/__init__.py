"""Recipes: options, and decisions about single layers, in a TOML file."""

from requant.quantize.recipe.document import Entry, Recipe, format_recipe, read_recipe

__all__ = ["Entry", "Recipe", "format_recipe", "read_recipe"]
