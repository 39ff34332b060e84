"""Computing what the device would output: `run` for a data set, and `Executor` again and again."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from requant.analysis.inventory import Port, describe_ports
from requant.analysis.sample_checks import check_codes
from requant.api.arguments import ModelLike, as_on_device, check_outputs, with_stated_scale
from requant.api.streams import fed_by, open_for
from requant.data import Samples, SamplesLike, read_source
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
from requant.runtime.streams import StreamRuntime, over, ports_of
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
    source = read_source(samples)
    runtime = fed_by(runtime, source, signature)
    opened = open_for(ports_of(runtime), source, with_stated_scale(options, model), signature)
    opened = check_codes(opened)
    with on_cluster(options.scheduler):
        batches = map_shards(over(runtime, opened).run, opened, "Running", 2 * opened.batch_size)
        results = by_sample(batches, runtime, opened, options.dequantize)
        return joined(results) if output is None else save_arrays(Path(output), results)


class Executor:
    """A model made ready to run with a named runtime's arithmetic. Threads may share one.

    `like` is by default that of the model's target: "litert" for most .tflite files. `threads` is
    by default the number of cores. `signature` picks an entry point other than the first.

    A model with state keeps it from call to call, so an executor serves one stream at a time.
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
        For a model with state, the samples are its next steps.
        """
        if not keywords and (ready := self._as_they_are(samples)):
            return folded(self._runtime.run(ready), self._runtime, 1, dequantize)
        source = read_source(samples)
        runtime = self._runtime = fed_by(self._runtime, source, self._signature)
        reading = replace(SampleOptions.of(keywords), stated_scale=self._stated_scale)
        opened = open_for(ports_of(runtime), source, reading, self._signature)
        if len(opened.stream_starts) > 1:  # Such streams have nothing to do with the current one.
            runtime = over(runtime, opened)
        size = 8 * opened.batch_size
        batches = map(runtime.run, opened.batches(size), count(0, size))
        return joined(by_sample(batches, runtime, opened, dequantize))

    def reset(self) -> None:
        """Forget any state, so that the next step is the first of a stream."""
        if isinstance(self._runtime, StreamRuntime):
            self._runtime.reset()

    def _as_they_are(self, samples: SamplesLike) -> Batch | None:
        """Codes just as the only input takes them, which leave nothing to check."""
        if len(self._runtime.inputs) != 1:
            return None
        ((port, type),) = self._runtime.inputs.items()
        x = samples.get(port) if isinstance(samples, dict) else samples
        if not isinstance(x, np.ndarray) or x.dtype != type.dtype.numpy or type.dtype.is_float:
            return None
        fits = x.ndim and len(x) and type.shape in (x.shape[1:], (1, *x.shape[1:]))
        return {port: x.reshape(-1, *type.shape)} if fits and type.shape[:1] == (1,) else None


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
