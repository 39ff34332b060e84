"""Trials made by sequences of methods, and their scores on held-out samples."""

import math
from dataclasses import replace

from requant.data import Samples
from requant.quantizer.domains import measure
from requant.quantizer.refine.draft import Refinement, RefinementContext, Trial
from requant.quantizer.refine.judge import Evaluator, Score, without_heads
from requant.support.errors import ModelError

Plan = tuple[Refinement, ...]

_CHANCE_DB = 1.5
"""A gain on one sample that could well be chance. On more, it falls with their square root."""


class TrialCache:
    """Plans that start alike share the work."""

    def __init__(self, minmax: Trial, context: RefinementContext, held_out: Samples) -> None:
        graph, threads = minmax.problem.graph, context.options.threads
        self._context = context
        self._operators = len(minmax.integer.nodes)
        logits = without_heads(graph)
        self._evaluator = Evaluator(logits, held_out, threads)
        self.scores_logits = logits.outputs != graph.outputs
        self._scores: dict[Trial, Score] = {}
        self.held_out = len(self._evaluator.samples)
        self.minmax = self._score(minmax)
        self.obstacles: dict[str, ModelError] = {}
        """Why methods could not be applied, by name."""
        # Ranges that had seen the held-out samples would hide what clipping costs.
        statistics = measure(minmax.problem, context.samples, histograms=True)
        self._start = Trial(replace(minmax.problem, statistics=statistics))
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

    def beats_minmax(self, plan: Plan) -> bool:
        score = self.score(plan)
        if not self.effective(plan):
            return False
        margin = _CHANCE_DB / math.sqrt(self.held_out)
        return score.merit > self.minmax.merit + margin and score.worst_db >= self.minmax.worst_db

    def _apply(self, method: Refinement, before: Trial) -> Trial | None:
        try:
            trial = method.apply(before, self._context)
            # Another range could call for a requantize or a clamp, and so cost time on the device.
            if trial is None or len(trial.integer.nodes) > self._operators:
                return None
            self._score(trial)
        except ModelError as error:
            self.obstacles[method.name] = error
            return None
        return trial

    def _score(self, trial: Trial) -> Score:
        if trial not in self._scores:
            self._scores[trial] = self._evaluator.score(trial.runtime(without_heads(trial.integer)))
        return self._scores[trial]
