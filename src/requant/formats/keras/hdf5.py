"""The arrays and texts of an HDF5 file, read apart: its library can crash or hang on damage."""

import io
from dataclasses import dataclass, field

import h5py
import numpy as np

from requant.formats.importer import MalformedError, require
from requant.ir import Array
from requant.support.processes import RuntimeFailedError, call_in_child, time_limit

HDF5_MAGIC = b"\x89HDF"
_SECONDS = 120
_FAULTS = (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError, MemoryError)


@dataclass
class Hdf5:
    arrays: dict[str, Array] = field(default_factory=dict)
    """By path."""
    texts: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """The attributes that hold text, by their group's path and their name."""


def read_hdf5(data: bytes) -> Hdf5:
    try:
        with time_limit(_SECONDS):
            contents = call_in_child(_read_or_explain, data)
    except RuntimeFailedError as failure:
        contents = f"the HDF5 library failed on it. {str(failure).rstrip('.')}"
    if isinstance(contents, str):
        raise MalformedError(contents)
    return contents


def _read_or_explain(data: bytes) -> Hdf5 | str:
    try:
        with h5py.File(io.BytesIO(data)) as file:
            return _read(file, len(data))
    except MalformedError as error:
        return str(error)
    except _FAULTS as error:
        return f"its HDF5 data are damaged ({error})"


def _read(file: h5py.File, room: int) -> Hdf5:
    """Keras stores its arrays plainly, so together they cannot be larger than the file."""
    contents, paths = Hdf5(), list[str]()
    file.visit_links(paths.append)
    for path in paths:
        is_plain = isinstance(file.get(path, getlink=True), h5py.HardLink)
        require(is_plain, f"{path} is a link, which could lead out of the file")
    for path in ("", *paths):
        item = file[path or "/"]
        if isinstance(item, h5py.Dataset):
            _check_storage(path, item)
            room -= item.nbytes
            require(room >= 0, f"{path} claims more values than the file holds")
            contents.arrays[path] = np.asarray(item[()] if item.dtype.kind in "biuf" else [])
            continue
        for name, value in item.attrs.items():
            contents.texts[path, name] = _texts(value)
    return contents


def _check_storage(path: str, dataset: h5py.Dataset) -> None:
    require(not dataset.external and not dataset.is_virtual, f"{path} is stored in another file")
    filters = dataset.id.get_create_plist().get_nfilters()
    require(not filters, f"{path} is compressed, which is not how Keras writes it")


def _texts(value: object) -> list[str]:
    items = value.ravel().tolist() if isinstance(value, np.ndarray) else [value]
    return [x.decode() if isinstance(x, bytes) else x for x in items if isinstance(x, str | bytes)]
