"""Work over many samples, as shards whose results the caller merges: here, or on a Dask cluster."""

import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, pairwise, starmap
from typing import Any, TypeVar

from requant.data import Samples
from requant.ir import Batch
from requant.support import extras
from requant.support.diagnostics import progress
from requant.support.errors import RequantError

Result = TypeVar("Result")
Task = Callable[[Batch, int], Result]
"""It takes a shard, and the number of its first sample for messages, as `Runtime.run` does."""

_CONNECT_SECONDS = 10

_client: ContextVar[Any] = ContextVar("client", default=None)
_on_this_thread = threading.local()


def map_shards(
    task: Task[Result], samples: Samples, label: str, size: int | None = None
) -> Iterator[Result]:
    """The task's result for each batch of `size` samples, in order.

    `task` must pickle. Shards are the same on a cluster as here, and so are the results.
    """
    size = size or samples.batch_size
    series = [
        [part[start : start + size] for start in range(0, len(part), size)]
        for part in _independent_parts(samples, size)
    ]
    shards, client = list(chain.from_iterable(series)), _client.get()
    results = _remotely(client, task, series) if client else starmap(task, map(_read, shards))
    with progress(label, len(samples)) as advance:
        for shard, result in zip(shards, results, strict=True):
            yield result
            advance(len(shard))


def _independent_parts(samples: Samples, size: int) -> Iterator[Samples]:
    """A step needs the one before it, so a stream stays whole, unless its states are known."""
    cuts = [0]
    are_chained = samples.stream_starts and not samples.states
    for start in samples.stream_starts if are_chained else range(0, len(samples), size):
        if cuts[-1] + size <= start < len(samples):
            cuts.append(start)
    return (samples[start:stop] for start, stop in pairwise([*cuts, len(samples)]))


def _read(shard: Samples) -> tuple[Batch, int]:
    return shard.read(), shard.indices[0]


@contextmanager
def on_cluster(scheduler: object | None) -> Iterator[None]:
    """Send the block's shards to a Dask scheduler, given by its address or as a client."""
    if not isinstance(scheduler, str):
        token = _client.set(scheduler)
        try:
            yield
        finally:
            _client.reset(token)
        return
    extras.require("distributed", extra="dask", purpose="--scheduler")
    from distributed import Client

    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RequantError(
            f"{scheduler}: cannot reach a Dask scheduler there ({error}). Check the address."
        ) from None
    with client, on_cluster(client):
        yield


def _remotely(
    client: Any, task: Task[Result], series: Iterable[Iterable[Samples]]
) -> Iterator[Result]:
    """A worker takes a series of shards. Only a few are under way at once, so memory stays flat.

    Samples and the job travel in tasks, not as scattered data, which would die with its worker.
    """
    threads = sum(client.nthreads().values())
    if not threads:
        raise RequantError("The Dask cluster has no workers. Start some, and try again.")
    key = os.urandom(8).hex()
    job = client.submit(bytes, pickle.dumps(task), key=f"job-{key}")
    pending: deque[Any] = deque()
    for shards in series:
        pending.append(client.submit(_work, key, job, list(map(_read, shards)), pure=False))
        if len(pending) > 2 * threads:
            yield from _collect(pending.popleft())
    while pending:
        yield from _collect(pending.popleft())


def _work(key: str, job: bytes, shards: Iterable[tuple[Batch, int]]) -> list[object]:
    """Run on a cluster's thread, which keeps the task of its latest job."""
    if getattr(_on_this_thread, "key", None) != key:
        _on_this_thread.task, _on_this_thread.key = pickle.loads(job), key
    return list(starmap(_on_this_thread.task, shards))


def _collect(future: Any) -> Any:
    from distributed import KilledWorker

    try:
        return future.result()
    except (CancelledError, ImportError, KilledWorker, OSError) as error:
        raise RequantError(
            f"The Dask cluster could not finish a shard ({error}). "
            "Check that its workers run, have this version of requant, and have memory enough."
        ) from None
