"""Running a graph of primitives as generated code."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from requant.backends.llvm.buffers import ALIGNMENT, Buffer, Space, aligned_zeros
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

_Uses = dict[str, list[tuple[int, int]]]
"""For each port, the arguments that point into it, and by how many bytes."""

_Size, _Address = ctypes.c_int64, ctypes.c_void_p
_Driver = ctypes.CFUNCTYPE(_Size, _Size, _Address, _Size, _Address, _Address, _Size)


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
        inputs = {port: np.ascontiguousarray(batch[port]) for port in self.inputs}
        results = empty_batch(self.outputs, count)
        if count == 1:  # as for each step of a stream, where every microsecond shows
            self._single.run(inputs, results, 0, 1, first)
            return results
        several = self._batched if count >= _BATCH else None

        def work(share: range) -> None:
            if several:
                turns = len(share) // _BATCH
                several.run(inputs, results, share.start, turns, first)
                share = share[turns * _BATCH :]
            self._single.run(inputs, results, share.start, len(share), first)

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
        inputs = {port: np.ascontiguousarray(batch[port]) for port in self._signals}
        results = empty_batch(self._outputs, bounds[-1])

        def work(share: range) -> None:
            for i in share:
                start, steps = bounds[i], bounds[i + 1] - bounds[i]
                self._executable.run(inputs, results, start, steps, first, states[i])

        deal(work, len(states), min(self._threads, len(states)))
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
        self._constants, places = _pool_constants(view.buffer for view in views)
        places |= schedule.arena.offsets
        offsets = {port: field[1] for port, field in record.fields.items()} if record.fields else {}
        states = (view.buffer for view in views if view.buffer.space is Space.STATE)
        places |= {each: self.states_start + offsets[each.name] for each in states}
        # For each argument: a constant's address, or else how far into its arena or port it
        # points; and by how many bytes that moves from one sample to the next.
        self.starts, self.advances = np.zeros((2, len(views)), np.int64)
        self.in_arena: list[int] = []
        self._in_inputs: _Uses = defaultdict(list)
        self._in_outputs: _Uses = defaultdict(list)
        for i, view in enumerate(views):
            buffer = view.buffer
            self.starts[i] = places.get(buffer, 0) + view.offset * view.layout.element.itemsize
            if buffer.space in (Space.ARENA, Space.STATE):
                self.in_arena.append(i)
            elif buffer.space is not Space.CONSTANT:
                self.advances[i] = buffer.nbytes
                uses = self._in_inputs if buffer.space is Space.INPUT else self._in_outputs
                uses[buffer.name].append((i, int(self.starts[i])))

    def run(
        self,
        inputs: Batch,
        results: Batch,
        start: int,
        turns: int,
        first: int,
        state: Array | None = None,
    ) -> None:
        """Run it so many times, from sample `start` of batches that are dense and fit it.

        `state` holds the bytes of the graph's states, if it has any, and is brought up to date.
        ctypes lets other threads run meanwhile. Messages number the samples from `first`.
        """
        if not turns or not self.functions:
            return
        context = self._contexts.take() or _Context(self)
        for ports, arrays in ((self._in_inputs, inputs), (self._in_outputs, results)):
            for port, uses in ports.items():
                address = arrays[port][start:].ctypes.data
                for argument, offset in uses:
                    context.addresses[argument] = address + offset
        if state is None:
            status = self._driver(turns, *context.tables)
        else:
            context.state[:] = state
            status = self._driver(turns, *context.tables)
            state[:] = context.state
        self._contexts.give_back(context)
        if status:
            turn, call = divmod(status - 1, len(self.functions))
            raise bad_index(first + start + turn, *self._gathers[call])


class _Context:
    """What one thread needs: an arena, and the driver's tables of addresses."""

    def __init__(self, executable: _Executable) -> None:
        self._arena = _make_arena(executable.arena_bytes)
        self.state = self._arena[executable.states_start :]
        self.addresses = executable.starts.copy()
        self.addresses[executable.in_arena] += self._arena.ctypes.data
        addresses, advances = self.addresses.ctypes.data, executable.advances.ctypes.data
        firsts = addresses + executable.first_arguments * self.addresses.itemsize
        self._calls = np.column_stack([executable.functions, firsts])
        count = len(self.addresses)
        self.tables = self._calls.ctypes.data, len(self._calls), addresses, advances, count


def _load(schedule: Schedule) -> tuple[int, list[int]]:
    """The addresses of the driver, and of each call's kernel."""
    isa, kernels = schedule.isa, dict.fromkeys(call.kernel for call in schedule.calls)
    emitters: dict[str, Emit] = {"driver": emit_driver}
    emitters |= {repr(each): partial(emit_kernel, kernel=each, isa=isa) for each in kernels}
    driver, *addresses = load_functions(emitters, isa, cores=thread_count(None))
    address_of = dict(zip(kernels, addresses, strict=True))
    return driver, [address_of[call.kernel] for call in schedule.calls]


def _pool_constants(buffers: Iterable[Buffer]) -> tuple[Array, dict[Buffer, int]]:
    """The bytes of the constants among them, in the order of use, and the address of each."""
    contents = {each: each.data for each in buffers if each.data is not None}
    pool = aligned_zeros(sum(round_up(data.nbytes, ALIGNMENT) for data in contents.values()))
    addresses, end = {}, 0
    for buffer, data in contents.items():
        addresses[buffer] = pool.ctypes.data + end
        pool[end : end + data.nbytes] = data.reshape(-1).view(np.uint8)
        end += round_up(data.nbytes, ALIGNMENT)
    return pool, addresses


def _make_arena(size: int) -> Array:
    try:
        return aligned_zeros(size)
    except (MemoryError, ValueError):
        raise ModelError(
            f"The model needs {size / 2**30:,.1f} GB of working memory, which is more than there "
            "is. Use smaller inputs."
        ) from None
