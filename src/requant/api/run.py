"""Computing what the device would output: `run` for a data set, and `Executor` again and again."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from requant.analysis.inventory import Port, describe_ports
from requant.analysis.sample_checks import check_codes
from requant.api.arguments import ModelLike, as_on_device, check_outputs, with_stated_scale
from requant.data import Samples, SamplesLike, open_samples
from requant.data.results import save_arrays
from requant.formats.provenance import names_a_format
from requant.ir import Array, Batch
from requant.options import (
    Like,
    ReadOptions,
    RunOptions,
    RuntimeOptions,
    SampleOptions,
)
from requant.runtime.base import Runtime, real
from requant.runtime.shards import map_shards, on_cluster
from requant.support.errors import UsageError
from requant.support.files import PathLike


def run(
    model: ModelLike,
    samples: SamplesLike,
    output: PathLike | None = None,
    **keywords: object,
) -> Mapping[str, Array]:
    """Run a model on all samples, as `Executor.run` does, but here or on a cluster.

    With `output`, results stream to that .npz file, and the arrays returned are mapped from disk.
    """
    options = RunOptions.of(keywords)
    check_outputs([output], inputs=[model, samples, options.labels])
    if output and (suffix := Path(output).suffix.lower()) != ".npz" and names_a_format(suffix):
        raise UsageError(f"{output}: run writes .npz. Rename the output.")
    runtime, signature = as_on_device(model, options)
    opened = open_samples(samples, runtime.inputs, with_stated_scale(options, model), signature)
    check_codes(opened)
    with on_cluster(options.scheduler):
        batches = map_shards(runtime.run, opened, "Running", 2 * opened.batch_size)
        results = by_sample(batches, runtime, opened, options.dequantize)
        return joined(results) if output is None else save_arrays(Path(output), results)


class Executor:
    """A model made ready to run with a named runtime's arithmetic. Threads may share one.

    `like` is by default that of the model's target: "litert" for most .tflite files. `threads` is
    by default the number of cores. `signature` picks an entry point other than the first.
    """

    def __init__(
        self,
        model: ModelLike,
        like: Like | None = None,
        threads: int | None = None,
        *,
        signature: str | None = None,
        **keywords: object,
    ) -> None:
        reading = ReadOptions.of(keywords)
        running = RuntimeOptions.of({"like": like, "threads": threads, "signature": signature})
        self._runtime, self._signature = as_on_device(model, running.filled_from(reading))
        self._stated_scale = with_stated_scale(running.filled_from(reading), model).stated_scale

    @property
    def inputs(self) -> tuple[Port, ...]:
        return describe_ports(self._runtime.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return describe_ports(self._runtime.outputs)

    def run(
        self, samples: SamplesLike, *, dequantize: bool = False, **keywords: object
    ) -> dict[str, Array]:
        """An array for each output, with samples along its first axis, as codes or real values.

        An array of exactly an integer input's type is taken as codes; anything else as real values.
        """
        if isinstance(samples, np.ndarray) and not keywords and self._are_ready(samples):
            batch = self._runtime.run(dict.fromkeys(self._runtime.inputs, samples[:, None]))
            return folded(batch, self._runtime, 1, dequantize)
        reading = replace(SampleOptions.of(keywords), stated_scale=self._stated_scale)
        opened = open_samples(samples, self._runtime.inputs, reading, self._signature)
        size = 8 * opened.batch_size
        batches = map(self._runtime.run, opened.batches(size), count(0, size))
        return joined(by_sample(batches, self._runtime, opened, dequantize))

    def _are_ready(self, x: Array) -> bool:
        """Whether these are codes just as the only input takes them, with nothing to check."""
        takes = [(type.dtype.numpy, type.shape) for type in self._runtime.inputs.values()]
        are_codes = x.dtype.kind in "iu" and x.ndim > 0 and len(x) > 0 and x.flags.c_contiguous
        return are_codes and takes == [(x.dtype, (1, *x.shape[1:]))]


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
