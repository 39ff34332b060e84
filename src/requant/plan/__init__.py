"""From primitives to a plan: fused kernels, their layouts and tiles, and a place for each buffer.

    canonical   rewrites that leave fewer cases for the rest
    tabulation  long calculations on one 8-bit code become tables
    weighted_sums
                an 8-bit addition becomes one weighted sum
    pruning     channels that provably make no difference
    fusion      which primitives share a kernel
    products, winograd, depthwise, folds, movement, elementwise, rescaling
                what each kernel computes, drafted in a `KernelBuilder` over the views of a `Scheduler`
    allocation  where each buffer lies
    verifier    that no kernel reaches outside its buffers

`kernels` and `program` are the result, which is all that code generation sees.
"""

from requant.plan.planner import make_schedule
from requant.plan.printer import format_schedule
from requant.plan.program import Schedule

__all__ = ["Schedule", "format_schedule", "make_schedule"]
