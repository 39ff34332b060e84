"""LiteRT as it comes: XNNPACK, and the optimized builtin kernels for what that leaves."""

from dataclasses import replace
from functools import partial

from requant.ir import Node
from requant.lowering.arithmetic import THIS_MACHINE, Arithmetic, Machine
from requant.lowering.arithmetics.litert_optimized import optimized_kernels
from requant.lowering.arithmetics.xnnpack import xnnpack_kernels
from requant.lowering.arithmetics.xnnpack_limits import why_not_xnnpack


def _fallback(builtin: Arithmetic, node: Node, open_batch: bool) -> Arithmetic | None:
    return builtin if why_not_xnnpack(node, open_batch) else None


def _litert(machine: Machine) -> Arithmetic:
    fallback = partial(_fallback, optimized_kernels(machine))
    name = f"litert-{machine.value}"
    return replace(xnnpack_kernels(machine), name=name, fallback=fallback, delegates=True)


LITERT_BY_MACHINE = {machine: _litert(machine) for machine in Machine}

LITERT = replace(LITERT_BY_MACHINE[THIS_MACHINE], name="litert")
"""As it runs on this machine."""
