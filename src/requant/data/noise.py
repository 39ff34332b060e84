"""Seeded samples, for checks that need some input and do not care which."""

from collections.abc import Mapping

import numpy as np

from requant.ir import Array, Batch, TensorType


def noise(inputs: Mapping[str, TensorType], count: int, seed: int = 0) -> Batch:
    rng = np.random.default_rng(seed)
    return {port: _noise(rng, type, count) for port, type in inputs.items()}


def _noise(rng: np.random.Generator, type: TensorType, count: int) -> Array:
    shape, dtype = (count, *type.shape), type.dtype
    if dtype.is_float:
        return rng.uniform(-1, 1, shape).astype(dtype.numpy)
    # Plain integers are often indices, and 0 and 1 lie within any table.
    low, high = (dtype.lowest, dtype.highest) if type.quantization else (0, 1)
    return rng.integers(low, high, shape, endpoint=True).astype(dtype.numpy)
