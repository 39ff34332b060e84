"""C99 for a graph of primitives, with every shape and offset fixed.

source       types, literals, statements and the pool of constants
function     a kernel's C function: its loops, and the addresses of its tensors
elementwise  epilogues, in the narrowest arithmetic that the bounds allow
portable     a plain kernel for any group
cores        what differs between processors
cortex       tuned kernels for the Cortex-M4 and M55
compiler     kernels and memory within the budgets, and what they cost
files        the sources, from the templates
"""
