"""From a command's parameters to the keywords of its public function."""

from collections.abc import Callable, Mapping
from typing import Any

from requant.support.errors import UsageError


def keywords(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """What was not given is left out, so that a recipe can give it."""
    given = {
        key: value
        for key, value in parameters.items()
        if key != "json" and value is not None and value is not False and value != []
    }
    return {
        key: _PARSERS[key](key, value) if key in _PARSERS else value for key, value in given.items()
    }


def _numbers(key: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.strip("[]()").replace(",", " ").split() or [""]]
    except ValueError:
        raise UsageError(
            f"--{key} cannot be {text!r}. Give numbers, such as 127.5 or 1,2,3."
        ) from None


def _names(_key: str, lists: list[str]) -> list[str]:
    return [name.strip() for text in lists for name in text.split(",") if name.strip()]


def _shapes(_key: str, texts: list[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        name, _, lengths = text.rpartition("=")
        parts = [part.strip() for part in lengths.strip("[]()").replace("x", ",").split(",")]
        if not (name and all(part.isdecimal() for part in parts)):
            raise UsageError(f"--input-shape cannot be {text!r}. Write it as NAME=1,3,224,224.")
        shapes[name] = tuple(map(int, parts))
    return shapes


_PARSERS: dict[str, Callable[[str, Any], object]] = {
    "mean": _numbers,
    "std": _numbers,
    "inputs": _names,
    "outputs": _names,
    "input_shape": _shapes,
}
