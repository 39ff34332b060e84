"""Qualcomm's QNN, which today's Hexagon chips run through ONNX Runtime.

Scales are solved for int8 and int16, so that LiteRT's arithmetic can stand in for the HTP's while
they are refined. Legalizing then moves each zero point to the unsigned twin, which loses nothing.
"""

from dataclasses import replace

from requant.ir import DType, Graph, Model, apply_rules
from requant.legalize.ranks import RANK_RULES
from requant.passes.loops import unroll_loops
from requant.passes.movement import merge_reshapes
from requant.quantizer.problem import INT8_STORAGE, INT16_STORAGE
from requant.support import extras
from requant.support.errors import Refusal
from requant.targets.base import Target, WriteOptions, refuse
from requant.targets.qnn.limits import QNN_LIMITS
from requant.targets.qnn.operators import write_node
from requant.targets.qnn.passes import (
    compute_every_output,
    to_channels_first,
    to_unsigned,
    with_signed_ports,
)
from requant.targets.qnn.verify import verify_onnx
from requant.targets.tflite import LITERT, TFLITE_RULES

_MAX_RANK = 5  # Between the ports, axes are merged.
_SIGNED = (DType.INT8, DType.INT16)

_DESCRIPTION = replace(
    LITERT.description,
    name="qnn",
    like="litert-reference",  # it stands in for the HTP
    limits=QNN_LIMITS,
    rules=TFLITE_RULES,
    storage={DType.INT8: INT8_STORAGE, DType.INT16: replace(INT16_STORAGE, bias=DType.INT32)},
    fuses_casts=True,
    costs={DType.INT8: 1, DType.INT16: 2, DType.FLOAT32: 100},
    runs_in_litert=False,
    fast_path=None,
)


def _legalize(graph: Graph, options: WriteOptions) -> Graph:
    """Each node is then one ONNX node, and the ports are the file's."""
    graph = QNN_LIMITS.legalize(to_unsigned(unroll_loops(graph)))
    refuse(_DESCRIPTION.name, QNN_LIMITS.refusals(graph) + _deep_ports(graph))
    graph = to_channels_first(graph, keep_layout=options.keep_layout)
    graph = compute_every_output(apply_rules(graph, (*RANK_RULES, merge_reshapes)))
    signed_in, signed_out = options.input_type in _SIGNED, options.output_type in _SIGNED
    return with_signed_ports(graph, inputs=signed_in, outputs=signed_out)


def _deep_ports(graph: Graph) -> list[Refusal]:
    return [
        Refusal(port, "port", f"tensors have at most {_MAX_RANK} axes")
        for port, value in (*graph.inputs.items(), *graph.outputs.items())
        if value.rank > _MAX_RANK
    ]


def _serialize(model: Model, options: WriteOptions) -> bytes:
    extras.require("onnx", extra="onnx", purpose="Writing an ONNX model")
    from requant.targets.qnn.assembler import Assembler

    assembler = Assembler(model.graph())
    for node in model.graph().nodes:
        write_node(node, assembler)
    return assembler.finish().SerializeToString()


QNN = Target(
    _DESCRIPTION, (".onnx",), _legalize, _serialize, verify_onnx, ports=_legalize, is_exact=False
)
