"""Names and bytes as C source."""

import re
import string

C_HEADERS = (".h", ".hh", ".hpp")
C_SUFFIXES = (*C_HEADERS, ".c", ".cc", ".cpp", ".cxx")

# Without * and ?, a name can neither open or close a comment nor spell a trigraph.
_HARMLESS = frozenset((string.ascii_letters + string.digits + " _-+.,:;/()[]").encode())
_DECIMALS = [f"{byte}," for byte in range(256)]
_BYTES_PER_LINE = 24


def c_string(text: str) -> str:
    """A string literal, safe inside a comment too, whatever a model calls its layers."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(c) if c in _HARMLESS else f"\\{c:03o}" for c in encoded) + '"'


def c_identifier(text: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def c_bytes(data: bytes) -> str:
    """The lines of an array's initializer."""
    rows = (data[at : at + _BYTES_PER_LINE] for at in range(0, len(data), _BYTES_PER_LINE))
    return "\n".join("    " + "".join(map(_DECIMALS.__getitem__, row)) for row in rows)
