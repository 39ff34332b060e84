"""From a graph of primitives, through its plan, to images that need neither."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from requant.backends.llvm.isa import InstructionSet, choose_instruction_set
from requant.backends.llvm.machine import compiled
from requant.ir import Array, Graph
from requant.plan import Schedule, make_schedule
from requant.plan.alignment import aligned_zeros, round_to_lines
from requant.plan.kernels import GatherLoop, Kernel
from requant.plan.stacking import gains_by_stacking, stacked
from requant.plan.views import Buffer, Space
from requant.runtime.image import Image
from requant.runtime.native import STACK, NativeProgram


def compile_graph(graph: Graph) -> NativeProgram:
    return compile_plan(graph, make_schedule(graph, choose_instruction_set()))


def compile_plan(graph: Graph, schedule: Schedule) -> NativeProgram:
    """`schedule` is that of `graph`."""
    in_stacks = None
    if gains_by_stacking(graph):
        in_stacks = _link(make_schedule(stacked(graph, STACK), schedule.isa))
    return NativeProgram(graph.input_types, graph.output_types, _link(schedule), in_stacks)


def _link(schedule: Schedule) -> Image:
    isa, calls = schedule.isa, schedule.calls
    kernels = dict.fromkeys(call.kernel for call in calls)
    emitters = {repr(kernel): partial(_emit_kernel, kernel, isa) for kernel in kernels}
    *own, driver = compiled({**emitters, "driver": _emit_driver}, isa)
    functions = dict(zip(kernels, own, strict=True))
    views = [view for call in calls for view in call.arguments]
    constants, places = _joined([view.buffer for view in views])
    places |= schedule.offsets
    offsets, advances = np.zeros((2, len(views)), np.int64)
    inner: dict[Space, list[int]] = {Space.ARENA: [], Space.CONSTANT: []}
    ports: dict[Space, dict[str, list[int]]] = defaultdict(dict)
    for i, view in enumerate(views):
        buffer = view.buffer
        offsets[i] = places.get(buffer, 0) + view.offset * view.layout.element.itemsize
        if buffer.space in inner:
            inner[buffer.space].append(i)
        else:
            advances[i] = buffer.nbytes
            ports[buffer.space].setdefault(buffer.name, []).append(i)
    return Image(
        driver=driver,
        calls=tuple(functions[call.kernel] for call in calls),
        first_arguments=np.cumsum([0, *(len(call.arguments) for call in calls[:-1])]),
        gathers={
            number: (call.layer, call.kernel.main_loop.axis.length)
            for number, call in enumerate(calls)
            if isinstance(call.kernel.main_loop, GatherLoop)
        },
        constants=constants,
        arena_bytes=schedule.arena_bytes,
        offsets=offsets,
        advances=advances,
        in_constants=inner[Space.CONSTANT],
        in_arena=inner[Space.ARENA],
        in_inputs=ports[Space.INPUT],
        in_outputs=ports[Space.OUTPUT],
    )


def _joined(buffers: Sequence[Buffer]) -> tuple[Array, dict[Buffer, int]]:
    """The bytes of the constants among them, in the order of use, and where each starts."""
    contents = {each: each.data for each in buffers if each.data is not None}
    joined = aligned_zeros(sum(round_to_lines(data.nbytes) for data in contents.values()))
    places, end = {}, 0
    for buffer, data in contents.items():
        places[buffer] = end
        joined[end : end + data.nbytes] = data.reshape(-1).view(np.uint8)
        end += round_to_lines(data.nbytes)
    return joined, places


# The emitters take longer to import than cached code takes to load, so they wait for a miss.


def _emit_kernel(kernel: Kernel, isa: InstructionSet, name: str) -> str:
    from requant.backends.llvm.kernel import emit_kernel

    return emit_kernel(name, kernel, isa)


def _emit_driver(name: str) -> str:
    from requant.backends.llvm.driver import emit_driver

    return emit_driver(name)
