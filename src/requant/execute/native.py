"""The native engine: a plan's kernels, called in turn by native code for a run of samples."""

import ctypes
import math
from functools import partial

import numpy as np

from requant.errors import ModelError
from requant.execute.batches import (
    Spares,
    bad_index,
    count_samples,
    empty_batch,
    spread,
    thread_count,
)
from requant.execute.codegen import machine
from requant.execute.codegen.driver import emit_driver
from requant.execute.codegen.kernel import emit_kernel
from requant.execute.isa import InstructionSet, choose_instruction_set
from requant.execute.plan import Plan, make_plan
from requant.execute.plan.kernels import Pick
from requant.execute.plan.views import Space, aligned_bytes
from requant.ir import Array, Batch, Graph

_Size, _Address = ctypes.c_int64, ctypes.c_void_p
_Driver = ctypes.CFUNCTYPE(_Size, _Size, _Address, _Size, _Address, _Address, _Size)

Ports = dict[tuple[Space, str], Array]


class NativeRunner:
    """Runs a graph of primitives. ctypes releases the interpreter's lock meanwhile."""

    def __init__(
        self, graph: Graph, threads: int | None = None, isa: InstructionSet | None = None
    ) -> None:
        self._graph = graph
        self._threads = thread_count(threads)
        self.plan = make_plan(graph, isa or choose_instruction_set())
        isa = self.plan.isa
        functions = {
            kernel: machine.load(repr(kernel), partial(emit_kernel, kernel=kernel, isa=isa), isa)
            for kernel in dict.fromkeys(call.kernel for call in self.plan.calls)
        }
        self._driver = _Driver(machine.load("driver", emit_driver, isa))
        in_order = [functions[call.kernel] for call in self.plan.calls]
        self._frames = Spares(partial(_Frame, self.plan, in_order))

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self._graph.inputs)
        results = empty_batch(self._graph.outputs, count)
        ports = {(Space.OUTPUT, port): array for port, array in results.items()}
        for port in self._graph.inputs:
            ports[Space.INPUT, port] = np.ascontiguousarray(batch[port])
        if count and self.plan.calls:
            spread(partial(self._work, ports, first), count, self._threads)
        return results

    def _work(self, ports: Ports, first: int, share: range) -> None:
        with self._frames.borrow() as frame:
            status = self._driver(len(share), *frame.aim(ports, share.start))
        if status:
            sample, number = divmod(status - 1, len(self.plan.calls))
            call = self.plan.calls[number]
            assert isinstance(call.kernel.core, Pick)
            raise bad_index(first + share.start + sample, call.layer, call.kernel.core.axis.length)


class _Frame:
    """What one thread needs: an arena, and the driver's tables of addresses into it."""

    def __init__(self, plan: Plan, functions: list[int]) -> None:
        self._arena = make_arena(plan)
        views = [view for call in plan.calls for view in call.arguments]
        self._starts = np.array([view.offset * view.layout.element.itemsize for view in views])
        self._advances = np.zeros_like(self._starts)
        self._users: dict[tuple[Space, str], list[int]] = {}
        for i, buffer in enumerate(view.buffer for view in views):
            if buffer.space is Space.ARENA:
                self._starts[i] += self._arena.ctypes.data + plan.offsets[buffer]
            elif buffer.data is not None:
                self._starts[i] += buffer.data.ctypes.data
            else:
                self._advances[i] = buffer.nbytes
                self._users.setdefault((buffer.space, buffer.name), []).append(i)
        self._addresses = np.empty_like(self._starts)
        firsts = np.cumsum([0, *(len(call.arguments) for call in plan.calls[:-1])])
        lists = self._addresses.ctypes.data + firsts * self._addresses.itemsize
        self._calls = np.column_stack([functions, lists])

    def aim(self, ports: Ports, sample: int) -> tuple[int, ...]:
        """The driver's arguments, but for the first, to start at `sample` of `ports`."""
        self._addresses[:] = self._starts + sample * self._advances
        for port, users in self._users.items():
            self._addresses[users] += ports[port].ctypes.data
        tables = self._addresses.ctypes.data, self._advances.ctypes.data, len(self._addresses)
        return self._calls.ctypes.data, len(self._calls), *tables


def make_arena(plan: Plan) -> Array:
    """Working memory, with the frames filled."""
    try:
        arena = aligned_bytes(plan.arena_bytes)
    except (MemoryError, ValueError):
        raise ModelError(
            f"The model needs {plan.arena_bytes / 2**30:,.1f} GB of working memory, which is more "
            "than there is. Use smaller inputs."
        ) from None
    for buffer, offset in plan.offsets.items():
        if buffer.layout.is_framed and buffer.layout.fill:
            size = math.prod(buffer.framed_shape)
            np.frombuffer(arena, buffer.layout.element, size, offset).fill(buffer.layout.fill)
    return arena
