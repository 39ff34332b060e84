"""Refinement: methods that make a quantized graph more accurate, with no labels and no gradients.

Each changes numbers only: the float weights, the facts that the solver is given, or the codes.
"""

from requant.quantizer.refine.draft import Draft, shared_layers
from requant.quantizer.refine.search import Refined, refine, split_samples

__all__ = ["Draft", "Refined", "refine", "shared_layers", "split_samples"]
