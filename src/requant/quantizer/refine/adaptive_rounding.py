"""Adaptive rounding: codes that turn the quantized network's inputs into the float outputs.

All figures are in the layer's own units: inputs and weights in codes, outputs in steps of the bias.

Filters are refitted by ridge regression, and rounded so that later weights make up for earlier.
A filter's error e costs e' H e at the layer's output, where H is the covariance of its input.
With H = L L', that is the sum over k of (L[k, k] e[k] + L[k+1:, k] . e[k+1:]) squared. Going from
the last weight to the first, each is rounded to make its own term least. This is Babai's nearest
plane algorithm, and gives the same codes as GPTQ without inverting H.
"""

from dataclasses import dataclass

import numpy as np

from requant.ir import Array

_RIDGES = (1.0, 0.1, 0.01, 0.001)
_LEAST_DAMPING = 0.003
_DAMPING_PER_DEPTH = 0.3
"""The fewer rows there are for each input, the less their covariance is to be believed."""
_WIDEST_BLOCK = 1536
"""Longer filters are fitted in blocks, since the work grows with the cube of the length."""

_BLOCK = 64


@dataclass(frozen=True)
class Residuals:
    """Rows that a layer met, in the order of the samples that they came from."""

    inputs: Array
    """[groups, rows, depth], from the quantized network."""
    shortfall: Array
    """[groups, rows, channels]: what the filters, on `inputs`, lack of the float outputs."""
    matters: Array
    """[groups, rows, channels]: false where the layer's activation hides an error."""

    def after(self, change: Array, span: slice = slice(None)) -> "Residuals":
        """The same rows, once `change` is added to a span of the filters."""
        shortfall = self.shortfall - self.inputs[..., span] @ change.mT
        return Residuals(self.inputs, shortfall, self.matters)

    def mean_shortfall(self) -> Array:
        """[groups, channels]: what to add to the bias."""
        # A channel that is seldom active leans on all rows.
        weights = self.matters + np.float32(min(1, 8 / self.matters.shape[1]))
        return np.asarray(np.einsum("grc,grc->gc", weights, self.shortfall) / weights.sum(1))


def fit_filters(
    filters: Array, seen: Residuals, lowest: int, highest: int, support: float = 1.0
) -> Array:
    """Codes near `filters` [groups, channels, depth] that leave the least shortfall.

    Only the share `support` of the regression's change is made.
    """
    depth = filters.shape[2]
    codes = np.empty_like(filters)
    width = -(-depth // -(-depth // _WIDEST_BLOCK))
    for start in range(0, depth, width):
        span = slice(start, start + width)
        inputs = _centred(seen.inputs[..., span])
        shortfall = (seen.shortfall - seen.mean_shortfall()[:, None]) * seen.matters
        covariance, change = _regress(inputs, shortfall)
        damping = _LEAST_DAMPING + _DAMPING_PER_DEPTH * inputs.shape[2] / inputs.shape[1]
        covariance = _damped(covariance, damping * _mean_variance(covariance))
        codes[..., span] = round_with_feedback(
            filters[..., span] + support * change, covariance, lowest, highest
        )
        if start + width < depth:
            seen = seen.after(codes[..., span] - filters[..., span], span)
    return codes


def _regress(inputs: Array, shortfall: Array) -> tuple[Array, Array]:
    """The inputs' covariance, and the change of the filters that best predicts the shortfall.

    The ridge is the one with which the first rows best predict the last; it may be infinite.
    """
    cut = inputs.shape[1] * 2 // 3
    early = _Regression.of(inputs[:, :cut], shortfall[:, :cut])
    late = _Regression.of(inputs[:, cut:], shortfall[:, cut:])
    whole = _Regression(inputs, shortfall, early.gram + late.gram, early.pull + late.pull)
    best_gain, best_ridge = np.zeros((2, len(inputs), 1, 1))
    for ridge in _RIDGES:
        gain = late.gain(early.solve(ridge))
        better = gain > best_gain
        if not better.any():
            break
        best_gain[better], best_ridge[better] = gain[better], ridge
    helps = best_gain > 0
    if not helps.any():
        return whole.gram, np.zeros_like(whole.pull.mT)
    return whole.gram, (whole.solve(np.where(helps, best_ridge, 1)) * helps).mT


@dataclass(frozen=True)
class _Regression:
    """Of y on x, for each group."""

    x: Array
    y: Array
    gram: Array
    pull: Array

    @classmethod
    def of(cls, x: Array, y: Array) -> "_Regression":
        return cls(x, y, x.mT @ x, x.mT @ y)

    def solve(self, ridge: float | Array) -> Array:
        """The ridge is a share of the mean variance."""
        x, ridge = self.x, ridge * _mean_variance(self.gram)
        if x.shape[1] < x.shape[2]:  # With fewer rows than inputs, the dual system is the smaller.
            return np.asarray(x.mT @ np.linalg.solve(_damped(x @ x.mT, ridge), self.y))
        return np.linalg.solve(_damped(self.gram, ridge), self.pull)

    def gain(self, weights: Array) -> Array:
        """[groups, 1, 1]: how much of the squared y they explain."""
        explained = weights * (2 * self.pull - self.gram @ weights)
        return np.asarray(explained.sum((1, 2), np.float64, keepdims=True))


def _centred(rows: Array) -> Array:
    ones = np.ones((1, rows.shape[1]), np.float32)
    return np.asarray(rows - ones @ rows / rows.shape[1])


def _mean_variance(covariance: Array) -> Array:
    """[groups, 1, 1]. It is at least one code's."""
    variance = np.trace(covariance, 0, 1, 2) / covariance.shape[1]
    return np.asarray(np.maximum(variance, 1)[:, None, None])


def _damped(matrices: Array, amounts: Array) -> Array:
    damped = matrices.copy()
    np.einsum("gii->gi", damped)[...] += amounts[:, 0]
    return damped


def round_with_feedback(filters: Array, covariance: Array, lowest: int, highest: int) -> Array:
    """Codes for `filters`, which are [groups, channels, depth] in steps of their scales.

    `covariance` is [groups, depth, depth], and positive definite.
    """
    # The liveliest inputs are rounded first, while most others can still make up for them.
    order = np.argsort(np.diagonal(covariance, 0, 1, 2), kind="stable")
    groups = np.arange(len(order))[:, None]
    lower = np.linalg.cholesky(covariance[groups[..., None], order[..., None], order[:, None]])
    shares = (lower / np.diagonal(lower, 0, 1, 2)[:, None]).mT.astype(np.float32)
    wanted = filters.mT[groups, order].astype(np.float32)
    errors = np.zeros_like(wanted)
    codes = np.empty_like(wanted)
    for stop in range(order.shape[1], 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        aims = wanted[:, start:stop] + shares[:, start:stop, stop:] @ errors[:, stop:]
        for k in reversed(range(start, stop)):
            aim = aims[:, k - start] + (shares[:, k, None, k:stop] @ errors[:, k:stop])[:, 0]
            codes[:, k] = np.rint(aim).clip(lowest, highest)
            errors[:, k] = wanted[:, k] - codes[:, k]
    return np.asarray(codes[groups, np.argsort(order)].mT)
