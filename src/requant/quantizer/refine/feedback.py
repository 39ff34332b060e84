"""NoiseSource filters with error feedback: later weights make up for the error of earlier ones.

A filter's error e costs e' H e at the layer's output, where H is the covariance of its input.
With H = L L', that is the sum over k of (L[k, k] e[k] + L[k+1:, k] . e[k+1:]) squared. Going from
the last weight to the first, each is rounded to make its own term least. This is Babai's nearest
plane algorithm, and gives the same codes as GPTQ without inverting H.
"""

import numpy as np

from requant.ir import Array

_BLOCK = 64


def round_with_feedback(filters: Array, covariance: Array, lowest: int, highest: int) -> Array:
    """Codes for `filters`, which are [groups, channels, depth] in steps of their scales.

    `covariance` is [groups, depth, depth], and positive definite.
    """
    # The liveliest inputs are rounded first, while most others can still make up for them.
    order = np.argsort(np.diagonal(covariance, 0, 1, 2), kind="stable")
    groups = np.arange(len(order))[:, None]
    lower = np.linalg.cholesky(covariance[groups[..., None], order[..., None], order[:, None]])
    shares = (lower / np.diagonal(lower, 0, 1, 2)[:, None]).mT.astype(np.float32)
    wanted = filters.mT[groups, order].astype(np.float32)
    errors = np.zeros_like(wanted)
    codes = np.empty_like(wanted)
    for stop in range(order.shape[1], 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        aims = wanted[:, start:stop] + shares[:, start:stop, stop:] @ errors[:, stop:]
        for k in reversed(range(start, stop)):
            aim = aims[:, k - start] + (shares[:, k, None, k:stop] @ errors[:, k:stop])[:, 0]
            codes[:, k] = np.rint(aim).clip(lowest, highest)
            errors[:, k] = wanted[:, k] - codes[:, k]
    return np.asarray(codes[groups, np.argsort(order)].mT)
