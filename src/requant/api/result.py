"""What quantizing or converting gives: a model that is ready to save, and a summary of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from requant.analysis.inventory import Inventory
from requant.backends.c.compiler import Footprint
from requant.formats.c_source import write_c_array
from requant.formats.provenance import check_replaceable, check_replaceable_in
from requant.ir import Model
from requant.quantizer.measurement import Measurement
from requant.support.errors import Refusal
from requant.support.files import PathLike, write_file, write_folder
from requant.targets.base import Artifact, WriteOptions
from requant.targets.catalog import C_SUFFIXES, find_target, suffix_for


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
        if container_suffix(suffix) != self._written_with.suffix:
            options = replace(self._written_with, suffix=container_suffix(suffix))
            artifact = find_target(name).write(self.model, options)
        check_replaceable(output)
        if isinstance(artifact, Mapping):
            check_replaceable_in(output, artifact)
            write_folder(output, artifact)
        elif suffix in C_SUFFIXES:
            write_file(output, write_c_array(artifact, output.stem, suffix))
        else:
            write_file(output, artifact)


def container_suffix(suffix: str) -> str:
    """What the target is asked to write: a C array holds an ordinary TFLite file."""
    return ".tflite" if suffix in C_SUFFIXES else suffix
