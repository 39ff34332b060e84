"""Trying the methods, and keeping those that help on samples which they never saw."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from requant.errors import ModelError
from requant.formats.samples import Samples
from requant.quantize.options import Effort
from requant.quantize.problem import Problem
from requant.quantize.refine.draft import Draft, Lesson, Method
from requant.quantize.refine.equalization import equalize
from requant.quantize.refine.ranges import choose_ranges
from requant.quantize.refine.sweep import fit_layers
from requant.quantize.refine.trials import Plan, Trials
from requant.quantize.refine.weight_ranges import clip_weights

METHODS = (
    Method("equalization", equalize),
    Method("activation ranges", choose_ranges),
    Method("weight ranges", clip_weights),
    Method("weight and bias fitting", fit_layers),
)
"""In the order in which they apply."""

VARIANTS = (
    Method("equalization", partial(equalize, daring=0.5)),
    Method("equalization", partial(equalize, daring=1.25)),
    Method("activation ranges", partial(choose_ranges, caution=0.3)),
    Method("activation ranges", partial(choose_ranges, caution=3)),
    Method("weight and bias fitting", partial(fit_layers, thoroughness=4)),
)
"""What the greatest effort also tries, each in place of the method of its name."""

_FEWEST_SAMPLES = 8
_MOST_HELD_OUT = 64


@dataclass(frozen=True)
class Refined:
    draft: Draft
    notes: tuple[str, ...] = ()
    """What was kept and what it gained, for the user."""


def refine(problem: Problem, samples: Samples | None, shared: frozenset[str]) -> Refined:
    """The best draft found. The weights of the layers in `shared` stay as they are."""
    minmax = Draft(replace(problem, options=replace(problem.options, effort=Effort.MINMAX)))

    def unrefined(why: str) -> Refined:
        return Refined(minmax, (f"Fell back to minmax: {why}",))

    if samples is None or problem.options.effort is Effort.MINMAX or not minmax.is_open:
        return Refined(minmax)
    if len(samples) < _FEWEST_SAMPLES:
        return unrefined(
            f"with {len(samples)}, there are too few samples to tell whether refinement helps. "
            f"It takes {_FEWEST_SAMPLES}, and 100 or more are best."
        )
    fitting, held_out = split_samples(samples)
    try:
        trials = Trials(minmax, Lesson(fitting, problem.options, shared), held_out)
    except ModelError as error:
        return unrefined(f"refinement cannot be judged, as {_first_line(error)}")
    best = _search(trials, thorough=problem.options.effort is Effort.MAX)
    if not trials.beats_minmax(best):
        return unrefined(f"refinement did no better on {trials.held_out} held-out samples.")
    return Refined(trials.draft(best), tuple(_account(trials, best)))


def split_samples(samples: Samples) -> tuple[Samples, Samples]:
    """Those to fit on, and those to hold out: a seeded choice, as files are often sorted."""
    order = np.random.default_rng(0).permutation(len(samples))
    held_out, fitting = np.split(order, [min(len(order) // 4, _MOST_HELD_OUT)])
    return samples.take(sorted(fitting.tolist())), samples.take(sorted(held_out.tolist()))


def _search(trials: Trials, *, thorough: bool) -> Plan:
    def better(*plans: Plan) -> Plan:
        return max(plans, key=lambda plan: (trials.beats_minmax(plan), trials.score(plan).merit))

    best = Plan()
    for method in METHODS:
        best = max(best, (*best, method), key=lambda plan: trials.score(plan).merit)
    # Errors that fitting removes can hide what an earlier method gains, so all are heard again.
    best = better(best, trials.effective(METHODS))
    if thorough:
        for method in METHODS:
            rivals = [method, *(each for each in VARIANTS if each.name == method.name), None]
            best = better(best, *(_exchanged(best, method.name, rival) for rival in rivals))
    return trials.effective(best)


def _exchanged(plan: Plan, name: str, rival: Method | None) -> Plan:
    by_name: dict[str, Method | None] = {method.name: method for method in plan}
    by_name[name] = rival
    return tuple(filter(None, (by_name.get(method.name) for method in METHODS)))


def _account(trials: Trials, plan: Plan) -> Iterator[str]:
    figures = [trials.minmax.worst_db]
    figures += [trials.score(plan[: count + 1]).worst_db for count in range(len(plan))]
    gains = [f"{each.name} {gain:+.1f}" for each, gain in zip(plan, np.diff(figures), strict=True)]
    kept = {method.name for method in plan}
    dropped = [each.name for each in trials.effective(METHODS) if each.name not in kept]
    yield (
        f"Refinement took the SQNR{' of the logits' * trials.judges_logits} on {trials.held_out} "
        f"held-out samples from {figures[0]:.1f} dB with minmax to {figures[-1]:.1f} dB. "
        f"Kept: {', '.join(gains)} dB." + f" Did not help: {', '.join(dropped)}." * bool(dropped)
    )
    for name, error in trials.obstacles.items():
        yield f"Refinement went without {name}, as {_first_line(error)}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
