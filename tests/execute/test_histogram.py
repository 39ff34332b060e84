import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.execute.histogram import BINS, BitCounter


@pytest.mark.parametrize("size", [0, 1, 10_001])
def test_counts_add_to_those_before(size):
    bits = np.random.default_rng(0).integers(2**32, size=(size, 2), dtype=np.uint32)[:, 0]
    counter = BitCounter()
    for part in np.array_split(bits, 2):
        counter.add(part.view(np.float32))
    assert_array_equal(counter.counts, np.bincount(bits >> 16, minlength=BINS))
