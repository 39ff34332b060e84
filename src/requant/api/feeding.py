"""Samples for each entry point of a model."""

from collections.abc import Mapping
from dataclasses import replace

from requant.api.keywords import Keywords, sample_options
from requant.api.result import signature_keys
from requant.formats.samples import Samples, SamplesLike, Source, open_samples, read_source
from requant.formats.samples.noise import noise
from requant.ir import Batch, Model, TensorType
from requant.targets.base import Feed

DEFAULT_COUNT = 4


def samples_by_graph(model: Model, samples: SamplesLike, keywords: Keywords) -> list[Samples]:
    """Signatures share samples by input name, unless a key is `signature/input` or a signature."""
    keys, options = signature_keys(model), sample_options(keywords)
    if isinstance(samples, Mapping) and len(keys) > 1 and all(key in samples for key in keys):
        sources = [read_source(samples[str(key)]) for key in keys]
    else:
        shared = read_source(samples)
        sources = [_part_for(shared, key) for key in keys]
    pairs = zip(sources, model.graphs, strict=True)
    return [open_samples(source, graph.input_types, options) for source, graph in pairs]


def _part_for(source: Source, signature: str | None) -> Source:
    prefix = f"{signature}/"
    own = {k.removeprefix(prefix): v for k, v in source.columns.items() if k.startswith(prefix)}
    return replace(source, columns={**source.columns, **own}) if own else source


def make_feed(samples: SamplesLike | Source | None, keywords: Keywords, count: int) -> Feed:
    """Some of the user's samples for whichever inputs are asked for, or else seeded noise."""
    source = None if samples is None else read_source(samples)

    def feed(inputs: Mapping[str, TensorType]) -> Batch:
        if source is None:
            return noise(inputs, count)
        return open_samples(source, inputs, sample_options(keywords)).spread(count).read()

    return feed
