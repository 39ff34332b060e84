"""What any stage can tell the user without failing: notes, warnings and progress."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field


class RequantWarning(UserWarning):
    """A warning that no summary was open to receive."""


@dataclass
class Remarks:
    """Notes say what was done; warnings say what may be wrong. Each stands once, in order."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


Advance = Callable[[int], None]
ProgressDisplay = Callable[[str, int], AbstractContextManager[Advance]]

_remarks: ContextVar[Remarks | None] = ContextVar("remarks", default=None)
_display: ContextVar[ProgressDisplay | None] = ContextVar("display", default=None)


@contextmanager
def collect_remarks() -> Iterator[Remarks]:
    """Receive the remarks made inside the block. An enclosing block does not see them."""
    remarks = Remarks()
    token = _remarks.set(remarks)
    try:
        yield remarks
    finally:
        _remarks.reset(token)


def note(message: str) -> None:
    remarks = _remarks.get()
    if remarks is not None and message not in remarks.notes:
        remarks.notes.append(message)


def warn(message: str) -> None:
    remarks = _remarks.get()
    if remarks is None:
        warnings.warn(message, RequantWarning, stacklevel=2)
    elif message not in remarks.warnings:
        remarks.warnings.append(message)


def repeat(remarks: Remarks) -> None:
    """Make remarks again, for whoever receives them now."""
    for message in remarks.notes:
        note(message)
    for message in remarks.warnings:
        warn(message)


@contextmanager
def show_progress(display: ProgressDisplay) -> Iterator[None]:
    """Draw the progress of the work inside the block with `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def progress(label: str, total: int) -> AbstractContextManager[Advance]:
    """Announce `total` steps of work. Call the block's value with the steps just finished."""
    display = _display.get()
    return display(label, total) if display else nullcontext(lambda _steps: None)
