"""The targets that run a .tflite file, LiteRT and TFLite Micro, and what they ask of scales."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from requant import ops
from requant.backends.c.interface import Legend
from requant.formats.c_source import C_SUFFIXES
from requant.formats.tflite import serialize_tflite, with_target
from requant.formats.tflite.limits import with_own_outputs
from requant.ir import DType, Graph, Model, Registry, is_a
from requant.legalize import close_batch
from requant.lowering import why_not_xnnpack
from requant.passes import to_signed
from requant.quantizer.problem import Description
from requant.quantizer.rules import RULES, Layer, ScaleRule, fixed_result, rescale_product
from requant.solver import Centred, Constraint, Floor
from requant.support.diagnostics import note
from requant.support.errors import Refusal
from requant.targets.base import Artifact, Target, WriteOptions, ports_after, refuse
from requant.targets.tflite.fast_path import FAST_PATH
from requant.targets.tflite.firmware import as_c_array
from requant.targets.tflite.limits import LITERT_LIMITS, MICRO_LIMITS
from requant.targets.tflite.runtimes import DEFAULT_LITERT_LIBRARY, MICRO_LIBRARY
from requant.targets.tflite.verify import verify_tflite

TFLITE_RULES: Registry[ScaleRule] = Registry(RULES)

_Q15 = (2.0**-15, 0)
_probabilities = fixed_result({DType.INT8: (1 / 256, -128), DType.INT16: _Q15})
_unit_values = fixed_result({DType.INT8: (1 / 128, 0), DType.INT16: _Q15})

TFLITE_RULES.register(ops.Logistic)(_probabilities)
TFLITE_RULES.register(ops.Tanh, ops.L2Normalize)(_unit_values)

_LEAST_EXPONENT_STEP = 2.0**-24
"""The softmax kernels hold beta times the scale with 26 fraction bits, and abort if it vanishes."""


@TFLITE_RULES.register(ops.Softmax)
def _softmax(layer: Layer) -> Iterator[Constraint]:
    assert isinstance(layer.node.op, ops.Softmax)
    yield from _probabilities(layer)
    yield _exponent_floor(layer, layer.node.op.beta)


@TFLITE_RULES.register(ops.LogSoftmax)
def _log_softmax(layer: Layer) -> Iterator[Constraint]:
    yield from fixed_result({DType.INT8: (1 / 16, 127)})(layer)
    yield _exponent_floor(layer, beta=1.0)


def _exponent_floor(layer: Layer, beta: float) -> Floor:
    least = _LEAST_EXPONENT_STEP / (abs(beta) or 1)
    return Floor(layer.operand(0), least, why=f"{layer.title} cannot resolve smaller steps")


_LITERT_RULES: Registry[ScaleRule] = Registry(TFLITE_RULES)


@_LITERT_RULES.register(ops.BatchMatMul)
def _matrix_product(layer: Layer) -> Iterator[Constraint]:
    yield from rescale_product(layer)
    yield Centred(layer.operand(1), why=f"XNNPACK takes {layer.title} only so")


def _legalize_for_litert(graph: Graph, options: WriteOptions) -> Graph:
    graph = LITERT_LIMITS.legalize(graph)
    refuse(LITERT.name, LITERT_LIMITS.refusals(graph))
    return with_own_outputs(graph)


def _legalize_for_micro(graph: Graph, options: WriteOptions) -> Graph:
    graph = MICRO_LIMITS.legalize(to_signed(graph))
    refuse(MICRO.name, MICRO_LIMITS.refusals(graph))
    if graph.open_batch and any(is_a(n, ops.Broadcast, ops.TransposeConv2D) for n in graph.nodes):
        note("The batch is fixed at 1, as TFLite Micro cannot compute shapes as it runs.")
        graph = close_batch(graph)
    return with_own_outputs(graph)


def _outside_xnnpack(graph: Graph) -> list[Refusal]:
    nodes, is_open = LITERT_LIMITS.legalize(graph).nodes, bool(graph.open_batch)
    found = (
        Refusal(n.layer, n.op.name, why) for n in nodes if (why := why_not_xnnpack(n, is_open))
    )
    return list(dict.fromkeys(found))


def serialize_for(target: str, model: Model, options: WriteOptions) -> Artifact:
    flatbuffer = serialize_tflite(with_target(model, target))
    if options.suffix in C_SUFFIXES:
        return as_c_array(flatbuffer, Legend.of(model, options, options.class_names))
    return flatbuffer


_WEIGHTS = (DType.INT8, DType.INT4)

LITERT: Target = Target(
    Description(
        "litert",
        "litert",
        LITERT_LIMITS,
        _LITERT_RULES,
        weights=_WEIGHTS,
        costs={DType.INT8: 1, DType.FLOAT32: 2, DType.INT16: 10},  # XNNPACK has no int16
        runs_in_litert=True,
        fast_path=FAST_PATH,
    ),
    (".tflite", *C_SUFFIXES),
    _legalize_for_litert,
    partial(serialize_for, "litert"),
    partial(verify_tflite, DEFAULT_LITERT_LIBRARY),
    slow_layers=_outside_xnnpack,
    has_signatures=True,
    state_as="either",
)

MICRO: Target = replace(
    LITERT,
    description=Description(
        "tflite-micro",
        "tflite-micro",
        MICRO_LIMITS,
        TFLITE_RULES,
        weights=_WEIGHTS,
        runs_in_litert=True,
    ),
    legalize=_legalize_for_micro,
    ports=ports_after(MICRO_LIMITS.prepare),
    serialize=partial(serialize_for, "tflite-micro"),
    verify=partial(verify_tflite, MICRO_LIBRARY),
    slow_layers=lambda graph: (),
)
