"""Finding, in what the user gave, the samples for each input of a graph and their labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from requant.data.arrays import Piece, Source
from requant.data.labels import as_classes, read_labels
from requant.data.samples import Column, Samples
from requant.data.sources import SamplesLike, position_key, read_source
from requant.ir import Array, TensorType
from requant.options import SampleOptions
from requant.support.diagnostics import warn
from requant.support.errors import SamplesError

_LABEL_KEYS = ("y", "labels")


def open_samples(
    samples: SamplesLike | Source,
    inputs: Mapping[str, TensorType],
    options: SampleOptions | None = None,
    signature: str | None = None,
) -> Samples:
    """A key such as `signature/input` goes before the input's bare name."""
    source, options = _for_signature(read_source(samples), signature), options or SampleOptions()
    keys = _keys(source, list(inputs))
    columns = {
        name: Column.of(name, type, source.columns[keys[name]], options)
        for name, type in inputs.items()
    }
    runs, *others = {column.runs for column in columns.values()} or {0}
    if others:
        counts = ", ".join(f"{column.rows} for {name}" for name, column in columns.items())
        raise SamplesError(
            f"{source.origin}: the numbers of samples differ ({counts}). Give each input as many."
        )
    if not runs:
        raise _no_samples(source)
    spare = [key for key in _LABEL_KEYS if key in source.columns and key not in keys.values()]
    return Samples(source.origin, columns, range(runs), _labels(source, spare, columns, options))


def _for_signature(source: Source, signature: str | None) -> Source:
    prefix = f"{signature}/"
    own = {
        key.removeprefix(prefix): parts
        for key, parts in source.columns.items()
        if key.startswith(prefix)
    }
    return replace(source, columns={**source.columns, **own})


def _keys(source: Source, inputs: Sequence[str]) -> dict[str, str]:
    """The key in the source of each input."""
    keys = list(source.columns)
    positions = [position_key(index) for index in range(len(inputs))]
    if not keys:
        raise _no_samples(source)
    if set(inputs) <= set(keys):
        return {name: name for name in inputs}
    if keys == positions:
        return dict(zip(inputs, positions, strict=True))
    unlabelled = [key for key in keys if key not in _LABEL_KEYS] or keys
    if len(inputs) == 1 and ("x" in keys or len(unlabelled) == 1):
        return {inputs[0]: "x" if "x" in keys else unlabelled[0]}
    missing = ", ".join(name for name in inputs if name not in keys)
    found = f"it has {', '.join(keys)}" if any(keys) else "it is one unnamed array"
    raise SamplesError(
        f"{source.origin}: there are no samples for {missing}; {found}. "
        "Give an .npz or a dict with an array under each input's name."
    )


def _no_samples(source: Source) -> SamplesError:
    return SamplesError(f"{source.origin}: there are no samples in it. Give at least one.")


def _labels(
    source: Source, spare: Sequence[str], columns: Mapping[str, Column], options: SampleOptions
) -> Array | None:
    first = next(iter(columns.values()))
    if options.labels is not None:
        return _given_labels(source, first.rows, options)
    found = first.labels if source.labels is None else source.labels
    if spare:
        pieces = [part for part in source.columns[spare[0]] if isinstance(part, Piece)]
        found = np.concatenate([np.atleast_1d(piece.load()) for piece in pieces])
    # What stands beside the samples may be a regression's targets, which are no use here.
    classes = None if found is None else as_classes(found)
    if classes is not None and len(classes) != first.rows:
        warn(
            f"{source.origin}: left out its {len(classes)} labels, as it has {first.rows} samples."
        )
        return None
    return classes


def _given_labels(source: Source, count: int, options: SampleOptions) -> Array:
    given = options.labels
    if isinstance(given, Path):
        origin, found = str(given), read_labels(given, source.files, count)
    else:
        origin, found = "labels", np.asarray(given)
    classes = as_classes(found)
    if classes is None:
        raise SamplesError(f"{origin}: labels must be class numbers from 0. Give one per sample.")
    if len(classes) != count:
        raise SamplesError(
            f"{origin}: there are {len(classes)} labels for {count} samples. Give one per sample."
        )
    return classes
