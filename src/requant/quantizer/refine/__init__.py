"""Refinement: methods that make a quantized graph more accurate, with no labels and no gradients.

They change the float weights, the facts that the solver is given, or the codes. One also respells
some operators.
"""

from dataclasses import replace

from requant.data import Samples
from requant.options import Effort
from requant.quantizer.problem import Problem
from requant.quantizer.refine.search import improve
from requant.quantizer.refine.trial import Refined, Trial, shared_layers

__all__ = ["Refined", "Trial", "refine", "shared_layers"]


def refine(problem: Problem, samples: Samples | None, shared: frozenset[str]) -> Refined:
    """The best trial found. The weights of the layers in `shared` stay as they are."""
    minmax = Trial(replace(problem, options=replace(problem.options, effort=Effort.MINMAX)))
    if samples is None or problem.options.effort is Effort.MINMAX or not minmax.has_choices:
        return Refined(minmax)
    return improve(minmax, samples, problem.options, shared)
