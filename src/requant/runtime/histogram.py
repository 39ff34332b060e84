"""Histograms of float32 values by their top 16 bits, counted in native code."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from requant.backends.llvm.jit import choose_instruction_set, load_functions
from requant.backends.llvm.routines import emit_counter
from requant.ir import Array

BINS = 2**16


class BitCounter:
    """A histogram for each of several runs of values, which lie end to end."""

    def __init__(self, lengths: Sequence[int]) -> None:
        assert min(lengths) > 0
        self.counts = np.zeros((len(lengths), BINS), np.int64)
        self._bounds = np.cumsum([0, *lengths], dtype=np.int64)
        self._tables = self._bounds.ctypes.data, len(lengths), self.counts.ctypes.data

    def add(self, values: Array) -> None:
        """Other threads run meanwhile."""
        floats = np.ascontiguousarray(values, np.float32)
        assert floats.size == self._bounds[-1]
        _counter()(floats.ctypes.data, *self._tables)


@cache
def _counter() -> Callable[..., int]:
    size, address = ctypes.c_int64, ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(size, address, address, size, address)
    (function,) = load_functions({"counter": emit_counter}, choose_instruction_set())
    return signature(function)
