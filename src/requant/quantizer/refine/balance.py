"""The gain for each channel at which activations and weights together are rounded best.

Scaling a channel by s divides the rounding noise of its activations by s, and multiplies that of
the weights which read it by s. The sum is least where s squared is the size of those weights over
the spread of the activations, both counted in codes. A channel may grow until it fills its tensor's
range, and shrink until its weights fill theirs. Ranges then tighten, so this is done in rounds.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from requant import ops
from requant.ir import Array, Node
from requant.quantizer.refine.channel_statistics import ChannelStatistics
from requant.quantizer.refine.channels import PINNED
from requant.quantizer.refine.im2col import Im2Col
from requant.quantizer.refine.trial import Trial
from requant.solver import Candidate, Scheme

_ROUNDS = 8
_PACE = 0.7
"""A layer's inputs and outputs move at once, so a full step could overshoot."""
_LARGEST_GAIN = 2.0**8
_STEADINESS, TRUST = (0.3, 0.6), (0.0, 0.8)
"""From how steady a channel is to the share, in decibels, of its unused range that it may take."""
_SHORT_SIDE = 0.5
"""Up to this share of a range's long side, its short side is cheap to extend."""
_DEPTHS = np.geomspace(1 / 32, 4, 29)
_DEAD = 0.1
"""A channel that varies less than this share of the usual one matters no more than if it did."""
_FEEDBACK_RELIEF = 2
"""How many times less a weight's rounding error costs, once it is fed back."""
_INDIFFERENCE = 20
"""So much less is the pull on a channel whose weights do not mind. It only keeps gains finite."""

_INT8_CODES = 127


def expected_reach(seen: ChannelStatistics, trusts: tuple[float, float]) -> tuple[Array, Array]:
    """How low and how high each channel may go on other samples.

    A channel that answers to rare things, such as a kind of animal, may have been quiet only by
    chance. The less steady it and its neighbours are, the more of the range it keeps in reserve.
    """
    is_live = seen.peaks > 0
    if not is_live.any():
        return np.zeros_like(seen.low), np.zeros_like(seen.high)
    steadiness = np.minimum(seen.steadiness, np.median(seen.steadiness[is_live]))
    trust = np.interp(steadiness, _STEADINESS, trusts)
    stretch = np.where(is_live, seen.peaks / seen.peaks.max(), 1) ** (trust - 1)

    def reach(ends: Array) -> Array:
        return np.where(is_live, np.minimum(ends * stretch, ends.max()), ends.max())

    return -reach(np.maximum(-seen.low, 0)), reach(np.maximum(seen.high, 0))


@dataclass(frozen=True)
class ActivationSummary:
    """The channels of an activation: their numbers, and how far each is expected to reach."""

    numbers: Array
    low: Array
    high: Array
    variance: Array
    storage: Candidate
    clamp: ops.Clamp
    depth: float | None = None
    """How far its range is to reach below zero, as a share of how far above, if that is settled."""

    def ends(self, gains: Array) -> tuple[float, float]:
        low, high = (self.low * gains).min(), (self.high * gains).max()
        if self.storage.scheme is not Scheme.ASYMMETRIC:
            return min(low, -high), max(high, -low)
        return low, high

    def step(self, gains: Array) -> float:
        low, high = self.ends(gains)
        return (high - low) / (self.storage.highest - self.storage.lowest) or 1.0

    def room(self, gains: Array) -> Array:
        """By how much each channel can grow before the tensor's range must grow by much."""
        low, high = self.ends(gains)
        if self.depth:
            return self._room_within(-self.depth * high, high) / gains
        least = _SHORT_SIDE * max(-low, high)
        return self._room_within(min(low, -least), max(high, least)) / gains

    def gain_limits(self) -> tuple[Array, Array]:
        """A clamp's bounds stay put. A channel must keep clear of them, or not be scaled at all."""
        low, high = self.clamp.low or -np.inf, self.clamp.high or np.inf
        most = self._room_within(low, high) if low < 0 < high else np.ones_like(self.low)
        return np.where(most > 1, 0, 1), np.maximum(most, 1)

    def _room_within(self, low: float, high: float) -> Array:
        used = np.maximum(self.low / (low or -1), self.high / (high or 1))
        return np.asarray(1 / np.maximum(used, 1e-30))


@dataclass(frozen=True)
class WeightSummary:
    """A layer's weights, summarized over its taps as [groups, output channels, input channels]."""

    source: str
    result: str
    peaks: Array
    energies: Array
    taps: int
    highest: int
    per_channel: bool

    @classmethod
    def of(cls, trial: Trial, node: Node[ops.Weighted]) -> "WeightSummary":
        layer, weights = Im2Col(node), trial.weights(node)
        highest, per_channel = _INT8_CODES, True
        if weights.quantization:
            highest, per_channel = weights.candidate.highest, weights.quantization.axis is not None
        filters = layer.filters(node.inputs[1].array)
        by_tap = filters.reshape(*filters.shape[:2], -1, node.input.shape[-1] // layer.groups)
        summary = np.abs(by_tap).max(2), np.square(by_tap).sum(2), by_tap.shape[2]
        return cls(node.input.name, node.output.name, *summary, highest, per_channel)

    def in_codes(self, gains_in: Array, gains_out: Array) -> tuple[Array, Array]:
        """What turns each weight into codes at these gains, and each output channel's scale."""
        groups = len(self.peaks)
        factors = gains_out.reshape(groups, -1, 1) / gains_in.reshape(groups, 1, -1)
        peaks = (self.peaks * factors).max(2 if self.per_channel else None, keepdims=True)
        scales = np.where(peaks > 0, peaks, 1) / self.highest
        return factors / scales, scales


def with_zero_placed(
    tensors: Mapping[str, ActivationSummary],
    kernels: Sequence[WeightSummary],
    gated: Collection[str],
) -> dict[str, ActivationSummary]:
    """The tensors, with the depth of least noise for each that a gate reads.

    There quiet channels reach mostly below zero, and loud ones above. So where zero lies in the
    range decides which get the codes.
    """
    importances = _importances(tensors, kernels)

    def placed(z: ActivationSummary) -> ActivationSummary:
        importance = importances[z.numbers]
        is_free = z.storage.scheme is Scheme.ASYMMETRIC and (z.numbers != PINNED).all()
        if not (is_free and importance.any() and z.low.min() < 0 < z.high.max()):
            return z
        depths = _DEPTHS[:, None]
        widths = (1 + depths) * np.maximum(z.high, -z.low / depths)
        return replace(z, depth=_DEPTHS[(widths**2 @ importance).argmin()])

    return {name: placed(each) if name in gated else each for name, each in tensors.items()}


def _importances(
    tensors: Mapping[str, ActivationSummary], kernels: Sequence[WeightSummary]
) -> Array:
    """By channel number, what a unit of noise adds to the next layers, over their signal."""
    importances = np.zeros(1 + max(tensor.numbers.max() for tensor in tensors.values()))
    for kernel in kernels:
        groups, _, inputs = kernel.energies.shape
        if kernel.taps * inputs > 1:  # The others lead only to the gates.
            variance = tensors[kernel.result].variance
            signal = (variance + _DEAD * np.median(variance) + 1e-30).reshape(groups, -1, 1)
            shares = (kernel.energies / signal).sum(1).ravel()
            np.add.at(importances, tensors[kernel.source].numbers, shares)
    return importances


def balance(tensors: Mapping[str, ActivationSummary], kernels: Sequence[WeightSummary]) -> Array:
    """The gain of each channel number."""
    least, most = gain_limits(tensors.values())
    gains = np.ones_like(most)
    for _ in range(_ROUNDS):
        gains = np.clip(gains * _best_change(tensors, kernels, gains) ** _PACE, least, most)
    return gains


def gain_limits(tensors: Collection[ActivationSummary]) -> tuple[Array, Array]:
    count = 1 + max(tensor.numbers.max() for tensor in tensors)
    least, most = np.full(count, 1 / _LARGEST_GAIN), np.full(count, _LARGEST_GAIN)
    least[PINNED] = most[PINNED] = 1
    for tensor in tensors:
        lower, upper = tensor.gain_limits()
        np.maximum.at(least, tensor.numbers, lower)
        np.minimum.at(most, tensor.numbers, upper)
    return least, most


def shrunk(gains: Array, support: float) -> Array:
    """A gain within `support` of 1 may be an accident of the samples. A far larger one is not."""
    with np.errstate(divide="ignore", invalid="ignore"):
        doubt = np.square(np.log(support) / np.log(gains))
    return np.asarray(gains ** (1 - np.fmin(doubt, 1)))


def _best_change(
    tensors: Mapping[str, ActivationSummary], kernels: Sequence[WeightSummary], gains: Array
) -> Array:
    least, most = np.zeros_like(gains), np.full_like(gains, np.inf)
    activation_noise, weight_noise, inherited = np.zeros((3, len(gains)))
    for tensor in tensors.values():
        np.minimum.at(most, tensor.numbers, tensor.room(gains[tensor.numbers]))
    for kernel in kernels:
        source, result = tensors[kernel.source], tensors[kernel.result]
        gains_in = gains[source.numbers]
        factors, scales = kernel.in_codes(gains_in, gains[result.numbers])
        filled = kernel.peaks * factors / kernel.highest
        variance = source.variance * gains_in**2
        noise = source.step(gains_in) ** 2 + inherited[source.numbers]
        energies = (kernel.energies * factors**2).mean(1).ravel()
        np.add.at(activation_noise, source.numbers, _FEEDBACK_RELIEF * noise * energies)
        np.maximum.at(least, source.numbers, filled.max(1).ravel())
        # A filter with a scale of its own and one input channel does not notice that one's gain.
        is_indifferent = kernel.per_channel and kernel.peaks.shape[2] == 1
        pull = kernel.taps / (_INDIFFERENCE if is_indifferent else 1)
        np.add.at(weight_noise, source.numbers, pull * variance)
        if not kernel.per_channel:
            # With one scale for all filters, a channel's gain also decides how fine its own are.
            np.minimum.at(most, result.numbers, 1 / np.maximum(filled.max(2).ravel(), 1e-30))
            made = scales.item() ** 2 * kernel.taps * variance.reshape(len(filled), -1).sum(1)
            np.add.at(inherited, result.numbers, made.repeat(filled.shape[1]))
            inherited[PINNED] = 0
    ideal = ((activation_noise + 1e-30) / (weight_noise + 1e-30)) ** 0.25
    return np.asarray(np.clip(ideal, least, most))
