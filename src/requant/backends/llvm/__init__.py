"""From a plan's kernels to machine code, through LLVM. Nothing here makes a choice of its own."""
