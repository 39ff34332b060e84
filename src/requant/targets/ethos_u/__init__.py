"""Arm's Ethos-U NPUs: a .tflite for Vela to compile, and where Vela will put each layer."""

from dataclasses import replace
from functools import partial

from requant.formats.tflite.limits import FORMAT_LIMITS, with_own_outputs
from requant.ir import DType, Graph
from requant.legalize import close_batch
from requant.passes import to_signed
from requant.passes.loops import unroll_loops
from requant.quantizer.problem import INT8_STORAGE, INT16_STORAGE, Description
from requant.support import diagnostics
from requant.support.errors import Refusal
from requant.targets.base import WriteOptions, ports_after, refuse
from requant.targets.ethos_u.limits import ETHOS_U_LIMITS, U55, U85
from requant.targets.tflite import MICRO, TFLITE_RULES, serialize_for

_DESCRIPTION = Description(
    "ethos-u",
    MICRO.like,
    ETHOS_U_LIMITS,
    TFLITE_RULES,
    storage={DType.INT8: INT8_STORAGE, DType.INT16: replace(INT16_STORAGE, accumulator_bits=40)},
    costs={DType.INT8: 1, DType.INT16: 2, DType.FLOAT32: 100},  # float is left to the CPU
    runs_in_litert=True,
)


def _cpu_layers(graph: Graph) -> list[Refusal]:
    """The layers that Vela leaves to the CPU on an Ethos-U55 or U65, given the graph as it is."""
    found = []
    for node in FORMAT_LIMITS.legalize(close_batch(unroll_loops(graph))).nodes:
        if reason := U55.why(node):
            newer = "" if U85.why(node) else " (an Ethos-U85 takes it)"
            found.append(Refusal(node.layer, node.op.name, reason + newer))
    return list(dict.fromkeys(found))


def _legalize(graph: Graph, options: WriteOptions) -> Graph:
    graph = ETHOS_U_LIMITS.legalize(to_signed(unroll_loops(graph)))
    refuse(_DESCRIPTION.name, ETHOS_U_LIMITS.refusals(graph))
    if left := _cpu_layers(graph):
        listed = "".join(f"\n  {each}" for each in left)
        diagnostics.warn(f"On an Ethos-U55 or U65, Vela will leave these to the CPU:{listed}")
    return with_own_outputs(graph)


ETHOS_U = replace(
    MICRO,
    description=_DESCRIPTION,
    legalize=_legalize,
    serialize=partial(serialize_for, _DESCRIPTION.name),
    ports=ports_after(ETHOS_U_LIMITS.prepare),
    cpu_layers=_cpu_layers,
)
