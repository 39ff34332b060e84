"""What quantizing or converting gives: a model that is ready to save, and a summary of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from requant.analysis.inventory import Inventory
from requant.backends.c.array import CArray, MicroArena
from requant.backends.c.compiler import Footprint
from requant.formats.c_source import C_HEADERS, C_SUFFIXES
from requant.formats.provenance import check_replaceable, check_replaceable_in
from requant.ir import Model
from requant.quantizer.measurement import Measurement
from requant.support.errors import OutputError, Refusal
from requant.support.files import PathLike, also_writing, write_file, write_folder
from requant.targets.base import Artifact, WriteOptions
from requant.targets.catalog import find_target, suffix_for


@dataclass(frozen=True)
class Summary:
    target: str
    source_bytes: int | None
    bytes: int
    graphs: tuple[Inventory, ...]
    errors: tuple[Measurement, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    outside_xnnpack: tuple[Refusal, ...] = ()
    footprint: Footprint | None = None
    arena: MicroArena | None = None
    """What TFLite Micro needs for a C array."""


@dataclass(frozen=True, eq=False)
class Result:
    """A model for a target. Whatever takes a model takes this too."""

    model: Model = field(repr=False)
    summary: Summary
    _artifact: Artifact = field(repr=False)
    _written_with: WriteOptions = field(repr=False)

    def save(self, path: PathLike) -> None:
        """Write it, whole or not at all. The suffix chooses among the target's spellings."""
        output, name = Path(path), self.summary.target
        suffix, artifact = suffix_for(output, name), self._artifact
        if suffix != self._written_with.suffix:
            options = replace(self._written_with, suffix=suffix)
            artifact = find_target(name).write(self.model, options)
        check_replaceable(output)
        if isinstance(artifact, Mapping):
            check_replaceable_in(output, artifact)
            write_folder(output, artifact)
        elif isinstance(artifact, CArray):
            header = header_beside(output)
            with also_writing({header: artifact.header(output)} if header else {}):
                write_file(output, artifact.text(output).encode())
        else:
            write_file(output, artifact)


def header_beside(output: Path) -> Path | None:
    """The header to write with a C or C++ source file, once it is sure that nothing is lost."""
    suffix, header = output.suffix.lower(), output.parent / f"{output.stem}.h"
    if suffix not in C_SUFFIXES or suffix in C_HEADERS:
        return None
    try:
        check_replaceable(header)
    except OutputError:
        if suffix == ".cc":  # It offers declarations to copy, so its header may be the user's.
            return None
        raise
    return header
