"""Kernels for int8 layers on Arm's Cortex-M. C walks the picture, and assembly multiplies.

assembly  routines in Thumb-2, which count their own cycles
strips    the padded rows that a window slides along
dsp       convolutions for the DSP extension
helium    convolutions for Helium
lanes     epilogues in Helium's vectors
pooling   pools for both
"""

from requant.backends.c.cortex.dsp import CORTEX_M4
from requant.backends.c.cortex.helium import CORTEX_M55

__all__ = ["CORTEX_M4", "CORTEX_M55"]
