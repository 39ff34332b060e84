"""Histograms of float32 values by their top 16 bits, counted in native code."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from requant.execute.isa import choose_instruction_set
from requant.ir import Array

BINS = 2**16


def count_top_bits(values: Array, counts: Array) -> None:
    """Add to `counts`, which is int64[BINS]. Other threads run meanwhile."""
    assert (counts.dtype.name, counts.shape, counts.flags.carray) == ("int64", (BINS,), True)
    floats = np.ascontiguousarray(values, np.float32)
    if floats.size:
        _counter()(floats.ctypes.data, floats.size, counts.ctypes.data)


@cache
def _counter() -> Callable[[int, int, int], int]:
    from requant.execute.codegen import machine  # LLVM loads on first use
    from requant.execute.codegen.counter import emit_counter

    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return signature(machine.load("counter", emit_counter, choose_instruction_set()))
