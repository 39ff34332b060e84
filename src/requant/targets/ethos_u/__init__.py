"""Arm's Ethos-U NPUs: a .tflite for Vela to compile, and where Vela will put each layer."""

from dataclasses import replace

from requant.formats.tflite import write_tflite
from requant.ir import DType, Graph, Model, apply_rules
from requant.legalize.tflite import SPELLING_RULES
from requant.passes import to_signed
from requant.quantizer.description import INT8_STORAGE, INT16_STORAGE
from requant.support import diagnostics
from requant.support.errors import Refusal, UnsupportedError
from requant.targets.base import REFUSAL_ADVICE, Target, WriteOptions
from requant.targets.ethos_u.fitting import declines, fit, legalize
from requant.targets.ethos_u.limits import Npu, broken_limit
from requant.targets.tflite.descriptions import MICRO_DESCRIPTION
from requant.targets.tflite.kernels import MICRO_KERNELS
from requant.targets.tflite.verify import verify_tflite

_DESCRIPTION = replace(
    MICRO_DESCRIPTION,
    name="ethos-u",
    legalize=legalize,
    declines=declines,
    weights=(DType.INT8,),
    storage={DType.INT8: INT8_STORAGE, DType.INT16: replace(INT16_STORAGE, accumulator_bits=40)},
)


def cpu_layers(graph: Graph) -> list[Refusal]:
    """The layers that Vela leaves to the CPU on an Ethos-U55 or U65, given the graph as it is."""
    found = []
    for node in apply_rules(graph, SPELLING_RULES).nodes:
        if reason := broken_limit(node, Npu.U55):
            newer = "" if broken_limit(node, Npu.U85) else f" (an {Npu.U85.value} takes it)"
            found.append(Refusal(node.layer, node.op.name, reason + newer))
    return list(dict.fromkeys(found))


def _write(model: Model, options: WriteOptions) -> bytes:
    model = model.map(lambda graph: fit(to_signed(graph)))
    left = [layer for graph in model.graphs for layer in cpu_layers(graph)]
    names = {each.layer for each in left}
    refusals = [r for g in model.graphs for r in MICRO_KERNELS.refusals(g) if r.layer in names]
    if refusals:
        raise UnsupportedError(
            "Neither the NPU nor its CPU runs these layers:", refusals, REFUSAL_ADVICE
        )
    if left:
        listed = "".join(f"\n  {each}" for each in left)
        diagnostics.warn(f"On an Ethos-U55 or U65, Vela will leave these to the CPU:{listed}")
    return write_tflite(model)


ETHOS_U = Target(
    "ethos-u",
    _DESCRIPTION,
    _DESCRIPTION.like,
    cpu_layers,
    _write,
    verify_tflite,
    ports=lambda graph, options: replace(graph, open_batch=frozenset()),
    refusing="leaves to the CPU",
)
