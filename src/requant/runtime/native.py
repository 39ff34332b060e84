"""Running a graph of primitives as generated code."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from requant.backends.llvm.buffers import ALIGNMENT, Buffer, BufferView, Space, aligned_zeros
from requant.backends.llvm.codegen import emit_kernel
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.jit import Emit, choose_instruction_set, load_functions
from requant.backends.llvm.kernels import GatherLoop
from requant.backends.llvm.pipeline import make_schedule
from requant.backends.llvm.routines import emit_driver
from requant.backends.llvm.schedule import Schedule
from requant.ir import Array, Batch, Graph, TensorType
from requant.plan.arena import round_up
from requant.plan.batching import batched, gains_by_batching
from requant.runtime.batches import (
    Spares,
    bad_index,
    count_samples,
    deal,
    empty_batch,
    state_record,
    thread_count,
)
from requant.support.errors import ModelError

_BATCH = 6  # the rows of a full tile

_CONSTANTS, _ARENA, _FIRST_PORT = range(3)
"""The driver's bases."""

_Size, _Address = ctypes.c_int64, ctypes.c_void_p
_Tables, _NoBytes = _Address * 6, ctypes.c_char * 0
_Driver = ctypes.CFUNCTYPE(_Size, _Size, _Size, _Address)


class NativeRuntime:
    """Several threads may call it at once. By default it uses the fastest instruction set."""

    def __init__(
        self, graph: Graph, threads: int | None = None, isa: InstructionSet | None = None
    ) -> None:
        self.inputs: Mapping[str, TensorType] = graph.input_types
        self.outputs: Mapping[str, TensorType] = graph.output_types
        self._graph, self._threads = replace(graph, states=()), thread_count(threads)
        self._isa = isa or choose_instruction_set()
        self._single = _Executable(self._graph, self._isa)

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self.inputs)
        inputs = [np.ascontiguousarray(batch[port]) for port in self.inputs]
        results = empty_batch(self.outputs, count)
        ports = list(map(_start_of, (*inputs, *results.values())))
        several = self._batched if count >= _BATCH else None

        def work(share: range) -> None:
            start, stop = share.start, share.stop
            if several:  # Shares start at a multiple of their grain.
                several.run(ports, start // _BATCH, stop // _BATCH, first)
                start = stop - stop % _BATCH
            self._single.run(ports, start, stop, first)

        deal(work, count, self._threads, _BATCH if several else 1)
        return results

    @cached_property
    def _batched(self) -> "_Executable | None":
        """It takes `_BATCH` samples at a time, where that is faster."""
        if not gains_by_batching(self._graph):
            return None
        return _Executable(batched(self._graph, _BATCH), self._isa)


class NativeStepper:
    """Runs a graph with state. Its code updates the states itself, so a stream takes one call."""

    def __init__(
        self, graph: Graph, threads: int | None = None, isa: InstructionSet | None = None
    ) -> None:
        self._signals = graph.signals
        self._outputs = {port: y.type for port, y in graph.public_outputs.items()}
        self._threads = thread_count(threads)
        self._executable = _Executable(graph, isa or choose_instruction_set())

    def run(self, batch: Batch, bounds: Sequence[int], states: Array, first: int) -> Batch:
        """Stream i runs from `bounds[i]` to `bounds[i + 1]`, and updates `states[i]`.

        That is the bytes of a `state_record`. The batch must fit the graph's signals.
        """
        inputs = [np.ascontiguousarray(batch[port]) for port in self._signals]
        results = empty_batch(self._outputs, bounds[-1])
        ports = list(map(_start_of, (*inputs, *results.values())))

        def work(share: range) -> None:
            for i in share:
                self._executable.run(ports, bounds[i], bounds[i + 1], first, states[i])

        deal(work, len(states), self._threads)
        return results


class _Executable:
    """A graph, scheduled and loaded. The arguments of all its calls are numbered in a row."""

    def __init__(self, graph: Graph, isa: InstructionSet) -> None:
        schedule, record = make_schedule(graph, isa), state_record(graph.states, graph.inputs)
        calls = schedule.calls
        driver, self.functions = _load(schedule)
        self._driver = _Driver(driver)
        self._gathers = {
            number: (call.layer, call.kernel.main_loop.axis.length)
            for number, call in enumerate(calls)
            if isinstance(call.kernel.main_loop, GatherLoop)
        }
        self._contexts = Spares[_Context]()
        # The states lie at the end of the arena.
        self.states_start = round_up(schedule.arena.nbytes, ALIGNMENT)
        self.arena_bytes = self.states_start + record.itemsize
        self.first_arguments = np.cumsum([0, *(len(call.arguments) for call in calls[:-1])])

        views = [view for call in calls for view in call.arguments]
        self.constants, starts = _pool_constants(view.buffer for view in views)
        starts |= schedule.arena.offsets
        offsets = {port: field[1] for port, field in record.fields.items()} if record.fields else {}
        states = (view.buffer for view in views if view.buffer.space is Space.STATE)
        starts |= {each: self.states_start + offsets[each.name] for each in states}
        ports = [(Space.INPUT, port) for port in graph.signals]
        ports += [(Space.OUTPUT, port) for port in graph.public_outputs]
        self.port_bases = {port: base for base, port in enumerate(ports, _FIRST_PORT)}
        self.places = np.array([self._place(view, starts) for view in views], np.int64)

    def _place(self, view: BufferView, starts: Mapping[Buffer, int]) -> tuple[int, int, int]:
        """As the driver takes it: a base, an offset, and an advance for each sample."""
        buffer, offset = view.buffer, view.offset * view.layout.element.itemsize
        if buffer not in starts:
            return self.port_bases[buffer.space, buffer.name], offset, buffer.nbytes
        return _CONSTANTS if buffer.space is Space.CONSTANT else _ARENA, starts[buffer] + offset, 0

    def run(
        self, ports: Sequence[int], start: int, stop: int, first: int, state: Array | None = None
    ) -> None:
        """Run it on these samples, given the addresses of dense batches: inputs, then outputs.

        `state` holds the bytes of the graph's states, if it has any, and is brought up to date.
        ctypes lets other threads run meanwhile. Messages number the samples from `first`.
        """
        if start == stop or not self.functions:
            return
        context = self._contexts.take() or _Context(self)
        context.bases[_FIRST_PORT:] = [*ports]
        if state is None:
            status = self._driver(start, stop, context.tables)
        else:
            context.state[...] = state
            status = self._driver(start, stop, context.tables)
            state[...] = context.state
        self._contexts.give_back(context)
        if status:
            sample, call = divmod(status - 1, len(self.functions))
            raise bad_index(first + sample, *self._gathers[call])


class _Context:
    """What one thread needs: an arena, and the driver's tables of addresses."""

    def __init__(self, executable: _Executable) -> None:
        self._arena, places = _make_arena(executable.arena_bytes), executable.places
        self.state = self._arena[executable.states_start :]
        self.bases = (_Address * (_FIRST_PORT + len(executable.port_bases)))()
        self.bases[_CONSTANTS] = _start_of(executable.constants)
        self.bases[_ARENA] = _start_of(self._arena)
        self._arguments = np.zeros(len(places), np.int64)
        firsts = _start_of(self._arguments) + executable.first_arguments * self._arguments.itemsize
        self._calls = np.column_stack([executable.functions, firsts])
        calls = _start_of(self._calls), len(self._calls)
        arguments = _start_of(self._arguments), len(self._arguments)
        self.tables = _Tables(*calls, *arguments, _start_of(places), ctypes.addressof(self.bases))


def _start_of(array: Array) -> int:
    """Its address. `array.ctypes` is slower, but only it serves an array that is read-only."""
    if array.flags.writeable:
        return ctypes.addressof(_NoBytes.from_buffer(array.data))
    return array.ctypes.data


def _load(schedule: Schedule) -> tuple[int, list[int]]:
    """The addresses of the driver, and of each call's kernel."""
    isa, kernels = schedule.isa, dict.fromkeys(call.kernel for call in schedule.calls)
    emitters: dict[str, Emit] = {"driver": emit_driver}
    emitters |= {repr(each): partial(emit_kernel, kernel=each, isa=isa) for each in kernels}
    driver, *addresses = load_functions(emitters, isa, cores=thread_count(None))
    address_of = dict(zip(kernels, addresses, strict=True))
    return driver, [address_of[call.kernel] for call in schedule.calls]


def _pool_constants(buffers: Iterable[Buffer]) -> tuple[Array, dict[Buffer, int]]:
    """The bytes of the constants among them, in the order of use, and where each starts."""
    contents = {each: each.data for each in buffers if each.data is not None}
    pool = aligned_zeros(sum(round_up(data.nbytes, ALIGNMENT) for data in contents.values()))
    starts, end = {}, 0
    for buffer, data in contents.items():
        starts[buffer] = end
        pool[end : end + data.nbytes] = data.reshape(-1).view(np.uint8)
        end += round_up(data.nbytes, ALIGNMENT)
    return pool, starts


def _make_arena(size: int) -> Array:
    try:
        return aligned_zeros(size)
    except (MemoryError, ValueError):
        raise ModelError(
            f"The model needs {size / 2**30:,.1f} GB of working memory, which is more than there "
            "is. Use smaller inputs."
        ) from None
