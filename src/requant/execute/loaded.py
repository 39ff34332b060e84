"""A plan with its code loaded. One native call runs it on any number of samples."""

import ctypes
from functools import partial

import numpy as np

from requant.errors import ModelError
from requant.execute.batches import Spares, bad_index
from requant.execute.codegen import machine
from requant.execute.isa import InstructionSet
from requant.execute.plan import Plan
from requant.execute.plan.kernels import Kernel, Pick
from requant.execute.plan.views import Space, aligned_bytes
from requant.ir import Array, Batch

_Size, _Address = ctypes.c_int64, ctypes.c_void_p
_Driver = ctypes.CFUNCTYPE(_Size, _Size, _Address, _Size, _Address, _Address, _Size)


class LoadedPlan:
    def __init__(self, plan: Plan) -> None:
        self._plan, isa = plan, plan.isa
        functions = {
            kernel: machine.load(repr(kernel), partial(_emit_kernel, kernel, isa), isa)
            for kernel in dict.fromkeys(call.kernel for call in plan.calls)
        }
        self._driver = _Driver(machine.load("driver", _emit_driver, isa))
        self._desks = Spares(partial(_Desk, plan, [functions[call.kernel] for call in plan.calls]))

    def run(self, inputs: Batch, results: Batch, start: int, turns: int, first: int) -> None:
        """Run the plan so many times, from sample `start` of batches that are dense and fit it.

        ctypes lets other threads run meanwhile. Messages number the samples from `first`.
        """
        calls = self._plan.calls
        if not turns or not calls:
            return
        with self._desks.borrow() as desk:
            desk.aim({Space.INPUT: inputs, Space.OUTPUT: results}, start)
            status = self._driver(turns, *desk.tables)
        if status:
            turn, number = divmod(status - 1, len(calls))
            core = calls[number].kernel.core
            assert isinstance(core, Pick)
            raise bad_index(first + start + turn, calls[number].layer, core.axis.length)


# The emitters take longer to import than cached code takes to load, so they wait for a miss.


def _emit_kernel(kernel: Kernel, isa: InstructionSet, name: str) -> str:
    from requant.execute.codegen.kernel import emit_kernel

    return emit_kernel(name, kernel, isa)


def _emit_driver(name: str) -> str:
    from requant.execute.codegen.driver import emit_driver

    return emit_driver(name)


class _Desk:
    """What one thread needs: an arena, and the driver's tables of addresses."""

    def __init__(self, plan: Plan, functions: list[int]) -> None:
        self._arena = _make_arena(plan)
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
        addresses, advances = self._addresses.ctypes.data, self._advances.ctypes.data
        firsts = np.cumsum([0, *(len(call.arguments) for call in plan.calls[:-1])])
        self._calls = np.column_stack([functions, addresses + firsts * self._addresses.itemsize])
        self.tables = self._calls.ctypes.data, len(functions), addresses, advances, len(views)

    def aim(self, batches: dict[Space, Batch], sample: int) -> None:
        self._addresses[:] = self._starts
        for (space, port), users in self._users.items():
            self._addresses[users] += batches[space][port][sample:].ctypes.data


def _make_arena(plan: Plan) -> Array:
    try:
        return aligned_bytes(plan.arena_bytes)
    except (MemoryError, ValueError):
        raise ModelError(
            f"The model needs {plan.arena_bytes / 2**30:,.1f} GB of working memory, which is more "
            "than there is. Use smaller inputs."
        ) from None
