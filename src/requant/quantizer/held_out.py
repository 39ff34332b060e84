"""Which samples are held out, so that a model can be judged on some that it does not rest on."""

import numpy as np

from requant.data import Samples
from requant.ir import Array

FEWEST_TO_SPLIT = 8
_MOST_HELD_OUT = 64
_STRETCHES, _LONGEST_STRETCH = 3, 256


def split_samples(samples: Samples) -> tuple[Samples, Samples]:
    """Those to fit on, and those to hold out."""
    held_out = held_out_places(samples)
    fitting = np.setdiff1d(np.arange(len(samples)), held_out)
    return samples.take(fitting.tolist()), samples.take(sorted(held_out.tolist()))


def held_out_places(samples: Samples) -> Array:
    """A seeded choice, as files are often sorted."""
    count = len(samples)
    if count < FEWEST_TO_SPLIT:
        return np.arange(0)
    if samples.stream_starts:
        return _stretches(count)
    return np.random.default_rng(0).permutation(count)[: min(count // 4, _MOST_HELD_OUT)]


def _stretches(count: int) -> Array:
    """Steps are much like their neighbours, so they are held out together: the middles of parts."""
    parts = min(_STRETCHES, count // 4)
    length = min(count // parts // 4, _LONGEST_STRETCH)
    starts = (2 * np.arange(parts) + 1) * count // (2 * parts) - length // 2
    return np.add.outer(starts, np.arange(length)).ravel()
