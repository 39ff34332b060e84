"""Sparing Python's cycle collector the work that finds no garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


@contextmanager
def paused_collection() -> Iterator[None]:
    """For brief work that makes very many objects and keeps most, such as importing or planning."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def end_start_up() -> None:
    """For a process of our own: never look at the modules again, and seldom at anything else."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
