"""Samples for each entry point of a model, and for two models at once."""

from collections.abc import Mapping

import numpy as np

from requant.analysis.inventory import signature_keys
from requant.data import Samples, SamplesLike, open_samples, read_source
from requant.data.noise import noise
from requant.ir import Array, Batch, DType, Model, TensorType
from requant.options import (
    SampleOptions,
)
from requant.runtime.base import Ports
from requant.runtime.ports import feed, pair_ports
from requant.support.diagnostics import note
from requant.targets.base import Feed

_MOSTLY = 0.95


def samples_by_graph(model: Model, samples: SamplesLike, options: SampleOptions) -> list[Samples]:
    """Signatures share samples by input name, unless a key is `signature/input` or a signature."""
    keys = signature_keys(model)
    if isinstance(samples, Mapping) and len(keys) > 1 and all(key in samples for key in keys):
        sources = [read_source(samples[str(key)]) for key in keys]
    else:
        sources = [read_source(samples)] * len(keys)
    return [
        open_samples(source, graph.input_types, options, key)
        for source, graph, key in zip(sources, model.graphs, keys, strict=True)
    ]


def noise_feed(count: int) -> Feed:
    return lambda inputs, signature=None: noise(inputs, count)


def samples_feed(samples: SamplesLike, options: SampleOptions, count: int) -> Feed:
    """Some of the user's samples, read for whichever inputs are asked for."""
    source = read_source(samples)

    def some(inputs: Ports, signature: str | None = None) -> Batch:
        return open_samples(source, inputs, options, signature).spread(count).read()

    return some


def calibration_feed(samples: Samples, count: int) -> Feed:
    """Some of a float model's samples, for the inputs of a model that was made from it."""

    def some(inputs: Ports, signature: str | None = None) -> Batch:
        return feed(samples.spread(count).read(), samples.input_types, inputs)

    return some


def with_codes_decoded(samples: Samples, quantized: Ports) -> Samples:
    """A float model's samples, where those that are codes of the quantized one are made real."""
    some = samples.glimpse()
    grids = {}
    for port, twin in pair_ports(samples.input_types, quantized, "inputs").items():
        column, type = samples.columns[twin], quantized[port]
        is_its_type = column.stored_type.name == type.dtype.numpy.name
        is_for_float = column.port.type.dtype.is_float and not column.options.normalizes
        if not (type.quantization and is_its_type and is_for_float):
            continue
        if _are_measurements(some[twin], type):
            note(f"The {type.dtype} samples fit the range of {port}, so are taken as real values.")
        else:
            note(f"The {type.dtype} samples are taken as codes of {port}. --std 1 makes them real.")
            grids[twin] = type.quantization
    return samples.decoding(grids)


def _are_measurements(values: Array, type: TensorType) -> bool:
    """Pixels come as uint8 and sound as int16, so for those the type alone does not tell."""
    assert type.quantization
    beyond = np.array([type.dtype.lowest - 1, type.dtype.highest + 1])
    low, high = type.quantization.dequantize(beyond)
    return type.dtype is not DType.INT8 and np.mean((low < values) & (values < high)) > _MOSTLY
