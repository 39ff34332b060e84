"""C99 that builds, runs and tears down a graph through the hexagon_nn API."""

import string
from collections.abc import Iterable

from requant.ir import Array
from requant.targets.hexagon.graph import HexagonGraph, as_4d
from requant.targets.hexagon.op_ids import OP_IDS

# Without * and ?, a name can neither open or close a comment nor spell a trigraph.
_HARMLESS = frozenset((string.ascii_letters + string.digits + " _-+.,:;/()[]").encode())
_DECIMALS = [f"{byte}," for byte in range(256)]
_BYTES_PER_LINE = 24


def c_files(graph: HexagonGraph) -> dict[str, bytes]:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=_literal, braces=_braces, bytes=_bytes)
    roles = {"input": graph.inputs, "output": graph.outputs}
    facts = {"graph": graph, "roles": roles, "op_ids": OP_IDS, "as_4d": as_4d}
    return {
        name: environment.get_template(f"{name}.jinja").render(facts).encode()
        for name in ("model.c", "model.h")
    }


def _literal(text: str) -> str:
    """A string literal, safe inside a comment too, whatever a model calls its layers."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(c) if c in _HARMLESS else f"\\{c:03o}" for c in encoded) + '"'


def _braces(numbers: Iterable[int]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


def _bytes(array: Array) -> str:
    """The DSP is little-endian."""
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    rows = (data[at : at + _BYTES_PER_LINE] for at in range(0, len(data), _BYTES_PER_LINE))
    return "\n".join("    " + "".join(map(_DECIMALS.__getitem__, row)) for row in rows)
