"""Finding the samples in a file, a folder or a Python object."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from requant.data import pictures, sound
from requant.data.arrays import (
    UNNAMED,
    Piece,
    Source,
    Spool,
    check_numeric,
    read_npy,
    read_npz,
)
from requant.data.labels import Labels
from requant.ir import Array
from requant.support.diagnostics import note
from requant.support.errors import SamplesError
from requant.support.files import PathLike

_IN_MEMORY = "the samples"
_TABLES = (".csv", ".tsv", ".txt")
_KINDS = ((pictures.SUFFIXES, {".npy"}, sound.SUFFIXES), ({".csv", ".tsv"}, {".npz"}), ({".txt"},))
"""A folder's samples are its commonest kind of the first rank that it has. Others annotate them."""

SamplesLike = PathLike | Array | Mapping[str, Array] | Iterable[Any] | Callable[[], Iterable[Any]]


def read_source(samples: SamplesLike | Source) -> Source:
    """An iterable, or a function that returns one, yields arrays, or dicts or lists of them."""
    if isinstance(samples, Source):
        return samples
    if isinstance(samples, str | os.PathLike):
        return _read_path(Path(samples))
    if isinstance(samples, Mapping):
        arrays = _by_key(samples).items()
        pieces = {key: [_piece(f"the samples for {key}", each)] for key, each in arrays}
        return Source(_IN_MEMORY, pieces)
    if hasattr(samples, "__array__"):
        return Source(_IN_MEMORY, {UNNAMED: [_piece(_IN_MEMORY, samples)]})
    items = samples() if callable(samples) else samples
    if not isinstance(items, Iterable):
        raise SamplesError(
            f"Samples cannot be {type(items).__name__}. "
            "Pass an array, a dict of arrays, an iterable of either, or a path."
        )
    return _read_items(items)


def position_key(index: int) -> str:
    """The key of samples for the model's input at this position, as np.savez names them."""
    return f"arr_{index}"


def _piece(origin: str, values: Any) -> Piece:
    try:
        array = np.asarray(values)
    except ValueError:
        raise SamplesError(f"{origin}: the shapes vary. Bring all samples to one.") from None
    check_numeric(origin, array.dtype)
    return Piece.of(origin, array)


def _read_items(items: Iterable[Any]) -> Source:
    spool = Spool()
    columns: dict[str, list[Piece]] = {}
    for index, item in enumerate(items):
        named = _by_key(item)
        if index and named.keys() != columns.keys():
            raise SamplesError(f"Sample {index} has other keys than sample 0. Give all the same.")
        for key, values in named.items():
            origin = f"sample {index}"
            columns.setdefault(key, []).append(spool.keep(origin, _piece(origin, values).load()))
    return Source(_IN_MEMORY, columns)


def _by_key(item: Any) -> Mapping[str, Any]:
    """A list may hold an array for each input, or be itself one sample's numbers."""
    if isinstance(item, Mapping):
        return {str(key): values for key, values in item.items()}
    if isinstance(item, list | tuple) and any(len(getattr(each, "shape", ())) for each in item):
        return {position_key(position): each for position, each in enumerate(item)}
    return {UNNAMED: item}


def _read_path(path: Path) -> Source:
    try:
        if path.is_dir():
            return _read_folder(path)
        with path.open("rb") as file:
            magic = file.read(6)
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise SamplesError(f"{path}: cannot read it ({cause}). Check the path.") from None
    suffix = path.suffix.lower()
    if not magic:
        raise SamplesError(f"{path}: the file is empty. Copy or save it again.")
    if magic == b"\x93NUMPY" or (suffix == ".npy" and not magic.startswith(b"PK")):
        return Source(str(path), {UNNAMED: [read_npy(path)]})
    if suffix in (".npz", ".npy"):
        return Source(str(path), _read_archives([path]))
    if suffix in (*_TABLES, *pictures.SUFFIXES, *sound.SUFFIXES):
        return Source(str(path), {}, files=[path])
    raise SamplesError(
        f"{path}: this is no kind of samples that requant reads. "
        "Use .npy, .npz, .csv, .wav or pictures, or a folder of them."
    )


def _read_archives(paths: Sequence[Path]) -> dict[str, list[Piece]]:
    spool = Spool()
    archives = [read_npz(path, spool) for path in paths]
    for path, archive in zip(paths, archives, strict=True):
        if archive.keys() != archives[0].keys():
            raise SamplesError(f"{path}: it has other keys than {paths[0]}. Give all the same.")
    return {key: [archive[key] for archive in archives] for key in archives[0]}


def _read_folder(folder: Path) -> Source:
    files = sample_files(folder)
    if not files:
        raise SamplesError(
            f"{folder}: there are no samples in it. "
            "Fill it with pictures, or with .npy, .npz, .csv or .wav files."
        )
    if strays := sorted(set(_visible_files(folder)) - set(files)):
        note(f"Passed over {len(strays)} other file(s) in {folder}, such as {strays[0].name}.")
    places = [file.relative_to(folder).parts for file in files]
    classes = [parts[0] for parts in places]
    is_classed = min(map(len, places)) > 1 and (len(set(classes)) > 1 or classes[0].isdecimal())
    labels = Labels.of_folders(str(folder), classes) if is_classed else Labels()
    match files[0].suffix.lower():
        case ".npy":
            return Source(str(folder), {UNNAMED: list(map(read_npy, files))}, labels, files)
        case ".npz":
            return Source(str(folder), _read_archives(files), labels, files)
    return Source(str(folder), {}, labels, files)


def sample_files(folder: Path) -> list[Path]:
    found = _visible_files(folder)
    for rank in _KINDS:
        kinds = ([file for file in found if file.suffix.lower() in kind] for kind in rank)
        if files := max(kinds, key=len):
            return files
    return []


def _visible_files(folder: Path) -> list[Path]:
    """Sorted, and without what systems hide there, such as ._name.jpg and __MACOSX."""
    files, seen = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(root).resolve())
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and Path(root, name).resolve() not in seen
        ]
        files += [Path(root, name) for name in names if not name.startswith(".")]
    return sorted(files, key=lambda file: file.parts)  # on Windows, paths sort without case
