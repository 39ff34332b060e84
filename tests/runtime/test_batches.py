import threading

import pytest
from threadpoolctl import threadpool_info

from requant.runtime.batches import blas_threads, deal


@pytest.mark.parametrize("count", [0, 1, 7, 100])
@pytest.mark.parametrize(("threads", "grain"), [(1, 1), (2, 1), (3, 6)])
def test_each_sample_is_dealt_once_in_whole_grains(count, threads, grain):
    shares = []
    deal(shares.append, count, threads, grain)
    assert sorted(sample for share in shares for sample in share) == list(range(count))
    assert all(share.start % grain == 0 for share in shares)


def test_a_thread_that_is_held_up_leaves_the_rest_to_the_other():
    last_done = threading.Event()

    def work(share):
        if 99 in share:
            last_done.set()
        if 0 in share:
            assert len(share) == 25
            assert last_done.wait(60)

    deal(work, 100, threads=2)


def test_the_earliest_failure_is_raised_though_it_comes_last():
    later_failed = threading.Event()

    def work(share):
        if 0 in share:
            later_failed.wait(60)
        later_failed.set()
        raise ValueError(f"at {share.start}")

    with pytest.raises(ValueError, match="at 0"):
        deal(work, 100, threads=2)


def test_blas_takes_the_threads_that_it_is_given_and_gets_its_own_back():
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    if not (before := counts()):
        pytest.skip("This NumPy's BLAS has no threads to set.")
    with blas_threads(1):
        with blas_threads(2):
            assert max(counts()) == 2
        assert min(counts()) == 1
    assert counts() == before
