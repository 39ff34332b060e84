import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.runtime.reductions import BINS, BitCounter, ColumnReducer


@pytest.mark.parametrize("lengths", [[1], [10_001], [3, 1, 500]])
def test_each_run_adds_to_its_own_counts(lengths):
    turns = np.random.default_rng(0).integers(2**32, size=(sum(lengths), 2), dtype=np.uint32)
    counter = BitCounter(lengths)
    for bits in turns.T:
        counter.add(bits.view(np.float32))
    runs = np.split(turns, np.cumsum(lengths)[:-1])
    assert_array_equal(counter.counts, [np.bincount(r.ravel() >> 16, minlength=BINS) for r in runs])


def test_each_table_has_its_own_columns():
    shapes = [(5, 37), (1, 1), (9, 16), (2, 3), (3, 20)]
    rng = np.random.default_rng(0)
    tables = [rng.integers(-99, 99, shape).astype(np.float32) for shape in shapes]
    figures = ColumnReducer(shapes).reduce(np.concatenate(tables, axis=None))
    expected = [[x.min(0), x.max(0), x.sum(0), np.square(x).sum(0)] for x in tables]
    assert_array_equal(figures, np.concatenate(expected, axis=1))
