"""Hexagon NN, the library of the Hexagon 680 to 690 DSPs."""

from requant.ir import DType, Graph, Model
from requant.support import diagnostics
from requant.support.errors import UnsupportedError, UsageError
from requant.targets.base import REFUSAL_ADVICE, Target, WriteOptions, first_graph
from requant.targets.hexagon.c_source import c_files
from requant.targets.hexagon.description import DESCRIPTION
from requant.targets.hexagon.folder import folder_files
from requant.targets.hexagon.graph import HexagonGraph
from requant.targets.hexagon.lowering import emit_graph
from requant.targets.hexagon.simulator import Simulator
from requant.targets.hexagon.support import fit, refusals_left, with_uint8_ports

__all__ = ["HEXAGON_NN", "Simulator", "to_hexagon"]


def to_hexagon(graph: Graph) -> HexagonGraph:
    fitted = fit(graph)
    if refusals := refusals_left(fitted):
        raise UnsupportedError("hexagon-nn cannot run these layers:", refusals, REFUSAL_ADVICE)
    return emit_graph(fitted)


def _write(model: Model, options: WriteOptions) -> dict[str, bytes]:
    port_types = {"--input-type": options.input_type, "--output-type": options.output_type}
    for option, asked in port_types.items():
        if asked not in (None, "uint8"):
            raise UsageError(f"hexagon-nn cannot take {option} {asked}. Its ports are uint8.")
    source = first_graph(model, DESCRIPTION.name)
    ports = (*source.inputs.values(), *source.outputs.values())
    if any(value.dtype is DType.INT8 for value in ports):
        diagnostics.note("Hexagon NN's ports are uint8: each code is the int8 one plus 128.")
    graph = to_hexagon(source)
    return c_files(graph) | folder_files(graph)


HEXAGON_NN = Target(
    DESCRIPTION.name,
    DESCRIPTION,
    DESCRIPTION.like,
    refusals=lambda graph: refusals_left(fit(graph)),
    write=_write,
    is_exact=False,
    ports=lambda graph, options: with_uint8_ports(graph),
)
