"""The source files of a compiled graph."""

from collections.abc import Mapping
from dataclasses import dataclass

from requant.backends.c.compiler import Compiled
from requant.backends.c.interface import CPort, Legend, checksum, render
from requant.formats.c_source import c_identifier
from requant.ir import Batch, State, Value
from requant.plan.fusion import Group

_FILES = ("model.h", "model.c", "model_constants.h", "model_arithmetic.h")
_LONGEST_NAME = 40


@dataclass(frozen=True)
class _CState:
    before: CPort
    after: CPort
    initial: bytes


def source_files(
    compiled: Compiled, name: str, known_output: Batch | None = None, legend: Legend | None = None
) -> dict[str, str]:
    """`name` is a C identifier. With the outputs for `known_input`, there is a self-test too."""
    graph, layers = compiled.plan.graph, [each.layer for each in compiled.footprint.layers]
    facts = {
        "name": name,
        "NAME": name.upper(),
        "compiled": compiled,
        "roles": {
            "input": _ports(graph.public_inputs, compiled),
            "output": _ports(graph.public_outputs, compiled),
        },
        "states": [_state(each, compiled) for each in graph.states if each.is_variable],
        "function_names": {g: _function_name(i, g) for i, g in enumerate(compiled.plan.groups)},
        "layer_numbers": {layer: number for number, layer in enumerate(layers)},
        "checksum": known_output
        and checksum([known_output[port] for port in graph.public_outputs]),
        "legend": legend or Legend(),
    }
    wanted = [*_FILES, "model_self_test.c"] if known_output else [*_FILES]
    wanted += [f"model_{compiled.core.header}"] if compiled.core.header else []
    files = {name + each.removeprefix("model"): render(each, facts) for each in wanted}
    return files | {"CMakeLists.txt": render("CMakeLists.txt", facts)}


def _ports(values: Mapping[str, Value], compiled: Compiled) -> list[CPort]:
    return [CPort(port, x, compiled.offset(x) if x.type.size else 0) for port, x in values.items()]


def _state(state: State, compiled: Compiled) -> _CState:
    graph = compiled.plan.graph
    x, y = graph.inputs[state.input], graph.outputs[state.output]
    (before,), (after,) = _ports({state.input: x}, compiled), _ports({state.output: y}, compiled)
    return _CState(before, after, state.start(x.type).tobytes())


def _function_name(number: int, group: Group) -> str:
    """Converters join the names of fused layers with semicolons."""
    name = c_identifier(group.layer.split(";")[0])[-_LONGEST_NAME:].strip("_")
    return f"layer{number}_{name}"
