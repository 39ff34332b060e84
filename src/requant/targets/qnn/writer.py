"""From a quantized graph to the bytes of a Q/DQ ONNX model."""

from dataclasses import replace

from requant.ir import Graph, apply_rules
from requant.legalize.ranks import RANK_RULES
from requant.passes.movement import drop_empty_parts, drop_if_type_stays, merge_reshapes
from requant.support import extras
from requant.support.errors import UnsupportedError
from requant.targets.base import REFUSAL_ADVICE, WriteOptions
from requant.targets.qnn.layout import to_channels_first
from requant.targets.qnn.operators import write_node
from requant.targets.qnn.respell import SPELLING_RULES, compute_every_output
from requant.targets.qnn.storage import to_unsigned, with_signed_ports
from requant.targets.qnn.support import refusals

_SIGNED = ("int8", "int16")


def fit(graph: Graph, options: WriteOptions) -> Graph:
    """The graph as it is written: each node is one ONNX node, and the ports are the file's."""
    if refused := refusals(graph):
        raise UnsupportedError("qnn cannot run these layers:", refused, REFUSAL_ADVICE)
    graph = to_unsigned(replace(graph, open_batch=frozenset()))
    graph = apply_rules(graph, (drop_empty_parts, drop_if_type_stays, *SPELLING_RULES))
    graph = to_channels_first(graph, keep_layout=options.keep_layout)
    graph = compute_every_output(apply_rules(graph, (*RANK_RULES, merge_reshapes)))
    signed_in, signed_out = options.input_type in _SIGNED, options.output_type in _SIGNED
    return with_signed_ports(graph, inputs=signed_in, outputs=signed_out)


def write_onnx(graph: Graph, options: WriteOptions) -> bytes:
    extras.require("onnx", extra="onnx", purpose="Writing an ONNX model")
    from requant.targets.qnn.assembler import Assembler

    fitted = fit(graph, options)
    assembler = Assembler(fitted)
    for node in fitted.nodes:
        write_node(node, assembler)
    return assembler.finish().SerializeToString()
