"""Tuned kernels for Arm's Cortex-M. C walks the picture, and assembly multiplies.

assembly      routines in Thumb-2, which count their own cycles
strips        the padded rows that a window slides along
dsp           convolutions for the DSP extension
requantizing  their epilogues
helium        convolutions for Helium
lanes         their epilogues, and elementwise kernels
pooling       pools for both
"""

from requant.backends.c.cortex.dsp import CORTEX_M4
from requant.backends.c.cortex.helium import CORTEX_M55

__all__ = ["CORTEX_M4", "CORTEX_M55"]
