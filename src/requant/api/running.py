"""Computing what the device would output, for a whole data set."""

from collections.abc import Mapping
from pathlib import Path

from requant.analysis.filling import check_codes
from requant.api.models import ModelLike, as_on_device
from requant.api.paths import check_outputs
from requant.api.rows import by_sample, joined
from requant.data import SamplesLike, open_samples
from requant.data.results import save_arrays
from requant.ir import Array
from requant.options import (
    RunOptions,
)
from requant.runtime.shards import map_shards, on_cluster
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
    check_outputs([output], inputs=[model, samples])
    runtime, signature = as_on_device(model, options)
    opened = open_samples(samples, runtime.inputs, options, signature)
    check_codes(opened)
    with on_cluster(options.scheduler):
        batches = map_shards(runtime.run, opened, "Running", 2 * opened.batch_size)
        results = by_sample(batches, runtime, opened, options.dequantize)
        return joined(results) if output is None else save_arrays(Path(output), results)
