"""Quantities and lists as people read them."""

from collections.abc import Iterable


def abbreviated(count: float, unit: str = "") -> str:
    """Such as "98.5 kB" or "12.5 M"."""
    for prefix in ("", "k", "M", "G"):
        if count < 999.5 or prefix == "G":
            break
        count /= 1000
    return f"{count:.3g} {prefix}{unit}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def decibels(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.1f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def some(names: Iterable[str], most: int = 6) -> str:
    """Such as "a, b, c and 4 more"."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")
