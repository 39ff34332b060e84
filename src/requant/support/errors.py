"""Everything that requant raises on purpose.

A message names the file, sample or layer, the cause, and a next step.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

from requant.support.wording import some


class RequantError(Exception):
    """The base of all errors that a user can act on."""


class UsageError(RequantError):
    """An option is wrong, or two options contradict each other."""


class ModelError(RequantError):
    """A model is unreadable or malformed, or cannot be turned into what was asked for."""


class SamplesError(RequantError):
    """Samples are unreadable, or do not fit the model."""


class OutputError(RequantError):
    """A result cannot be written."""


class MissingExtraError(RequantError):
    """The job needs an optional package that is not installed."""


@dataclass(frozen=True)
class Refusal:
    """Why one layer cannot be handled."""

    layer: str
    operator: str
    reason: str

    def __str__(self) -> str:
        return f"{self.layer} ({self.operator}): {self.reason}"


class UnsupportedError(ModelError):
    """Some layers cannot be handled. It lists them all, so that one run shows the whole job."""

    def __init__(self, headline: str, refusals: Iterable[Refusal], advice: str) -> None:
        self.headline, self.refusals, self.advice = headline, tuple(refusals), advice
        super().__init__(headline, self.refusals, advice)

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"  {each}" for each in self.refusals), self.advice])


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known words nearest to a mistyped one."""
    choices = list(known)
    folded = word.casefold()
    containing = [choice for choice in choices if folded in choice.casefold()]
    near = list(dict.fromkeys(get_close_matches(word, choices) + containing))[:3]
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Choose from {some(map(repr, choices), most=8)}."
