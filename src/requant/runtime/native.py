"""Running a graph of primitives as generated code."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from requant.backends.llvm.buffers import Buffer, Space, aligned, aligned_zeros, round_to_lines
from requant.backends.llvm.isa import InstructionSet, choose_instruction_set
from requant.backends.llvm.jit import Function, compiled, load
from requant.backends.llvm.kernels import GatherLoop, Kernel
from requant.backends.llvm.pipeline import make_schedule
from requant.backends.llvm.schedule import Schedule
from requant.ir import Array, Batch, Graph, TensorType
from requant.plan.batching import gains_by_stacking, stacked
from requant.runtime.batches import (
    Spares,
    bad_index,
    count_samples,
    deal,
    empty_batch,
    thread_count,
)
from requant.support.errors import ModelError

STACK = 6  # the rows of a full tile


@dataclass(frozen=True, eq=False)
class NativeProgram:
    """A graph of primitives, compiled for this processor."""

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    singly: Image
    in_stacks: Image | None
    """It takes `STACK` samples at a time, where that is faster."""


class NativeRunner:
    """Several threads may call it at once."""

    def __init__(self, program: NativeProgram, threads: int | None = None) -> None:
        self._inputs, self._outputs = program.inputs, program.outputs
        self._threads = thread_count(threads)
        self._singly = LoadedImage(program.singly)
        self._in_stacks = program.in_stacks and LoadedImage(program.in_stacks)

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self._inputs)
        inputs = {port: np.ascontiguousarray(batch[port]) for port in self._inputs}
        results = empty_batch(self._outputs, count)
        grain = STACK if self._in_stacks else 1
        deal(partial(self._work, inputs, results, first), count, self._threads, grain)
        return results

    def _work(self, inputs: Batch, results: Batch, first: int, share: range) -> None:
        if self._in_stacks:
            stacks = len(share) // STACK
            self._in_stacks.run(inputs, results, share.start, stacks, first)
            share = share[stacks * STACK :]
        self._singly.run(inputs, results, share.start, len(share), first)


class NativeRuntime(NativeRunner):
    """Runs a graph of primitives as generated code. Several threads may call it at once."""

    def __init__(self, graph: Graph, threads: int | None = None) -> None:
        super().__init__(compile_graph(graph), threads)
        self.inputs: Mapping[str, TensorType] = graph.input_types
        self.outputs: Mapping[str, TensorType] = graph.output_types


_Size, _Address = ctypes.c_int64, ctypes.c_void_p
_Driver = ctypes.CFUNCTYPE(_Size, _Size, _Address, _Size, _Address, _Address, _Size)


@dataclass(frozen=True, eq=False)
class Image:
    """It holds no address, so it can be kept. The arguments of all calls are numbered in a row."""

    driver: Function
    calls: tuple[Function, ...]
    first_arguments: Array
    gathers: Mapping[int, tuple[str, int]]
    """For each call that can fail: its layer, and the length that an index must stay under."""
    constants: Array
    arena_bytes: int
    offsets: Array
    """For each argument, how many bytes into its memory it points."""
    advances: Array
    """For each argument, by how many bytes it moves from one sample to the next."""
    in_constants: list[int]
    """The arguments that point there. So too for the rest, of which two go by port."""
    in_arena: list[int]
    in_inputs: Mapping[str, list[int]]
    in_outputs: Mapping[str, list[int]]


class LoadedImage:
    def __init__(self, image: Image) -> None:
        self._image = image = replace(image, constants=aligned(image.constants))
        self._driver = _Driver(load(image.driver))
        self._make_desk = partial(_Desk, image, list(map(load, image.calls)))
        self._desks = Spares[_Desk]()

    def run(self, inputs: Batch, results: Batch, start: int, turns: int, first: int) -> None:
        """Run it so many times, from sample `start` of batches that are dense and fit it.

        ctypes lets other threads run meanwhile. Messages number the samples from `first`.
        """
        if not turns or not self._image.calls:
            return
        with self._desks.borrow(self._make_desk) as desk:
            desk.aim(inputs, results, start)
            status = self._driver(turns, *desk.tables)
        if status:
            turn, call = divmod(status - 1, len(self._image.calls))
            raise bad_index(first + start + turn, *self._image.gathers[call])


class _Desk:
    """What one thread needs: an arena, and the driver's tables of addresses."""

    def __init__(self, image: Image, functions: list[int]) -> None:
        self._image = image
        self._arena = _make_arena(image.arena_bytes)
        self._starts = image.offsets.copy()
        self._starts[image.in_arena] += self._arena.ctypes.data
        self._starts[image.in_constants] += image.constants.ctypes.data
        self._addresses = np.empty_like(self._starts)
        addresses, advances = self._addresses.ctypes.data, image.advances.ctypes.data
        firsts = addresses + image.first_arguments * self._addresses.itemsize
        self._calls = np.column_stack([functions, firsts])
        count = len(self._starts)
        self.tables = self._calls.ctypes.data, len(functions), addresses, advances, count

    def aim(self, inputs: Batch, results: Batch, sample: int) -> None:
        self._addresses[:] = self._starts
        for ports, batch in ((self._image.in_inputs, inputs), (self._image.in_outputs, results)):
            for port, arguments in ports.items():
                self._addresses[arguments] += batch[port][sample:].ctypes.data


def _make_arena(size: int) -> Array:
    try:
        return aligned_zeros(size)
    except (MemoryError, ValueError):
        raise ModelError(
            f"The model needs {size / 2**30:,.1f} GB of working memory, which is more than there "
            "is. Use smaller inputs."
        ) from None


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
    from requant.backends.llvm.codegen import emit_kernel

    return emit_kernel(name, kernel, isa)


def _emit_driver(name: str) -> str:
    from requant.backends.llvm.routines import emit_driver

    return emit_driver(name)
