from itertools import combinations

import numpy as np
import pytest

from requant.plan.arena import Arena, Lifetime, allocate, liveness, overlaps


def test_a_buffer_lives_from_its_first_use_to_its_last():
    lifetimes = liveness([["a", "bb"], ["ccc"], ["a"]], nbytes=len)
    assert lifetimes == {"a": (0, 2, 1), "bb": (0, 0, 2), "ccc": (1, 1, 3)}


@pytest.mark.parametrize(("sizes", "least"), [((1, 4, 4), 8), ((4, 3, 3, 4), 7)])
def test_a_chain_takes_no_more_than_its_largest_pair(sizes, least):
    """Placing by time alone would take 9 for the first, and by size alone 10 for the second."""
    lifetimes = {i: Lifetime(i, i + 1, size) for i, size in enumerate(sizes)}
    assert allocate(lifetimes, alignment=1).nbytes == least


def share_bytes(arena, lifetimes):
    def meet(a, b):
        times, places = zip(*map(extent, (a, b)), strict=True)
        return set.intersection(*times) and set.intersection(*places)

    def extent(buffer):
        (first, last, nbytes), offset = lifetimes[buffer], arena.offsets[buffer]
        return set(range(first, last + 1)), set(range(offset, offset + nbytes))

    return any(meet(a, b) for a, b in combinations(lifetimes, 2))


@pytest.mark.parametrize("seed", range(30))
def test_live_buffers_never_share_bytes(seed):
    rng = np.random.default_rng(seed)
    drawn = rng.integers([12, 4, 30], size=(15, 3)).tolist()
    lifetimes = {
        i: Lifetime(first, first + more, size) for i, (first, more, size) in enumerate(drawn)
    }
    arena = allocate(lifetimes, alignment=4)
    assert not share_bytes(arena, lifetimes)
    assert not any(overlaps(arena, lifetimes))
    for buffer, offset in arena.offsets.items():
        assert offset % 4 == 0
        assert offset + lifetimes[buffer].nbytes <= arena.nbytes
    disturbed = Arena({**arena.offsets, 0: int(rng.integers(arena.nbytes))}, arena.nbytes)
    assert any(overlaps(disturbed, lifetimes)) == share_bytes(disturbed, lifetimes)
