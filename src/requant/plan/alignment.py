"""Memory that starts on a cache line, so that no vector straddles two without need."""

import numpy as np

from requant.ir import Array

ALIGNMENT = 64


def round_to_lines(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_zeros(size: int) -> Array:
    spacious = np.zeros(size + ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % ALIGNMENT
    return spacious[start : start + size]


def aligned(data: Array) -> Array:
    """These bytes, moved if they must be."""
    if data.ctypes.data % ALIGNMENT == 0:
        return data
    moved = aligned_zeros(data.size)
    moved[:] = data
    return moved
