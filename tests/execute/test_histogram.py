import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.execute.histogram import BINS, count_top_bits


@pytest.mark.parametrize("size", [0, 1, 10_001])
def test_counts_add_to_those_before(size):
    bits = np.random.default_rng(0).integers(2**32, size=(size, 2), dtype=np.uint32)[:, 0]
    counts = np.ones(BINS, np.int64)
    count_top_bits(bits.view(np.float32), counts)
    assert_array_equal(counts, 1 + np.bincount(bits >> 16, minlength=BINS))
