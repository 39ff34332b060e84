"""LiteRT's reference kernels. The common lowerings follow them, so they need no override."""

from functools import partial

from requant import ops, prims
from requant.ir import DType, Node, Registry
from requant.lowering.arithmetic import THIS_MACHINE, Arithmetic, Fault, Machine
from requant.lowering.linear import SAFE_IN_INT32, rescale_in_fixed_point, sum_ratio
from requant.lowering.movement import overrun_fault
from requant.lowering.pointwise import tabulate_every_code
from requant.lowering.scaling import activate, rescale, to_codes
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding, to_significand


def reference_rescale(machine: Machine, node: Node, sums: Term, reach: float) -> Term:
    """FullyConnected alone multiplies in float64."""
    if not isinstance(node.op, ops.FullyConnected):
        return rescale_in_fixed_point(node, sums, reach)
    ratio, output = sum_ratio(node), node.output
    by = to_significand(ratio)
    if reach * ratio.max() < SAFE_IN_INT32:
        step = prims.Rescale(Rounding.FLOAT64, output.dtype, zero=output.zero_point)
        return rescale(sums, by, step)
    # The kernel converts to int32 before it clamps.
    steps = rescale(sums, by, prims.Rescale(Rounding.FLOAT64, DType.INT32))
    if not machine.saturates:
        steps = steps.unless(steps.equals(DType.INT32.highest), DType.INT32.lowest)
    return to_codes(steps, output)


_faults: Registry[Fault] = Registry()
_faults.register(ops.ResizeBilinear)(overrun_fault)


@_faults.register(ops.DepthwiseConv2D)
def _misread_weights(node: Node) -> str | None:
    if [each.dtype for each in node.inputs[:2]] == [DType.INT16, DType.INT4]:
        return "LiteRT's int16 kernel reads int4 weights as if they were int8"
    return None


LITERT_REFERENCE = Arithmetic(
    "litert-reference",
    partial(reference_rescale, THIS_MACHINE),
    partial(tabulate_every_code, machine=THIS_MACHINE),
    activate,
    faults=_faults,
    machine=THIS_MACHINE,
)
"""As they run on this machine, whose float arithmetic fills their tables."""
