"""A plan as plain code and numbers. One native call runs it on any number of samples."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from requant.backends.llvm.machine import Function, load
from requant.ir import Array, Batch
from requant.plan.alignment import aligned, aligned_zeros
from requant.runtime.batches import Spares, bad_index
from requant.support.errors import ModelError

_Size, _Address = ctypes.c_int64, ctypes.c_void_p
_Driver = ctypes.CFUNCTYPE(_Size, _Size, _Address, _Size, _Address, _Address, _Size)


@dataclass(frozen=True, eq=False)
class Image:
    """It holds no address, so it can be kept. The arguments of all calls are numbered in a row."""

    driver: Function
    calls: tuple[Function, ...]
    first_arguments: Array
    gathers: Mapping[int, tuple[str, int]]
    """For each call that can fail: its layer, and the length that an index must stay under."""
    constants: Array
    arena_bytes: int
    offsets: Array
    """For each argument, how many bytes into its memory it points."""
    advances: Array
    """For each argument, by how many bytes it moves from one sample to the next."""
    in_constants: list[int]
    """The arguments that point there. So too for the rest, of which two go by port."""
    in_arena: list[int]
    in_inputs: Mapping[str, list[int]]
    in_outputs: Mapping[str, list[int]]


class LoadedImage:
    def __init__(self, image: Image) -> None:
        self._image = image = replace(image, constants=aligned(image.constants))
        self._driver = _Driver(load(image.driver))
        self._make_desk = partial(_Desk, image, list(map(load, image.calls)))
        self._desks = Spares[_Desk]()

    def run(self, inputs: Batch, results: Batch, start: int, turns: int, first: int) -> None:
        """Run it so many times, from sample `start` of batches that are dense and fit it.

        ctypes lets other threads run meanwhile. Messages number the samples from `first`.
        """
        if not turns or not self._image.calls:
            return
        with self._desks.borrow(self._make_desk) as desk:
            desk.aim(inputs, results, start)
            status = self._driver(turns, *desk.tables)
        if status:
            turn, call = divmod(status - 1, len(self._image.calls))
            raise bad_index(first + start + turn, *self._image.gathers[call])


class _Desk:
    """What one thread needs: an arena, and the driver's tables of addresses."""

    def __init__(self, image: Image, functions: list[int]) -> None:
        self._image = image
        self._arena = _make_arena(image.arena_bytes)
        self._starts = image.offsets.copy()
        self._starts[image.in_arena] += self._arena.ctypes.data
        self._starts[image.in_constants] += image.constants.ctypes.data
        self._addresses = np.empty_like(self._starts)
        addresses, advances = self._addresses.ctypes.data, image.advances.ctypes.data
        firsts = addresses + image.first_arguments * self._addresses.itemsize
        self._calls = np.column_stack([functions, firsts])
        count = len(self._starts)
        self.tables = self._calls.ctypes.data, len(functions), addresses, advances, count

    def aim(self, inputs: Batch, results: Batch, sample: int) -> None:
        self._addresses[:] = self._starts
        for ports, batch in ((self._image.in_inputs, inputs), (self._image.in_outputs, results)):
            for port, arguments in ports.items():
                self._addresses[arguments] += batch[port][sample:].ctypes.data


def _make_arena(size: int) -> Array:
    try:
        return aligned_zeros(size)
    except (MemoryError, ValueError):
        raise ModelError(
            f"The model needs {size / 2**30:,.1f} GB of working memory, which is more than there "
            "is. Use smaller inputs."
        ) from None
