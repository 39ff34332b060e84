"""The objects that a model finds in one picture."""

from dataclasses import dataclass

import numpy as np

from requant.ir import Array

_FAINTEST, _SAME_OBJECT, _MOST = 0.001, 0.65, 100
"""Suppression as YOLO's authors have it when they measure mAP, down to the 100 that COCO counts."""
_MATCHING = 0.5


@dataclass(frozen=True, eq=False)
class Boxes:
    corners: Array
    """A row of left, top, right and bottom for each, in the pixels of the model's input."""
    scores: Array
    classes: Array

    @staticmethod
    def of_candidates(corners: Array, scores: Array) -> "Boxes":
        """From a score for each box and class, by non-maximum suppression within each class."""
        rest = Boxes(corners, scores.max(axis=1), scores.argmax(axis=1)).above(_FAINTEST)
        is_open, kept = np.ones(len(rest), bool), list[int]()
        while is_open.any() and len(kept) < _MOST:
            kept.append(best := int(is_open.argmax()))
            is_open &= rest.overlaps(rest, best) <= _SAME_OBJECT
            is_open[best] = False
        return rest._taken(np.array(kept, int))

    def __len__(self) -> int:
        return len(self.scores)

    def _taken(self, indices: Array) -> "Boxes":
        return Boxes(self.corners[indices], self.scores[indices], self.classes[indices])

    def above(self, score: float) -> "Boxes":
        """The surest first."""
        sure = np.flatnonzero((self.scores >= score) & np.isfinite(self.corners).all(axis=1))
        return self._taken(sure[np.argsort(-self.scores[sure], kind="stable")])

    def overlaps(self, other: "Boxes", index: int) -> Array:
        """Each one's intersection over union with a box of `other`, or 0 if of another class."""
        ours, theirs = self.corners.astype(np.float64), other.corners[index].astype(np.float64)
        sides = np.minimum(ours[:, 2:], theirs[2:]) - np.maximum(ours[:, :2], theirs[:2])
        shared = sides.clip(0).prod(axis=1) * (self.classes == other.classes[index])
        areas = (ours[:, 2:] - ours[:, :2]).prod(axis=1) + (theirs[2:] - theirs[:2]).prod()
        return np.asarray(shared / np.maximum(areas - shared, 1e-12))

    def count_in(self, other: "Boxes") -> int:
        """How many of these have a box of their own in `other`, of their class and place."""
        is_free = np.ones(len(other), bool)
        for index in range(len(self)):
            overlaps = other.overlaps(self, index) * is_free
            if overlaps.max(initial=0) >= _MATCHING:
                is_free[overlaps.argmax()] = False
        return int(np.count_nonzero(~is_free))
