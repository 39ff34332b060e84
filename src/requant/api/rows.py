"""From the results of a model's runs to a row for each of the user's samples."""

from collections.abc import Iterable, Iterator

import numpy as np

from requant.data import Samples
from requant.ir import Array, Batch
from requant.runtime.base import Runtime
from requant.runtime.ports import real


def by_sample(
    batches: Iterable[Batch], runtime: Runtime, samples: Samples, dequantize: bool
) -> Iterator[Batch]:
    per_run, rows_left = samples.rows_per_run, samples.row_count
    for batch in batches:
        yield folded(batch, runtime, per_run, dequantize, rows_left)
        rows_left -= per_run * len(next(iter(batch.values()), ()))


def folded(
    batch: Batch, runtime: Runtime, per_run: int, dequantize: bool, rows: int | None = None
) -> Batch:
    """Fold the model's own batch axis into the samples', and drop what filled the last run."""
    results = {}
    for port, type in runtime.outputs.items():
        values = real(batch[port], type) if dequantize else batch[port]
        if type.shape[:1] == (per_run,):
            values = values.reshape(len(values) * per_run, *type.shape[1:])[:rows]
        results[port] = values
    return results


def joined(batches: Iterable[Batch]) -> dict[str, Array]:
    first, *rest = batches
    if not rest:
        return first
    return {port: np.concatenate([first[port], *(each[port] for each in rest)]) for port in first}
