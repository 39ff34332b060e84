"""The C library's float32 functions, from which the runtimes fill their tables.

NumPy's differ from them in the last place, which is enough to move an entry of a 16-bit table.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache

import numpy as np

from requant.numerics.dtypes import Array


@cache
def _load(name: str) -> Callable[[float], float]:
    # Python itself links to the mathematics library, so the process already holds it.
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, library))


def _elementwise(name: str) -> Callable[[Array], Array]:
    def apply(x: Array) -> Array:
        return np.fromiter(map(_load(name), x.ravel().tolist()), np.float32).reshape(x.shape)

    return apply


erfc = _elementwise("erfcf")
exp = _elementwise("expf")
expm1 = _elementwise("expm1f")
log = _elementwise("logf")
tanh = _elementwise("tanhf")
