"""The bytes of a .tflite file: a flatbuffer, buffers that follow it, metadata, and attachments."""

import io
import struct
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace

import flatbuffers
import numpy as np

from requant.formats.importer import MalformedError, require
from requant.formats.tflite.schema import Table, entry, listed, operator_name, text, tfl
from requant.ir import Array, Model
from requant.support.diagnostics import note
from requant.support.errors import ModelError
from requant.support.limits import MAX_NODES

FILE_IDENTIFIER = b"TFL3"

_ALIGNMENT = 16  # TFLite Micro and XNNPACK read weights in place, with vector loads
_MAX_TABLES = 20 * MAX_NODES
_MAX_ATTACHED_BYTES = 2**28

# Flatbuffers has no verifier in Python: a bad offset surfaces as any of these.
_BAD_OFFSET = (struct.error, IndexError, OverflowError, TypeError, ValueError)
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, *_BAD_OFFSET)


def unpack(data: bytes) -> Table:
    """The file's ModelT, with the bytes that lie after the flatbuffer put in their tables."""
    require(data[4:8] == FILE_IDENTIFIER, "it is not a TFLite file")
    try:
        root = tfl.Model.GetRootAs(data)
        _check_size(root)
        file = tfl.ModelT.InitFromObj(root)
    except _BAD_OFFSET:
        raise MalformedError("it is cut off or damaged") from None
    for buffer in listed(file.buffers):
        if buffer.offset > 1:
            buffer.data = _outside(data, buffer.offset, buffer.size)
    for subgraph in listed(file.subgraphs):
        for operator in listed(subgraph.operators):
            offset, size = operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
            if offset > 1:
                operator.customOptions = _outside(data, offset, size)
                operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
    return file


def operator_names(data: bytes) -> set[str]:
    """What the schema calls the builtin operators in a file, and the custom ones' own names."""
    return {str(operator_name(code)) for code in listed(unpack(data).operatorCodes)}


def _check_size(root: Table) -> None:
    """Tables may be shared, so a small file can unpack to very many."""
    tables = root.SubgraphsLength() + root.BuffersLength()
    for index in range(root.SubgraphsLength()):
        subgraph = root.Subgraphs(index)
        tables += subgraph.TensorsLength() + subgraph.OperatorsLength()
        require(tables <= _MAX_TABLES, f"it lists over {_MAX_TABLES:,} tensors and operators")


def _outside(data: bytes, offset: int, size: int) -> Array:
    require(offset + size <= len(data), "it is cut off before the end of its weights")
    return np.frombuffer(data, np.uint8, size, offset)


def read_attachments(data: bytes) -> dict[str, bytes]:
    """The files, such as labels, that the metadata tools append to a model as a zip archive."""
    stream = io.BytesIO(data)
    try:
        if not zipfile.is_zipfile(stream):
            return {}
        with zipfile.ZipFile(stream) as archive:
            size = sum(member.file_size for member in archive.infolist())
            require(size <= _MAX_ATTACHED_BYTES, "its attached files are over the limit of 256 MB")
            return {member.filename: _extract(archive, member) for member in archive.infolist()}
    except _BAD_ZIP:
        raise MalformedError("the archive of files attached to it is damaged") from None


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(member.file_size + 1)  # bounded, should the stated size be a lie


class AlignedBuffer:
    """Stands in for the schema's BufferT, which ignores the alignment that the schema asks for."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def Pack(self, builder: flatbuffers.Builder) -> int:  # noqa: N802 (the object API calls it so)
        vector = None
        if self.data:
            builder.Prep(_ALIGNMENT, len(self.data))
            vector = builder.CreateByteVector(self.data)
        tfl.BufferStart(builder)
        if vector is not None:
            tfl.BufferAddData(builder, vector)
        return int(tfl.BufferEnd(builder))


def pack(file: Table, attachments: Mapping[str, bytes]) -> bytes:
    builder = flatbuffers.Builder()
    try:
        builder.Finish(file.Pack(builder), FILE_IDENTIFIER)
    except flatbuffers.builder.BuilderSizeError:
        raise ModelError("The model is over TFLite's limit of 2 GB. Split it.") from None
    stream = io.BytesIO(builder.Output())
    if attachments:
        stream.seek(0, io.SEEK_END)
        with zipfile.ZipFile(stream, "w") as archive:
            for name, data in attachments.items():
                archive.writestr(zipfile.ZipInfo(name), data)  # uncompressed, and with a fixed date
    return stream.getvalue()


def without_inner_names(data: bytes) -> bytes:
    """The same model, in which only the tensors at an entry point's ports have names."""
    file = unpack(data)
    entry_points = {0, *(each.subgraphIndex for each in listed(file.signatureDefs))}
    for number, subgraph in enumerate(listed(file.subgraphs)):
        ports = {*listed(subgraph.inputs), *listed(subgraph.outputs)}
        for index, tensor in enumerate(listed(subgraph.tensors)):
            if number not in entry_points or index not in ports:
                tensor.name = None
    contents = (b"" if each.data is None else bytes(each.data) for each in listed(file.buffers))
    file.buffers = list(map(AlignedBuffer, contents))
    return pack(file, read_attachments(data))


MIN_RUNTIME_VERSION = "min_runtime_version"
_TARGET = "requant_target"

PORT_DESCRIPTIONS = "TFLITE_METADATA"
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
    stale = _POSITIONAL if describes_ports else (*_POSITIONAL, PORT_DESCRIPTIONS)
    for name in stale:
        if metadata.pop(name, None) is not None:
            note(f"The metadata {name} is left out, since it would no longer be true.")
    return metadata


def with_target(model: Model, target: str) -> Model:
    """`model`, with a record of the target that it is written for."""
    return replace(model, metadata={**model.metadata, _TARGET: target.encode()})


def recorded_target(model: Model) -> str | None:
    """None unless requant wrote the model's file."""
    return model.metadata.get(_TARGET, b"").decode(errors="replace") or None
