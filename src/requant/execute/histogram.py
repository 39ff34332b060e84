"""Histograms of float32 values by their top 16 bits, counted in native code."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from requant.execute.isa import choose_instruction_set
from requant.ir import Array

BINS = 2**16


class BitCounter:
    def __init__(self) -> None:
        self.counts = np.zeros(BINS, np.int64)
        self._address = self.counts.ctypes.data

    def add(self, values: Array) -> None:
        """Other threads run meanwhile."""
        floats = np.ascontiguousarray(values, np.float32)
        if floats.size:
            _counter()(floats.ctypes.data, floats.size, self._address)


@cache
def _counter() -> Callable[[int, int, int], int]:
    from requant.execute.codegen import machine  # LLVM loads on first use
    from requant.execute.codegen.counter import emit_counter

    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    function = machine.compiled("counter", emit_counter, choose_instruction_set())
    return signature(machine.load(function))
