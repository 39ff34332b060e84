"""Reading the declaration of an option: a dataclass field, whose annotation says all about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from enum import Enum
from inspect import get_annotations
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np
from pydantic import TypeAdapter

from requant.support.errors import UsageError, suggest


@dataclass(frozen=True)
class Form:
    """How people give a kind of value. A flag or a choice needs none."""

    wanted: str
    """What an error asks for."""
    metavar: str = ""
    parse: Callable[[list[str]], object] = lambda texts: texts[-1]
    """From what each use of the option on the command line says. It may raise ValueError."""
    typed: str = ""
    """What an error asks for on the command line, where that differs."""


@dataclass(frozen=True)
class Help:
    text: str = ""
    metavar: str = ""
    in_recipes: bool = True


@dataclass(frozen=True)
class Declaration:
    keyword: str
    annotation: Any

    @property
    def key(self) -> str:
        """Its name in a recipe, and after the dashes on the command line."""
        return self.keyword.replace("_", "-")

    @property
    def help(self) -> Help:
        return next((each for each in _parts(self.annotation) if isinstance(each, Help)), Help())

    @property
    def is_flag(self) -> bool:
        return bool in _parts(self.annotation)

    @property
    def choices(self) -> Mapping[str, object]:
        """By the word for each."""
        for part in _parts(self.annotation):
            if get_origin(part) is Literal:
                return {str(each): each for each in get_args(part)}
            if isinstance(part, type) and issubclass(part, Enum):
                return {str(each): each for each in part}
        return {}

    @property
    def form(self) -> Form:
        plain = Form(" or ".join(f'"{word}"' for word in self.choices) or "true or false")
        return next((each for each in _parts(self.annotation) if isinstance(each, Form)), plain)

    def convert(self, value: object) -> object:
        """`value` in the declared type. It raises ValueError if it is none."""
        plain = _plain(value)
        chosen = self.choices.get(str(plain), plain)
        return TypeAdapter(self.annotation).validate_python(chosen)

    def check(self, value: object) -> object:
        """As `convert`, for a keyword argument."""
        try:
            return self.convert(value)
        except ValueError:
            shown, wanted = _plain(value), self.form.wanted
            hint = suggest(str(shown), self.choices) if self.choices else f"Give {wanted}."
            raise UsageError(f"--{self.key} cannot be {shown!r}. {hint}") from None

    def parse(self, texts: list[str]) -> object:
        try:
            return self.form.parse(texts)
        except ValueError:
            wanted = self.form.typed or self.form.wanted
            raise UsageError(
                f"--{self.key} cannot be {' '.join(texts)!r}. Give {wanted}."
            ) from None


def declarations(table: type) -> Mapping[str, Declaration]:
    """Those of a dataclass by keyword: its own, and then those of its bases."""
    keywords = (name for base in table.__mro__ for name in get_annotations(base))
    found = {each.name: each.type for each in fields(table) if get_origin(each.type) is Annotated}
    return {name: Declaration(name, found[name]) for name in keywords if name in found}


def _parts(annotation: object) -> list[object]:
    """An annotation, and all that it is made of."""
    return [annotation, *(part for each in get_args(annotation) for part in _parts(each))]


def _plain(value: object) -> object:
    """NumPy's numbers, arrays and types as Python's: np.int8 will do for "int8"."""
    match value:
        case np.ndarray() | np.generic():
            return value.tolist()
        case type():
            return value.__name__
        case Mapping():
            return {key: _plain(each) for key, each in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
    return value
