"""What every runtime does with a batch: check it, make room for results, and share it out."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Generic, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from requant.ir import Array, Batch, DType, Graph, State, TensorType, Value
from requant.support.errors import ModelError, SamplesError, UsageError

_Ports = Mapping[str, Value | TensorType]


def thread_count(threads: int | None) -> int:
    """`threads`, or by default the number of cores that this process may use."""
    if threads is None:
        affinity = getattr(os, "sched_getaffinity", None)
        return len(affinity(0)) if affinity else os.cpu_count() or 1
    if threads < 1:
        raise UsageError(f"The number of threads is {threads}. Give 1 or more.")
    return threads


@contextmanager
def blas_threads(threads: int | None) -> Iterator[None]:
    """How many NumPy's matrix products may use. They spin after each, which slows other threads."""
    with _thread_pools().limit(limits=thread_count(threads), user_api="blas"):
        yield


_thread_pools = cache(ThreadpoolController)


def count_samples(batch: Batch, ports: _Ports) -> int:
    """The length of `batch`, which must fit `ports` exactly: native code trusts its sizes."""
    count = len(next(iter(batch.values()))) if batch else 1
    for port, value in ports.items():
        array, needed = batch.get(port), (count, *value.shape)
        if array is None or (array.dtype, array.shape) != (value.dtype.numpy, needed):
            found = "nothing" if array is None else f"{array.dtype}{list(array.shape)}"
            raise SamplesError(f"The input {port} needs {value.dtype}{list(needed)}, not {found}.")
    return count


def empty_batch(ports: _Ports, count: int) -> Batch:
    return {port: np.empty((count, *each.shape), each.dtype.numpy) for port, each in ports.items()}


def state_record(states: Iterable[State], inputs: _Ports) -> np.dtype[np.void]:
    """The type of a record that holds all of a stream's states, each under its input's name."""
    ports = (state.input for state in states)
    return np.dtype([(p, inputs[p].dtype.numpy, inputs[p].shape) for p in ports], align=True)


def by_port(graph: Graph, known: Mapping[str, Array], count: int) -> Batch:
    """The outputs, from tensors by name. One that no sample affects is repeated for each."""
    results = {}
    for port, value in graph.outputs.items():
        array = value.array[None] if value.is_constant else known[value.name]
        is_whole = value.producer and len(array) == count
        results[port] = array if is_whole else np.resize(array, (count, *value.shape))
    return results


def refuse_foreign_ports(graph: Graph) -> None:
    for port, value in (*graph.inputs.items(), *graph.outputs.items()):
        if value.dtype is DType.FOREIGN:
            raise ModelError(
                f"{port} is no array of numbers with a fixed shape, so requant cannot hold it. "
                "Cut it off with --inputs or --outputs."
            )


def spread(work: Callable[[range], None], count: int, threads: int) -> None:
    """Call `work` on even shares of `count` samples at once. The earliest failure is raised."""
    parts = max(min(threads, count), 1)
    first, *others = (range(i * count // parts, (i + 1) * count // parts) for i in range(parts))
    if not others:
        return work(first)
    with ThreadPoolExecutor(len(others)) as helpers:
        pending = [helpers.submit(work, share) for share in others]
        work(first)
    for each in pending:
        each.result()
    return None


def deal(work: Callable[[range], None], count: int, threads: int, grain: int = 1) -> None:
    """Like `spread`, but each thread comes back for ever smaller shares, of whole grains.

    So none waits long for a slower core, of which busy and hybrid processors have some.
    """
    if threads == 1 or count <= grain:
        return work(range(count))
    shares, start = list[range](), 0
    while start < count:
        wanted = max(count - start, count // 8) // (2 * threads)
        size = max(wanted // grain, 1) * grain
        shares.append(range(start, min(start + size, count)))
        start += size
    untaken = iter(shares)
    failures: dict[int, BaseException] = {}

    def take_shares(_: range) -> None:
        while not failures and (share := next(untaken, None)):
            try:
                work(share)
            except BaseException as failure:  # an interrupt too must stop the other threads
                failures[share.start] = failure

    spread(take_shares, len(shares), threads)
    if failures:
        raise failures[min(failures)]
    return None


def bad_index(sample: int, layer: str, length: int) -> SamplesError:
    return SamplesError(
        f"Sample {sample} makes {layer} gather at an index outside 0..{length - 1}. "
        "Check the sample's values."
    )


Item = TypeVar("Item")


class Spares(Generic[Item]):
    """Costly things that one thread uses at a time, kept from call to call."""

    def __init__(self) -> None:
        self._idle: list[Item] = []

    def take(self) -> Item | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def give_back(self, item: Item) -> None:
        self._idle.append(item)

    @contextmanager
    def borrow(self, make: Callable[[], Item]) -> Iterator[Item]:
        """An idle one, or a new one. It is not trusted again after an error."""
        item = self.take() or make()
        yield item
        self.give_back(item)
