"""Where a model is bound for, and the `Result` of writing it there."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from requant.analysis.inventory import inventories
from requant.api.feeding import noise_feed
from requant.api.models import ModelLike, file_size
from requant.api.paths import as_path
from requant.api.result import Measurement, Result, Summary, spelling
from requant.ir import Model
from requant.options import (
    ConvertOptions,
)
from requant.support.diagnostics import Remarks
from requant.support.errors import UsageError
from requant.support.files import PathLike
from requant.targets.base import Artifact, Feed, Target, WriteOptions
from requant.targets.catalog import find_target, suffix_for, target_for

MEASURED_SAMPLES = 32


@dataclass(frozen=True)
class Destination:
    target: Target
    options: WriteOptions

    @staticmethod
    def of(output: PathLike | None, options: ConvertOptions) -> "Destination":
        path = as_path(output)
        name = target_for(path, options.target)
        if options.single_rounding and name != "tosa":
            raise UsageError(f"--single-rounding applies to the target tosa, not {name}.")
        writing = WriteOptions(
            spelling(suffix_for(path, name)),
            options.keep_layout,
            options.single_rounding,
            options.input_type and str(options.input_type),
            options.output_type and str(options.output_type),
            noise_feed(MEASURED_SAMPLES),
        )
        return Destination(find_target(name), writing)

    @property
    def is_folder(self) -> bool:
        return not self.options.suffix

    def fed_by(self, feed: Feed) -> Self:
        return replace(self, options=replace(self.options, feed=feed))

    def write(self, model: Model) -> Artifact:
        return self.target.write(model, self.options)

    def result(
        self,
        source: ModelLike,
        model: Model,
        artifact: Artifact,
        remarks: Remarks,
        errors: tuple[Measurement, ...] = (),
    ) -> Result:
        files = artifact.values() if isinstance(artifact, Mapping) else [artifact]
        as_written = model.map(lambda graph: self.target.ports(graph, self.options))
        summary = Summary(
            target=self.target.name,
            source_bytes=file_size(source),
            bytes=sum(map(len, files)),
            graphs=inventories(model, as_written),
            errors=errors,
            notes=tuple(remarks.notes),
            warnings=tuple(remarks.warnings),
        )
        return Result(model, summary, artifact, self.options)
