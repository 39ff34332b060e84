"""Writing outputs to an .npz file as they come, in constant memory."""

import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.lib import format as npy

from requant.data.arrays import Spool, map_array
from requant.ir import Array, Batch
from requant.support.files import replacing


def save_arrays(path: Path, batches: Iterable[Batch]) -> dict[str, Array]:
    """Join the batches along their first axis. The arrays returned are mapped from disk."""
    spools: dict[str, Spool] = defaultdict(Spool)
    lengths: dict[str, int] = defaultdict(int)
    last: Batch = {}
    for last in batches:
        for name, values in last.items():
            spools[name].write(str(path), [values.tobytes()])
            lengths[name] += len(values)
    shapes = {name: (lengths[name], *values.shape[1:]) for name, values in last.items()}
    stream: Any = npy  # its writers carry no annotations
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, shape in shapes.items():
            header = {"descr": last[name].dtype.str, "fortran_order": False, "shape": shape}
            # A bare ZipInfo has a fixed date, so equal results give equal files.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                stream.write_array_header_1_0(member, header)
                spools[name].file.seek(0)
                shutil.copyfileobj(spools[name].file, member)
    return {
        name: map_array(spools[name].file, 0, shape, last[name].dtype)
        for name, shape in shapes.items()
    }
