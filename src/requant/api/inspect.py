"""What a model holds, and how it would fare on each target."""

from dataclasses import dataclass

from requant.analysis.inventory import Inventory, inventories
from requant.analysis.support import Support, support_on
from requant.api.arguments import ModelLike, as_model, file_size
from requant.options import (
    InspectOptions,
)
from requant.support.diagnostics import collect_remarks
from requant.targets.catalog import TARGET_NAMES, find_target


@dataclass(frozen=True)
class Inspection:
    source: str
    bytes: int | None
    graphs: tuple[Inventory, ...]
    metadata: tuple[str, ...]
    attachments: tuple[str, ...]
    targets: tuple[Support, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def inspect(model: ModelLike, **keywords: object) -> Inspection:
    """A model's ports, operators and costs, and the layers that each target, or one, declines."""
    options = InspectOptions.of(keywords)
    targets = [find_target(name) for name in ([options.target] if options.target else TARGET_NAMES)]
    with collect_remarks() as remarks:
        loaded = as_model(model, options)
    return Inspection(
        source=loaded.source,
        bytes=file_size(model),
        graphs=inventories(loaded),
        metadata=tuple(loaded.metadata),
        attachments=tuple(loaded.attachments),
        targets=tuple(
            support_on(loaded, each, with_footprint=bool(options.target)) for each in targets
        ),
        notes=tuple(remarks.notes),
        warnings=tuple(remarks.warnings),
    )
