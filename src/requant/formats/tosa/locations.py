"""What requant keeps in an operator's location, a text that TOSA leaves to its users.

It holds the source layer's name, and the scales of the operator's tensors, so that a graph that
is read back can take and give real values. It is spelled as an MLIR location, which is how other
tools read it: `loc(fused<"{...}">["layer"])`, with JSON as the metadata.
"""

import json
import math
import re
from typing import NamedTuple

from requant.formats.tosa.program import Operator
from requant.ir import Quantization

_VERSION = 1
_LOCATION = re.compile(r'loc\((?:fused<"([^"]*)">\[)?"([^"]*)"\]?\)')


class Location(NamedTuple):
    layer: str
    scales: dict[str, Quantization]


def quote(text: str) -> str:
    """An MLIR string. Whatever is not plain ASCII is escaped, so no name can become syntax."""
    unsafe = re.compile(rb'[^ -~]|["\\]')
    escaped = unsafe.sub(lambda found: b"\\%02X" % found[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _unquote(text: str) -> str:
    escape = re.compile(rb"\\([0-9A-Fa-f]{2})")
    data = escape.sub(lambda found: bytes([int(found[1], 16)]), text.encode())
    return data.decode(errors="replace")


def format_location(operator: Operator, *, scales: bool = True) -> str:
    known = {
        tensor.name: [tensor.quantization.scale, tensor.quantization.zero_point]
        for tensor in (*operator.inputs, operator.output)
        if tensor.quantization
    }
    if not (scales and known):
        return f"loc({quote(operator.layer)})"
    metadata = json.dumps({"requant": _VERSION, "scales": known}, separators=(",", ":"))
    return f"loc(fused<{quote(metadata)}>[{quote(operator.layer)}])"


def parse_location(text: str) -> Location:
    """Another tool's location gives whatever of it we understand, which may be nothing."""
    found = _LOCATION.fullmatch(text)
    if not found:
        return Location("", {})
    return Location(_unquote(found[2]), _scales(_unquote(found[1] or "")))


def _scales(metadata: str) -> dict[str, Quantization]:
    try:
        fields = json.loads(metadata)
        pairs = fields["scales"].items() if fields["requant"] == _VERSION else ()
        return {
            name: Quantization.per_tensor(scale, zero_point)
            for name, (scale, zero_point) in pairs
            if 0 <= scale < math.ldexp(1, 127)
        }
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return {}
