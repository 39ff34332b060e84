"""What any back end needs to know of a graph of primitives. Nothing here knows a machine.

    canonical   rewrites that leave fewer cases for the rest
    tabulation  calculations on 8-bit codes become tables, and additions weighted sums
    pruning     channels that provably make no difference
    batching    several samples as one
    fusion      which primitives share a kernel: an anchor, and its epilogue
    views       data movement as a change of strides
    arena       liveness, and an offset for each buffer
    cascades    kernels that take turns by rows, through line buffers
    memory      which kernels cascade, and which results overwrite an operand
    planner     all of these in order

A back end that holds tensors as they are takes `make_plan(simplify(graph))`. One that has layouts
and scratch buffers of its own fuses the simplified graph, and gives those buffers to `allocate`.
"""

from requant.plan.planner import make_plan, simplify

__all__ = ["make_plan", "simplify"]
