"""Keras's JSON, with a check of type on each value that is read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from requant.formats.importer import MalformedError


def parse_json(text: str | bytes) -> "Settings":
    try:
        return Settings.of(json.loads(text, object_hook=_revived))
    except ValueError:
        raise MalformedError("its configuration is damaged") from None


def _revived(entry: dict[str, object]) -> object:
    """The plain Python values that Keras spells as objects. Tuples and arrays become lists."""
    match entry:
        case {"class_name": "__tuple__" | "TensorShape", "items": items}:
            return items
        case {"class_name": "__tuple__" | "__numpy__" | "__tensor__", "config": config}:
            return config.get("value") if isinstance(config, dict) else config
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__slice__", "config": config}:
            return config
        case {"class_name": "Sequential", "config": list(layers)}:  # until Keras 2.2
            return entry | {"config": {"name": "sequential", "layers": layers}}
        case {"start": start, "stop": stop, "step": step} if len(entry) == 3:
            return slice(start, stop, step)
    return entry


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Settings:
    """A key that holds null counts as absent. Several keys are one setting's names over time."""

    entries: Mapping[str, object]

    @staticmethod
    def of(value: object) -> "Settings":
        if not isinstance(value, dict):
            raise MalformedError("its configuration is damaged")
        return Settings(value)

    def get(self, *keys: str) -> object:
        return next((self.entries[key] for key in keys if self.entries.get(key) is not None), None)

    def has(self, *keys: str) -> bool:
        return self.get(*keys) is not None

    def flag(self, *keys: str, default: bool = False) -> bool:
        return bool(self.get(*keys)) if self.has(*keys) else default

    def text(self, *keys: str, default: str | None = None) -> str:
        value = self.get(*keys) if self.has(*keys) else default
        if not isinstance(value, str):
            raise _wrong(keys, "a text")
        return value

    def real(self, *keys: str, default: float | None = None) -> float:
        value = self.get(*keys) if self.has(*keys) else default
        if not isinstance(value, int | float):
            raise _wrong(keys, "a number")
        return float(value)

    def integer(self, *keys: str, default: int | None = None) -> int:
        return self.integers(*keys, count=1, default=default)[0]

    def integers(
        self, *keys: str, count: int | None = None, default: int | None = None
    ) -> tuple[int, ...]:
        """A single number stands for `count` of them."""
        value = self.get(*keys) if self.has(*keys) else default
        items = value if isinstance(value, list) else [value] * (count or 1)
        numbers = tuple(each for each in items if isinstance(each, int))
        if len(numbers) != len(items) or count not in (None, len(numbers)):
            raise _wrong(keys, "a whole number" if count == 1 else "whole numbers, one an axis")
        return numbers

    def items(self, *keys: str) -> list[object]:
        return as_list(self.get(*keys)) if self.has(*keys) else []

    def child(self, key: str) -> "Settings":
        return Settings.of(self.get(key) or {})


def _wrong(keys: tuple[str, ...], kind: str) -> MalformedError:
    return MalformedError(f"its {keys[0]} must be {kind}")
