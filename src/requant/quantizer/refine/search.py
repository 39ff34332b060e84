"""Trying the methods, and keeping those that help on samples which they never saw."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

from requant.data import Samples
from requant.ir import DType, Graph
from requant.options import QuantizeOptions
from requant.quantizer.costs import work
from requant.quantizer.held_out import FEWEST_TO_SPLIT, split_samples
from requant.quantizer.refine.equalization import equalize, equalize_through_gates
from requant.quantizer.refine.fitting import fit_layers
from requant.quantizer.refine.observations import Observations
from requant.quantizer.refine.ranges import (
    calibrated,
    choose_ranges,
    clip_weights,
    saturate_states,
    with_headroom,
)
from requant.quantizer.refine.smoothing import smooth
from requant.quantizer.refine.trial import (
    NOTHING,
    Evaluator,
    Refined,
    Refinement,
    RefinementContext,
    Score,
    Trial,
    without_heads,
)
from requant.support.errors import ModelError

Plan = tuple[Refinement, ...]

_CHANCE_DB = 1.5
"""A gain on one sample that could well be chance. On more, it falls with their square root."""

_DOUBT_DB = 0.25
"""A method that seems to cost the result less is kept, so that later ones need not run twice."""

_PRICE_DB, _LEAST_PRICE_DB = 6.0, 1.0
"""What added operators must gain: a bit's worth for each doubling of the work, and this more."""
_POOR_DB = 20.0
_DARING = 2.5
"""Samples count for so much more in a poor model, which has more to gain than to lose, and with
16-bit activations, which have room to spare and no noise to fit."""


class TrialCache:
    """Plans that start alike share the work."""

    def __init__(self, minmax: Trial, context: RefinementContext, held_out: Samples) -> None:
        graph, threads = minmax.problem.graph, context.options.threads
        self._plain = minmax.integer
        logits = without_heads(graph)
        self._evaluator = Evaluator(logits, held_out, threads)
        self.scores_logits = logits.outputs != graph.outputs
        self._scores: dict[Trial, Score] = {}
        self.held_out = len(self._evaluator.samples)
        self.chance = _CHANCE_DB / math.sqrt(self.held_out)
        self.obstacles: dict[str, ModelError] = {}
        """Why methods could not be applied, by name."""
        # Ranges that had seen the held-out samples would hide what clipping costs.
        self._start = calibrated(minmax.problem.without_held_out(), context.seen)
        # A stretch of a stream has extremes of its own, and whatever had seen them would win.
        self.minmax = self._score(self._start if graph.states else minmax)
        self.is_poor = self.minmax.worst_db < _POOR_DB
        dares = self.is_poor or context.options.activations is DType.INT16
        self._context = replace(context, daring=_DARING) if dares else context
        self._trials: dict[tuple[Trial, Refinement], Trial] = {}

    def trial(self, plan: Plan) -> Trial:
        trial = self._start
        for method in plan:
            if (trial, method) not in self._trials:
                self._trials[trial, method] = self._apply(method, trial) or trial
            trial = self._trials[trial, method]
        return trial

    def score(self, plan: Plan) -> Score:
        return self._score(self.trial(plan))

    def effective(self, plan: Plan) -> Plan:
        """Without the methods that changed nothing."""
        trials = [self.trial(plan[:length]) for length in range(len(plan) + 1)]
        return tuple(each for i, each in enumerate(plan) if trials[i + 1] is not trials[i])

    def merit(self, plan: Plan) -> float:
        """Its score, less the price of any operators that it adds."""
        graph = self.trial(plan).integer
        if len(graph.nodes) <= len(self._plain.nodes):
            return self.score(plan).merit
        doublings = math.log2(_work(graph) / _work(self._plain))
        return self.score(plan).merit - _LEAST_PRICE_DB - _PRICE_DB * max(doublings, 0)

    def beats_minmax(self, plan: Plan) -> bool:
        if not self.effective(plan) or self.score(plan).worst_db < self.minmax.worst_db:
            return False
        return self.merit(plan) > self.minmax.merit + self.chance

    def _apply(self, method: Refinement, before: Trial) -> Trial | None:
        try:
            if trial := method.apply(before, self._context):
                self._score(trial)
        except ModelError as error:
            self.obstacles[method.name] = error
            return None
        return trial

    def _score(self, trial: Trial) -> Score:
        if trial not in self._scores:
            self._scores[trial] = self._evaluator.score(trial.runtime(without_heads(trial.integer)))
        return self._scores[trial]


@dataclass(frozen=True)
class SearchStage:
    method: Refinement
    fallback: Refinement = NOTHING
    """What takes the method's place where it does not help."""
    restructuring: Refinement = NOTHING
    """A form of the method that adds operators. Only a poor model is worth them."""
    is_needed: Callable[[Trial], bool] = lambda trial: False
    """Whether a trial takes the method whatever the held-out samples say."""


STAGES = (
    SearchStage(Refinement("smoothing", smooth)),
    SearchStage(
        Refinement("equalization", equalize),
        restructuring=Refinement("equalization through gates", equalize_through_gates),
    ),
    # Headroom is insurance against rare samples, which a few held-out ones cannot price.
    SearchStage(
        Refinement("activation ranges", choose_ranges),
        fallback=Refinement("headroom", partial(choose_ranges, only_ports=True)),
        is_needed=attrgetter("is_filled"),
    ),
    SearchStage(Refinement("state saturation", saturate_states)),
    SearchStage(Refinement("weight ranges", clip_weights)),
    SearchStage(Refinement("layer fitting", fit_layers)),
)


def improve(
    minmax: Trial, samples: Samples, options: QuantizeOptions, shared: frozenset[str]
) -> Refined:
    """The best trial found, which may be `minmax` itself, with headroom in its wide tensors."""
    fitting, held_out = split_samples(samples)
    seen = Observations(fitting)
    minmax = with_headroom(minmax, seen, Observations(held_out))

    def unrefined(why: str) -> Refined:
        return Refined(minmax, (f"Fell back to minmax: {why}",))

    if (count := len(samples)) < FEWEST_TO_SPLIT:
        return unrefined(
            f"with {count}, there are too few samples to tell whether refinement helps. "
            f"It takes {FEWEST_TO_SPLIT}, and 100 or more are best."
        )
    try:
        cache = TrialCache(minmax, RefinementContext(seen, options, shared), held_out)
    except ModelError as error:
        return unrefined(f"refinement cannot be scored, as {_first_line(error)}")
    best = _search(cache)
    if not cache.beats_minmax(best):
        return unrefined(f"refinement was not clearly better on {cache.held_out} held-out samples.")
    return Refined(cache.trial(best), tuple(_account(cache, best)))


def _search(cache: TrialCache) -> Plan:
    """A plan holds one method for each stage. Of equal plans, the first wins."""
    everything = _everything(cache)

    def stage_by_stage(fallbacks: Sequence[Refinement], doubt: float = 0.0) -> Plan:
        plan = Plan()
        for stage, fallback in zip(STAGES, fallbacks, strict=True):
            # A loss weighs more once the later methods have removed the other noise.
            share = min(cache.score(everything).noise / cache.score(plan).noise, 1)
            method = _choose(cache, plan, stage, 0.0 if stage is STAGES[-1] else share * doubt)
            plan = (*plan, method or fallback)
        return plan

    # Errors that fitting removes can hide what an earlier method gains, so all are tried together.
    chosen = stage_by_stage([stage.fallback for stage in STAGES], _DOUBT_DB)
    # The methods usually help, so leaving some out must gain more than chance would.
    handicaps = {chosen: cache.chance, everything: 0.0}
    best = max(handicaps, key=lambda p: (cache.beats_minmax(p), cache.merit(p) - handicaps[p]))
    return best if cache.beats_minmax(best) else stage_by_stage([NOTHING] * len(STAGES))


def _choose(cache: TrialCache, plan: Plan, stage: SearchStage, doubt: float) -> Refinement | None:
    """The stage's best method, if it helps. The plain one has the benefit of the `doubt`."""
    if stage.is_needed(cache.trial(plan)):
        return stage.method
    best, least = None, cache.merit(plan) - doubt
    bold = (*plan, stage.restructuring)
    if cache.is_poor and cache.merit(bold) > cache.merit(plan):
        best, least = stage.restructuring, cache.merit(bold)
        if cache.score(bold).worst_db < _POOR_DB:
            return best  # Even this is not enough, so less will not do.
    return stage.method if cache.merit((*plan, stage.method)) > least else best


def _everything(cache: TrialCache) -> Plan:
    """For each stage, its boldest method that changes something."""
    plan = Plan()
    for stage in STAGES:
        bold = (*plan, stage.restructuring)
        changes = cache.is_poor and cache.trial(bold) is not cache.trial(plan)
        plan = bold if changes else (*plan, stage.method)
    return plan


def _account(cache: TrialCache, chosen: Plan) -> Iterator[str]:
    plan = cache.effective(chosen)
    kept = {method.name for method in plan}
    dropped = [each.name for each in cache.effective(_everything(cache)) if each.name not in kept]
    subject = "the SQNR of the logits" if cache.scores_logits else "the SQNR"
    rest = f" Did not help: {', '.join(dropped)}." if dropped else ""
    yield (
        f"Refinement took {subject} on {cache.held_out} held-out samples from "
        f"{cache.minmax.worst_db:.1f} dB with minmax to {cache.score(plan).worst_db:.1f} dB. "
        f"Kept: {'; '.join(_gains(cache, plan))}.{rest}"
    )
    for name, error in cache.obstacles.items():
        yield f"Refinement went without {name}, as {_first_line(error)}"


def _gains(cache: TrialCache, plan: Plan) -> Iterator[str]:
    """What each method added. One that pays off only with later ones is listed with them."""
    before, names = cache.minmax.worst_db, []
    for count, method in enumerate(plan, 1):
        names.append(method.name)
        after = cache.score(plan[:count]).worst_db
        if round(after - before, 1) > 0 or count == len(plan):
            listed = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
            yield f"{listed} {after - before:+.1f} dB"
            before, names = after, []


def _work(graph: Graph) -> int:
    return max(sum(map(work, graph.nodes)), 1)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
