"""A stand-in for `flatbuffers.Builder`, with just the methods that a schema's object API calls.

The library's builder makes a dozen calls for each number, which is much of a small model's time.
This one writes the same bytes. Like it, it works from the end of the file backwards, and an offset
counts from that end.
"""

# ruff: noqa: N802 (the generated code chooses the names)

import struct
from collections.abc import Callable
from typing import Any

from requant.ir import Array
from requant.support.errors import ModelError
from requant.support.limits import MAX_FILE_BYTES

_WORD = 4
_UNSIGNED, _SIGNED = struct.Struct("<I").pack, struct.Struct("<i").pack


def _scalar(code: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """The methods that write one type of number: into a vector, and into a table."""
    layout = struct.Struct(f"<{code}")

    def prepend(self: "Packer", value: Any) -> None:
        self._put(layout.pack(value), layout.size)

    def prepend_slot(self: "Packer", slot: int, value: Any, default: Any) -> None:
        if value != default:
            self._slots[slot] = self._put(layout.pack(value), layout.size)

    return prepend, prepend_slot


class Packer:
    PrependBool, PrependBoolSlot = _scalar("?")
    PrependInt8, PrependInt8Slot = _scalar("b")
    PrependUint8, PrependUint8Slot = _scalar("B")
    PrependInt16, PrependInt16Slot = _scalar("h")
    PrependUint16, PrependUint16Slot = _scalar("H")
    PrependInt32, PrependInt32Slot = _scalar("i")
    PrependUint32, PrependUint32Slot = _scalar("I")
    PrependInt64, PrependInt64Slot = _scalar("q")
    PrependUint64, PrependUint64Slot = _scalar("Q")
    PrependFloat32, PrependFloat32Slot = _scalar("f")
    PrependFloat64, PrependFloat64Slot = _scalar("d")

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0
        self._alignment = 1
        self._vtables: dict[bytes, int] = {}
        self._slots: dict[int, int] = {}
        self._table_end = 0
        self._vector_length = 0

    def Prep(self, alignment: int, ahead: int) -> None:
        """Pad, so that the file is aligned once so many more bytes are written."""
        if alignment > self._alignment:
            self._alignment = alignment
        if padding := -(self._size + ahead) % alignment:
            self._pieces.append(bytes(padding))
            self._size += padding

    def PrependUOffsetTRelative(self, target: int) -> None:
        self.Prep(_WORD, 0)
        self._put(_UNSIGNED(self._size + _WORD - target))

    def PrependUOffsetTRelativeSlot(self, slot: int, target: int, default: int) -> None:
        if target != default:
            self.PrependUOffsetTRelative(target)
            self._slots[slot] = self._size

    def StartVector(self, width: int, length: int, alignment: int) -> None:
        self.Prep(max(alignment, _WORD), width * length)
        self._vector_length = length

    def EndVector(self) -> int:
        return self._put(_UNSIGNED(self._vector_length))

    def CreateByteVector(self, data: bytes) -> int:
        self.StartVector(1, len(data), 1)
        self._put(data)
        return self.EndVector()

    def CreateNumpyVector(self, array: Array) -> int:
        self.StartVector(array.itemsize, array.size, array.itemsize)
        self._put(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
        return self.EndVector()

    def CreateString(self, text: str | bytes) -> int:
        data = text.encode() if isinstance(text, str) else text
        self.Prep(_WORD, len(data) + 1)
        return self._put(_UNSIGNED(len(data)) + data + b"\0")

    def StartObject(self, _slots: int) -> None:
        self._slots, self._table_end = {}, self._size

    def EndObject(self) -> int:
        """A table starts with the distance to its vtable, which says where each field lies."""
        self.Prep(_WORD, 0)
        start = self._size + _WORD
        places = [0] * (max(self._slots, default=-1) + 1)
        for slot, offset in self._slots.items():
            places[slot] = start - offset
        fields = struct.pack(f"<{len(places)}H", *places)
        vtable = b""
        if fields not in self._vtables:
            vtable = struct.pack("<2H", _WORD + len(fields), start - self._table_end) + fields
            self._vtables[fields] = start + len(vtable)
        self._put(vtable + _SIGNED(self._vtables[fields] - start))
        return start

    def finish(self, root: int, identifier: bytes) -> bytes:
        self.Prep(self._alignment, _WORD + len(identifier))
        self._put(identifier)
        self.PrependUOffsetTRelative(root)
        return b"".join(reversed(self._pieces))

    def _put(self, data: bytes, alignment: int = 1) -> int:
        if alignment > 1:
            self.Prep(alignment, 0)
        self._pieces.append(data)
        self._size += len(data)
        if self._size > MAX_FILE_BYTES:
            raise ModelError("The model is over TFLite's limit of 2 GB. Split it.")
        return self._size
