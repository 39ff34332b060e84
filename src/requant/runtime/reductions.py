"""Reductions of float32 values that NumPy would need several passes for, in native code."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from requant.backends.llvm.jit import Emit, choose_instruction_set, load_functions
from requant.backends.llvm.routines import emit_counter, emit_reducer
from requant.ir import Array

BINS = 2**16

_Size, _Address = ctypes.c_int64, ctypes.c_void_p


class BitCounter:
    """A histogram of the top 16 bits, for each of several runs of values that lie end to end."""

    def __init__(self, lengths: Sequence[int]) -> None:
        assert min(lengths) > 0
        self.counts = np.zeros((len(lengths), BINS), np.int64)
        self._bounds = np.cumsum([0, *lengths], dtype=np.int64)
        self._tables = self._bounds.ctypes.data, len(lengths), self.counts.ctypes.data

    def add(self, values: Array) -> None:
        """Other threads run meanwhile."""
        floats = np.ascontiguousarray(values, np.float32)
        assert floats.size == self._bounds[-1]
        _load(emit_counter, _Address, _Address, _Size, _Address)(floats.ctypes.data, *self._tables)


class ColumnReducer:
    """The least, greatest, sum and sum of squares of each column, of tables that lie end to end."""

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        self._shapes = np.array(shapes, np.int64)
        assert self._shapes.min() > 0
        self._size = int(self._shapes.prod(1).sum())
        self.columns = int(self._shapes[:, 1].sum())

    def reduce(self, values: Array) -> Array:
        """[4, columns]. Other threads run meanwhile."""
        floats = np.ascontiguousarray(values, np.float32)
        assert floats.size == self._size
        figures = np.array([[np.inf], [-np.inf], [0], [0]], np.float32).repeat(self.columns, 1)
        tables = floats.ctypes.data, self._shapes.ctypes.data, len(self._shapes)
        reducer = _load(emit_reducer, _Address, _Address, _Size, _Address, _Size)
        reducer(*tables, figures.ctypes.data, self.columns)
        return figures


@cache
def _load(emit: Emit, *parameters: type) -> Callable[..., int]:
    (function,) = load_functions({emit.__name__: emit}, choose_instruction_set())
    return ctypes.CFUNCTYPE(_Size, *parameters)(function)
