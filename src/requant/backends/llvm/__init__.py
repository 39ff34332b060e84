"""The back end for this machine: vector code for x86-64 and Arm64, through LLVM.

Scheduling makes every choice. `pipeline.make_schedule` drives it:

    convolution, dot, winograd, reductions    the main loop of each anchor
    epilogue                                  the steps that follow it
    tiling, buffers                           register tiles; layouts in memory
    kernel_builder, scheduler                 what those build a kernel and a schedule with
    kernels, schedule                         the result, which is all that code generation sees

Code generation makes none:

    codegen, main_loops, routines             LLVM IR: of kernels, and of what calls them
    register_tile, ir_builder                 what those write it with
    isa                                       all that differs between instruction sets
    jit, cache                                object code, loaded into this process
"""
