"""A file's named metadata, of which only what stays true is carried over."""

from requant.formats.importer import require
from requant.formats.tflite.schema import Table, entry, listed, text
from requant.support.diagnostics import note

MIN_RUNTIME_VERSION = "min_runtime_version"

_PORT_DESCRIPTIONS = "TFLITE_METADATA"
# These refer to tensors and operators by index, or to where the weights lie.
_POSITIONAL = ("OfflineMemoryAllocation", "model_control_dependencies", "buffer_location")


def stored_metadata(file: Table) -> dict[str, bytes]:
    buffers = {
        text(each.name): entry(file.buffers, each.buffer, "buffer")
        for each in listed(file.metadata)
    }
    return {name: b"" if b.data is None else bytes(b.data) for name, b in buffers.items()}


def read_metadata(file: Table, *, describes_ports: bool) -> dict[str, bytes]:
    """`describes_ports` says whether the model's inputs and outputs are still the file's."""
    metadata = stored_metadata(file)
    require("COMPRESSION_METADATA" not in metadata, "its weights are compressed for TFLite Micro")
    stale = _POSITIONAL if describes_ports else (*_POSITIONAL, _PORT_DESCRIPTIONS)
    for name in stale:
        if metadata.pop(name, None) is not None:
            note(f"The metadata {name} is left out, since it would no longer be true.")
    return metadata
