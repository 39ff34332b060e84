"""C source for microcontrollers, computing what TFLite Micro does."""

from dataclasses import replace
from functools import partial

from requant.backends.c.compiler import Compiled, compile_graph
from requant.backends.c.cores import PORTABLE, Core
from requant.backends.c.cortex import CORTEX_M4, CORTEX_M55
from requant.backends.c.files import source_files
from requant.backends.c.interface import Legend, known_input
from requant.formats.c_folder import CFolder
from requant.formats.tflite import write_tflite
from requant.ir import Graph, Model
from requant.legalize import close_batch
from requant.lowering import TFLITE_MICRO, lower
from requant.lowering.arithmetics.tflite_micro import COMPUTED_SIGMOIDS
from requant.runtime.graph import GraphRuntime
from requant.runtime.streams import streamed
from requant.support import diagnostics
from requant.targets.base import Target, WriteOptions, refuse
from requant.targets.c.limits import FINISHED_LIMITS, QUANTIZER_LIMITS
from requant.targets.c.machines import HOST, MPS2_AN386, MPS3_AN547, CMachine
from requant.targets.c.verify import verify_folder
from requant.targets.tflite import MICRO

_COMPACT = replace(TFLITE_MICRO, overrides=(COMPUTED_SIGMOIDS, *TFLITE_MICRO.overrides))


def _legalize(core: Core, graph: Graph, options: WriteOptions) -> Graph:
    if graph.open_batch:
        diagnostics.note("The C code has fixed shapes, so the open batch is now 1.")
    graph = FINISHED_LIMITS.legalize(close_batch(graph))
    refuse(core.name, FINISHED_LIMITS.refusals(graph))
    lower(graph, TFLITE_MICRO)  # for its refusals and warnings
    return graph


def _compile(core: Core, graph: Graph, options: WriteOptions) -> Compiled:
    with diagnostics.collect_remarks():
        lowered = lower(graph, _COMPACT)
    return compile_graph(lowered, core, options.ram, options.flash)


def _serialize(core: Core, model: Model, options: WriteOptions) -> dict[str, bytes]:
    graph, folder = model.graph(), CFolder(name=options.name, target=core.name)
    compiled = _compile(core, graph, options)
    with diagnostics.collect_remarks():
        step = GraphRuntime(graph, TFLITE_MICRO, engine="numpy")
        known_output = streamed(step, graph.states).run(known_input(graph))
    legend = Legend.of(model, options, options.class_names)
    sources = source_files(compiled, folder.name, known_output, legend)
    encoded = {name: text.encode() for name, text in sources.items()}
    return encoded | folder.files(write_tflite(model))


def _target(core: Core, *machines: CMachine) -> Target:
    return Target(
        replace(MICRO.description, name=core.name, limits=QUANTIZER_LIMITS, runs_in_litert=False),
        (),
        partial(_legalize, core),
        partial(_serialize, core),
        partial(verify_folder, machines, HOST if core is PORTABLE else machines[-1]),
        ports=lambda graph, options: close_batch(graph),
        footprint=lambda graph, options: _compile(core, graph, options).footprint,
        state_as="variables",
    )


C_TARGETS = (
    _target(PORTABLE, HOST, MPS2_AN386),
    _target(CORTEX_M4, MPS2_AN386),
    _target(CORTEX_M55, MPS3_AN547),
)
