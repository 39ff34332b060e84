"""C99 that builds, runs and tears down a graph through the hexagon_nn API."""

from collections.abc import Iterable

from requant.formats.c_text import c_bytes, c_string
from requant.ir import Array
from requant.targets.hexagon.graph import HexagonGraph, as_4d
from requant.targets.hexagon.op_ids import OP_IDS


def c_files(graph: HexagonGraph) -> dict[str, bytes]:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=c_string, braces=_braces, bytes=_bytes)
    roles = {"input": graph.inputs, "output": graph.outputs}
    facts = {"graph": graph, "roles": roles, "op_ids": OP_IDS, "as_4d": as_4d}
    return {
        name: environment.get_template(f"{name}.jinja").render(facts).encode()
        for name in ("model.c", "model.h")
    }


def _braces(numbers: Iterable[int]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


def _bytes(array: Array) -> str:
    """The DSP is little-endian."""
    return c_bytes(array.astype(array.dtype.newbyteorder("<")).tobytes())
