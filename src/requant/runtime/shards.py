"""Work over many samples, as shards whose results the caller merges: here, or on a Dask cluster."""

import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from requant.data import Samples
from requant.ir import Batch
from requant.runtime.program import Result, Worker
from requant.support import extras
from requant.support.diagnostics import progress
from requant.support.errors import RequantError

_CONNECT_SECONDS = 10

_client: ContextVar[Any] = ContextVar("client", default=None)
_on_this_thread = threading.local()


def map_shards(
    make_worker: Callable[[], Worker[Result]], samples: Samples, label: str, size: int | None = None
) -> Iterator[Result]:
    """The worker's result for each batch of `size` samples, in order.

    `make_worker` must pickle. Shards are the same on a cluster as here, and so are the results.
    """
    size = size or samples.batch_size
    starts = range(0, len(samples), size)
    shards = ((samples.read(start, start + size), samples.indices[start]) for start in starts)
    client = _client.get()
    results = _remotely(client, make_worker, shards) if client else _locally(make_worker, shards)
    with progress(label, len(samples)) as advance:
        for start, result in zip(starts, results, strict=True):
            yield result
            advance(min(size, len(samples) - start))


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


def _locally(
    make_worker: Callable[[], Worker[Result]], shards: Iterator[tuple[Batch, int]]
) -> Iterator[Result]:
    worker = make_worker()
    return (worker(batch, first) for batch, first in shards)


def _remotely(
    client: Any, make_worker: Callable[[], Worker[Result]], shards: Iterator[tuple[Batch, int]]
) -> Iterator[Result]:
    """Only a few shards are under way at once, so memory stays flat.

    Samples and the job travel in tasks, not as scattered data, which would die with its worker.
    """
    threads = sum(client.nthreads().values())
    if not threads:
        raise RequantError("The Dask cluster has no workers. Start some, and try again.")
    key = os.urandom(8).hex()
    job = client.submit(bytes, pickle.dumps(make_worker), key=f"job-{key}")
    pending: deque[Any] = deque()
    for batch, first in shards:
        task = client.submit(_work, key, job, batch, first, pure=False)
        pending.append(task)
        if len(pending) > 2 * threads:
            yield _collect(pending.popleft())
    while pending:
        yield _collect(pending.popleft())


def _work(key: str, job: bytes, batch: Batch, first: int) -> object:
    """Run on a cluster's thread, which keeps the worker of its latest job."""
    if getattr(_on_this_thread, "key", None) != key:
        _on_this_thread.worker, _on_this_thread.key = pickle.loads(job)(), key
    return _on_this_thread.worker(batch, first)


def _collect(task: Any) -> Any:
    from concurrent.futures import CancelledError

    from distributed import KilledWorker

    try:
        return task.result()
    except (CancelledError, ImportError, KilledWorker, OSError) as error:
        raise RequantError(
            f"The Dask cluster could not finish a shard ({error}). "
            "Check that its workers run, have this version of requant, and have memory enough."
        ) from None
