import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.runtime.histogram import BINS, BitCounter


@pytest.mark.parametrize("lengths", [[1], [10_001], [3, 1, 500]])
def test_each_run_adds_to_its_own_counts(lengths):
    turns = np.random.default_rng(0).integers(2**32, size=(sum(lengths), 2), dtype=np.uint32)
    counter = BitCounter(lengths)
    for bits in turns.T:
        counter.add(bits.view(np.float32))
    runs = np.split(turns, np.cumsum(lengths)[:-1])
    assert_array_equal(counter.counts, [np.bincount(r.ravel() >> 16, minlength=BINS) for r in runs])
