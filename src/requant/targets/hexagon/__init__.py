"""Hexagon NN, the library of the Hexagon 680 to 690 DSPs."""

from requant.ir import DType, Graph, Model
from requant.legalize import close_batch
from requant.passes import set_io_types
from requant.passes.loops import unroll_loops
from requant.quantizer.problem import INT8_STORAGE, Description
from requant.support import diagnostics
from requant.support.errors import ModelError, Refusal, UsageError
from requant.targets.base import Target, WriteOptions, refuse
from requant.targets.hexagon.folder import c_files, folder_files
from requant.targets.hexagon.graph import HexagonGraph
from requant.targets.hexagon.limits import HEXAGON_LIMITS, ONLY_CODES, holds_codes
from requant.targets.hexagon.operators import emit_graph
from requant.targets.hexagon.ranges import MIN_CHANNEL_RATIO
from requant.targets.hexagon.simulator import Simulator
from requant.targets.tflite import TFLITE_RULES

__all__ = ["HEXAGON_NN", "Simulator", "to_hexagon"]

_DESCRIPTION = Description(
    "hexagon-nn",
    "litert-reference",  # its int8 arithmetic stands in for the library's
    HEXAGON_LIMITS,
    TFLITE_RULES,
    storage={DType.INT8: INT8_STORAGE},
    min_channel_ratio=MIN_CHANNEL_RATIO,
)


def to_hexagon(graph: Graph) -> HexagonGraph:
    return emit_graph(_legalize(graph, WriteOptions()))


def _legalize(graph: Graph, options: WriteOptions) -> Graph:
    port_types = {"--input-type": options.input_type, "--output-type": options.output_type}
    for option, asked in port_types.items():
        if asked not in (None, DType.UINT8):
            raise UsageError(f"hexagon-nn cannot take {option} {asked}. Its ports are uint8.")
    if any(x.dtype is DType.INT8 for x in (*graph.inputs.values(), *graph.outputs.values())):
        diagnostics.note("Hexagon NN's ports are uint8: each code is the int8 one plus 128.")
    graph = HEXAGON_LIMITS.legalize(_with_uint8_ports(unroll_loops(graph), options))
    refuse(_DESCRIPTION.name, HEXAGON_LIMITS.refusals(graph) + _idle_ports(graph))
    return graph


def _with_uint8_ports(graph: Graph, options: WriteOptions) -> Graph:
    graph = close_batch(graph)
    try:
        return set_io_types(graph, DType.UINT8, DType.UINT8)
    except ModelError:
        return graph  # The layer beside the port will be refused, with a better reason.


def _idle_ports(graph: Graph) -> list[Refusal]:
    """Ports of the wrong type that no layer reads or writes, and is refused for."""
    return [
        Refusal(port, "port", ONLY_CODES)
        for port, value in {**graph.inputs, **graph.outputs}.items()
        if not (value.producer or graph.users[value] or holds_codes(value))
    ]


def _serialize(model: Model, options: WriteOptions) -> dict[str, bytes]:
    graph = emit_graph(model.graph())
    return c_files(graph) | folder_files(graph)


HEXAGON_NN = Target(
    _DESCRIPTION, (), _legalize, _serialize, ports=_with_uint8_ports, is_exact=False
)
