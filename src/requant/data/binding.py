"""Finding, in what the user gave, the samples for each input of a graph and their labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from requant.data import pictures, sound
from requant.data.arrays import UNNAMED, Piece, Source, read_npy
from requant.data.labels import Labels, key_words, labels_key, names_labels, read_labels
from requant.data.preprocessing import InputPort, choose_port, fit_pictures, fit_shape
from requant.data.samples import Column, Samples
from requant.data.scaling import check_pixel_scale, with_pixel_scale
from requant.data.sources import SamplesLike, position_key, read_source
from requant.data.tables import read_tables
from requant.ir import TensorType
from requant.options import SampleOptions
from requant.support.diagnostics import note, warn
from requant.support.errors import SamplesError, UsageError

_SAMPLE_WORDS = frozenset({"x", "images"})


def open_samples(
    samples: SamplesLike | Source,
    inputs: Mapping[str, TensorType],
    options: SampleOptions | None = None,
    signature: str | None = None,
) -> Samples:
    """A key such as `signature/input` goes before the input's bare name."""
    source, options = _for_signature(read_source(samples), signature), options or SampleOptions()
    is_for_shaping = source.files and not source.arrays
    columns, labels = (_bind_files if is_for_shaping else _bind_arrays)(source, inputs, options)
    runs, *others = {column.runs for column in columns.values()} or {0}
    if others:
        counts = ", ".join(f"{column.rows} for {name}" for name, column in columns.items())
        raise SamplesError(
            f"{source.origin}: the numbers of samples differ ({counts}). Give each input as many."
        )
    if not runs:
        raise _no_samples(source)
    for column in columns.values():
        if column.port.frame and options.normalizes and source.arrays:
            check_pixel_scale(source.origin, column.stored_glimpse(), options, are_files=False)
    first = next(iter(columns.values()))
    labels = _labels(source, labels, first, options)
    starts = first.starts[:-1] if source.files else (0,)
    return Samples(source.origin, columns, range(runs), labels, starts)


def named_arrays(source: Source, signature: str | None) -> Mapping[str, Sequence[Piece]]:
    return _for_signature(source, signature).arrays


def _bind_files(
    source: Source, inputs: Mapping[str, TensorType], options: SampleOptions
) -> tuple[dict[str, Column], Labels]:
    """Pictures, sound or tables, for the only input."""
    if len(inputs) != 1:
        raise lacking(source, list(inputs), [UNNAMED])
    ((name, type),) = inputs.items()
    port, suffix, labels = choose_port(name, type, ()), source.files[0].suffix.lower(), Labels()
    if suffix in pictures.SUFFIXES:
        _refuse_unused(source, options, "columns", "hop")
        return {name: _picture_column(source, port, options)}, labels
    if suffix in sound.SUFFIXES:
        _refuse_unused(source, options, "columns")
        parts = sound.read_recordings(source.files, port, options)
    else:
        parts, texts = read_tables(source.files, port, options)
        labels = Labels.of_texts(source.origin, texts) if options.labels is None else labels
    return {name: Column(port, options, parts)}, labels


def _picture_column(source: Source, port: InputPort, options: SampleOptions) -> Column:
    parts = fit_pictures(source.files, port, options)
    column = Column(port, with_pixel_scale(source.origin, port, options), parts)
    check_pixel_scale(source.origin, column.stored_glimpse(), column.options, are_files=True)
    return column


def _refuse_unused(source: Source, options: SampleOptions, *keys: str) -> None:
    for key in keys:
        if getattr(options, key):
            raise UsageError(f"{source.origin}: --{key} does not apply to it. Leave that out.")


def _bind_arrays(
    source: Source, inputs: Mapping[str, TensorType], options: SampleOptions
) -> tuple[dict[str, Column], Labels]:
    _refuse_unused(source, options, "columns", "hop")
    keys, label = _keys(source, list(inputs))
    columns = {}
    for name, key in zip(inputs, keys, strict=True):
        pieces = source.arrays[key]
        port = choose_port(name, inputs[name], pieces[0].shape)
        columns[name] = Column(port, options, [fit_shape(each, port, options) for each in pieces])
    return columns, Labels() if label is None else _labels_in(source.arrays[label])


def _labels_in(pieces: Sequence[Piece]) -> Labels:
    arrays = [np.atleast_1d(piece.load()) for piece in pieces]
    if len({array.shape[1:] for array in arrays}) > 1:
        return Labels()
    return Labels.of_array(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))


def _for_signature(source: Source, signature: str | None) -> Source:
    prefix = f"{signature}/"
    own = {
        key.removeprefix(prefix): parts
        for key, parts in source.arrays.items()
        if key.startswith(prefix)
    }
    return replace(source, arrays={**source.arrays, **own})


def _keys(source: Source, inputs: Sequence[str]) -> tuple[Sequence[str], str | None]:
    """The key in the source of each input, and that of the labels."""
    keys = list(source.arrays)
    *positions, after = map(position_key, range(len(inputs) + 1))
    if not keys:
        raise _no_samples(source)
    if set(inputs) <= set(keys):
        return inputs, labels_key("", [key for key in keys if key not in inputs])
    if keys == positions:
        return positions, None
    if keys == [*positions, after] and not _are_alike(source, keys[-2], after):
        note(f"{after} of {source.origin} was taken as the labels.")
        return positions, after
    unlabelled = [key for key in keys if not names_labels(key)] or keys
    marked = [key for key in unlabelled if key_words(key) & _SAMPLE_WORDS]
    if len(inputs) != 1 or not (marked or len(unlabelled) == 1):
        raise lacking(source, [name for name in inputs if name not in keys], keys)
    chosen = min(marked or unlabelled, key=lambda key: len(key_words(key)))
    if len(marked) > 1:
        note(f"Of {', '.join(marked)} in {source.origin}, only {chosen} was read.")
    return [chosen], labels_key(chosen, [key for key in keys if key != chosen])


def _are_alike(source: Source, one: str, other: str) -> bool:
    """Then the second is likely more samples, or another input's."""
    return source.arrays[one][0].shape == source.arrays[other][0].shape


def lacking(source: Source, missing: Sequence[str], keys: Sequence[str]) -> SamplesError:
    found = f"it has {', '.join(keys)}" if any(keys) else "it is one unnamed array"
    return SamplesError(
        f"{source.origin}: there are no samples for {', '.join(missing)}; {found}. "
        "Give an .npz or a dict with an array under each input's name."
    )


def _no_samples(source: Source) -> SamplesError:
    return SamplesError(f"{source.origin}: there are no samples in it. Give at least one.")


def _labels(source: Source, own: Labels, column: Column, options: SampleOptions) -> Labels:
    """Those that were given, or else those beside the samples, or else the folders' names."""
    given = options.labels
    counts = [part.count for part in column.parts]
    if given is not None:
        origin = str(given) if isinstance(given, Path) else "labels"
        found = _read_given(given, source.files, column.rows)
        if not found:
            raise SamplesError(f"{origin}: labels must be finite numbers. Give one per sample.")
        if len(found) == column.rows != len(source.files):
            return found
        if len(found) == len(source.files):
            return found.repeated(counts)
        raise SamplesError(
            f"{origin}: there are {len(found)} labels for {column.rows} samples. "
            "Give one per sample, or one per file."
        )
    if own and len(own) != column.rows:
        warn(f"{source.origin}: left out its {len(own)} labels, as it has {column.rows} samples.")
        return Labels()
    return own or source.labels.repeated(counts)


def _read_given(given: Path | Sequence[object], files: Sequence[Path], count: int) -> Labels:
    if not isinstance(given, Path):
        return Labels.of_array(np.asarray(given))
    if given.suffix.lower() == ".json":
        raise UsageError(f"{given}: only compare reads boxes. Leave --labels out.")
    if given.suffix.lower() == ".npy":
        return Labels.of_array(read_npy(given).load())
    return read_labels(given, files, count)
