"""Finding, in what the user gave, the samples for each input of a graph and their labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from requant.data.arrays import Piece, Source, read_npy
from requant.data.labels import Labels, read_labels
from requant.data.samples import Column, Samples
from requant.data.sources import SamplesLike, position_key, read_source
from requant.ir import TensorType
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
) -> Labels:
    first = next(iter(columns.values()))
    if options.labels is not None:
        return _given_labels(source, first.rows, options.labels)
    found = source.labels or first.labels
    if spare:
        pieces = [part for part in source.columns[spare[0]] if isinstance(part, Piece)]
        arrays = [np.atleast_1d(piece.load()) for piece in pieces]
        found = Labels.of_array(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))
    if found and len(found) != first.rows:
        warn(f"{source.origin}: left out its {len(found)} labels, as it has {first.rows} samples.")
        return Labels()
    return found


def _given_labels(source: Source, count: int, given: Path | Sequence[object]) -> Labels:
    origin = str(given) if isinstance(given, Path) else "labels"
    if not isinstance(given, Path):
        found = Labels.of_array(np.asarray(given))
    elif given.suffix.lower() == ".npy":
        found = Labels.of_array(read_npy(given).load())
    else:
        found = read_labels(given, source.files, count)
    if not found:
        raise SamplesError(f"{origin}: labels must be finite numbers. Give one per sample.")
    if len(found) != count:
        raise SamplesError(
            f"{origin}: there are {len(found)} labels for {count} samples. Give one per sample."
        )
    return found
