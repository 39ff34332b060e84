"""Computing what the device would output."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Unpack

import numpy as np

from requant.analysis.inventory import Port, describe_ports
from requant.analysis.plausibility import check_codes
from requant.analysis.programs import Like, Program
from requant.api.keywords import (
    Keywords,
    ModelKeywords,
    SampleKeywords,
    WorkKeywords,
    given,
    sample_options,
)
from requant.api.models import ModelLike, as_program
from requant.api.paths import check_outputs
from requant.collector import paused_collection
from requant.execute.error import real
from requant.execute.shards import map_shards, on_cluster
from requant.files import PathLike
from requant.formats.results import save_arrays
from requant.formats.samples import Samples, SamplesLike, open_samples
from requant.ir import Array, Batch


class Executor:
    """A model made ready to run with a named runtime's arithmetic. Threads may share one.

    `like` is by default "litert-reference", or the target's own for a `Result`. `threads` is by
    default the number of cores. `signature` picks an entry point other than the first.
    """

    def __init__(
        self,
        model: ModelLike,
        like: Like | None = None,
        threads: int | None = None,
        *,
        signature: str | None = None,
        **options: Unpack[ModelKeywords],
    ) -> None:
        keywords = given(given(options, ModelKeywords) | {"threads": threads}, WorkKeywords)
        with paused_collection():
            self._program = _as_on_device(model, like, signature, keywords)
            self._run = self._program.start()

    @property
    def inputs(self) -> tuple[Port, ...]:
        return describe_ports(self._program.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return describe_ports(self._program.outputs)

    def run(
        self, samples: SamplesLike, *, dequantize: bool = False, **options: Unpack[SampleKeywords]
    ) -> dict[str, Array]:
        """An array for each output, with samples along its first axis, as codes or real values.

        An array of exactly an integer input's type is taken as codes; anything else as real values.
        """
        if isinstance(samples, np.ndarray) and not options and self._are_ready(samples):
            batch = self._run(dict.fromkeys(self._program.inputs, samples[:, None]), 0)
            return _folded(batch, self._program, 1, dequantize)
        reading = sample_options(given(options, SampleKeywords))
        opened = open_samples(samples, self._program.inputs, reading, self._program.signature)
        size = 8 * opened.batch_size
        batches = (
            self._run(batch, index * size) for index, batch in enumerate(opened.batches(size))
        )
        return _joined(_by_sample(batches, self._program, opened, dequantize))

    def _are_ready(self, x: Array) -> bool:
        """Whether these are codes just as the only input takes them, with nothing to check."""
        takes = [(type.dtype.numpy, type.shape) for type in self._program.inputs.values()]
        are_codes = x.dtype.kind in "iu" and x.ndim > 0 and len(x) > 0 and x.flags.c_contiguous
        return are_codes and takes == [(x.dtype, (1, *x.shape[1:]))]


def run(
    model: ModelLike,
    samples: SamplesLike,
    output: PathLike | None = None,
    *,
    like: Like | None = None,
    signature: str | None = None,
    dequantize: bool = False,
    **options: Unpack[WorkKeywords],
) -> Mapping[str, Array]:
    """Run a model on all samples, as `Executor.run` does, but here or on a cluster.

    With `output`, results stream to that .npz file, and the arrays returned are mapped from disk.
    """
    keywords = given(options, WorkKeywords)
    check_outputs([output], inputs=[model, samples])
    program = _as_on_device(model, like, signature, keywords)
    opened = open_samples(samples, program.inputs, sample_options(keywords), program.signature)
    check_codes(opened)
    with on_cluster(keywords.get("scheduler")):
        batches = map_shards(program.start, opened, "Running", 2 * opened.batch_size)
        results = _by_sample(batches, program, opened, dequantize)
        return _joined(results) if output is None else save_arrays(Path(output), results)


def _as_on_device(
    model: ModelLike, like: Like | None, signature: str | None, keywords: Keywords
) -> Program:
    """A file's ports keep their layout, since its outputs are to be those of its own runtime."""
    return as_program(model, like, signature, {"keep_layout": True, **keywords})


def _by_sample(
    batches: Iterable[Batch], program: Program, samples: Samples, dequantize: bool
) -> Iterator[Batch]:
    per_run, rows_left = samples.rows_per_run, samples.row_count
    for batch in batches:
        yield _folded(batch, program, per_run, dequantize, rows_left)
        rows_left -= per_run * len(next(iter(batch.values()), ()))


def _folded(
    batch: Batch, program: Program, per_run: int, dequantize: bool, rows: int | None = None
) -> Batch:
    """Fold the model's own batch axis into the samples', and drop what filled the last run."""
    results = {}
    for port, type in program.outputs.items():
        values = real(batch[port], type) if dequantize else batch[port]
        if type.shape[:1] == (per_run,):
            values = values.reshape(len(values) * per_run, *type.shape[1:])[:rows]
        results[port] = values
    return results


def _joined(batches: Iterable[Batch]) -> dict[str, Array]:
    first, *rest = batches
    if not rest:
        return first
    return {port: np.concatenate([first[port], *(each[port] for each in rest)]) for port in first}
