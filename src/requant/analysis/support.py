"""How a model would fare on a target, found without samples."""

from dataclasses import dataclass

from requant import ops
from requant.analysis.inventory import computes_in_float
from requant.backends.c.compiler import Footprint
from requant.ir import Model
from requant.options import Effort, QuantizeOptions
from requant.quantizer.pipeline import quantize_model
from requant.support.diagnostics import collect_remarks
from requant.support.errors import Refusal, RequantError, UnsupportedError
from requant.support.wording import counted
from requant.targets.base import Target, WriteOptions
from requant.targets.catalog import check_source


@dataclass(frozen=True)
class Support:
    target: str
    verdict: str
    refusals: tuple[Refusal, ...] = ()
    outside_xnnpack: tuple[Refusal, ...] = ()
    footprint: Footprint | None = None


def support_on(model: Model, target: Target, *, with_footprint: bool = False) -> Support:
    """A float model is judged by what `quantize` would make of it in int8."""
    try:
        check_source(model, target.name)
        with collect_remarks():
            integer = model if _is_quantized(model) else _trial(model, target)
            for graph in integer.graphs:
                target.legalize(graph, WriteOptions())
    except UnsupportedError as error:
        return Support(target.name, f"declines {_layers(error.refusals)}:", error.refusals)
    except RequantError as error:
        return Support(target.name, f"declines the model: {error}")
    if left := tuple(each for graph in integer.graphs for each in target.cpu_layers(graph)):
        return Support(target.name, f"leaves to the CPU {_layers(left)}:", left)
    floats = tuple(
        Refusal(node.layer, node.op.name, "it stays in float")
        for graph in integer.graphs
        for node in graph.nodes
        if computes_in_float(node)
    )
    verdict = f"takes it, with {_layers(floats)} in float:" if floats else "takes every layer"
    footprint = target.footprint_of(integer, WriteOptions()) if with_footprint else None
    return Support(target.name, verdict, floats, slow_layers(integer, target), footprint)


def slow_layers(model: Model, target: Target) -> tuple[Refusal, ...]:
    with collect_remarks():
        return tuple(each for graph in model.graphs for each in target.slow_layers(graph))


def _is_quantized(model: Model) -> bool:
    """Whether it computes on codes. Q/DQ pairs around float layers only annotate."""
    return any(
        not isinstance(node.op, ops.Conversion) and any(v.is_quantized for v in node.outputs)
        for graph in model.graphs
        for node in graph.nodes
    )


def _trial(model: Model, target: Target) -> Model:
    options = QuantizeOptions(effort=Effort.MINMAX)
    return quantize_model(model, None, target.description, options, assume=(-1, 1)).model


def _layers(refusals: tuple[Refusal, ...]) -> str:
    return counted(len({each.layer for each in refusals}), "layer")
