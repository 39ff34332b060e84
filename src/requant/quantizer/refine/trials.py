"""Drafts made by sequences of methods, and their scores on held-out samples."""

import math
from dataclasses import replace

from requant.data import Samples
from requant.quantizer.domains import measure
from requant.quantizer.refine.draft import Draft, Lesson, Method
from requant.quantizer.refine.judge import Evaluator, Score, without_heads
from requant.support.errors import ModelError

Plan = tuple[Method, ...]

_CHANCE_DB = 1.5
"""A gain on one sample that could well be chance. On more, it falls with their square root."""


class Trials:
    """Plans that start alike share the work."""

    def __init__(self, minmax: Draft, lesson: Lesson, held_out: Samples) -> None:
        graph, threads = minmax.problem.graph, lesson.options.threads
        self._lesson = lesson
        self._operators = len(minmax.integer.nodes)
        logits = without_heads(graph)
        self._evaluator = Evaluator(logits, held_out, threads)
        self.scores_logits = logits.outputs != graph.outputs
        self._scores: dict[Draft, Score] = {}
        self.held_out = len(self._evaluator.samples)
        self.minmax = self._score(minmax)
        self.obstacles: dict[str, ModelError] = {}
        """Why methods could not be applied, by name."""
        # Ranges that had seen the held-out samples would hide what clipping costs.
        statistics = measure(minmax.problem, lesson.samples, histograms=True)
        self._start = Draft(replace(minmax.problem, statistics=statistics))
        self._drafts: dict[tuple[Draft, Method], Draft] = {}

    def draft(self, plan: Plan) -> Draft:
        draft = self._start
        for method in plan:
            if (draft, method) not in self._drafts:
                self._drafts[draft, method] = self._apply(method, draft) or draft
            draft = self._drafts[draft, method]
        return draft

    def score(self, plan: Plan) -> Score:
        return self._score(self.draft(plan))

    def effective(self, plan: Plan) -> Plan:
        """Without the methods that changed nothing."""
        drafts = [self.draft(plan[:length]) for length in range(len(plan) + 1)]
        return tuple(each for i, each in enumerate(plan) if drafts[i + 1] is not drafts[i])

    def beats_minmax(self, plan: Plan) -> bool:
        score = self.score(plan)
        if not self.effective(plan):
            return False
        margin = _CHANCE_DB / math.sqrt(self.held_out)
        return score.merit > self.minmax.merit + margin and score.worst_db >= self.minmax.worst_db

    def _apply(self, method: Method, before: Draft) -> Draft | None:
        try:
            draft = method.apply(before, self._lesson)
            # Another range could call for a requantize or a clamp, and so cost time on the device.
            if draft is None or len(draft.integer.nodes) > self._operators:
                return None
            self._score(draft)
        except ModelError as error:
            self.obstacles[method.name] = error
            return None
        return draft

    def _score(self, draft: Draft) -> Score:
        if draft not in self._scores:
            self._scores[draft] = self._evaluator.score(draft.runtime(without_heads(draft.integer)))
        return self._scores[draft]
