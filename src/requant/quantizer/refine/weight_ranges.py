"""Ranges of least error for coarse weights: those of 4 bits, and those with one scale a tensor."""

import numpy as np

from requant import ops
from requant.ir import Array, Node
from requant.quantizer.layers import operand_anchor
from requant.quantizer.refine.channels import ChannelStatistics, observe_channels
from requant.quantizer.refine.draft import RefinementContext, Trial
from requant.quantizer.refine.patches import Im2Col
from requant.solver import Candidate, Cluster, Range, Salience

_MOST_SAMPLES = 32
_WEIGHT_SHARES = np.concatenate([np.geomspace(1, 0.4, 16), np.geomspace(0.36, 0.02, 16)])
"""The parts of the largest weight that are tried as the end of the range."""
_PATIENCE = 4


def clip_weights(trial: Trial, context: RefinementContext) -> Trial | None:
    problem = trial.problem
    layers = [node for node in context.free_layers(trial) if _is_coarse(trial.weights(node))]
    if not layers:
        return None
    samples = context.samples.spread(_MOST_SAMPLES)
    inputs = [node.input for node in layers]
    seen = observe_channels(problem.graph, inputs, samples, problem.options.threads)
    return trial.with_facts(
        [_propose(node, trial.weights(node), seen[node.input.name]) for node in layers]
    )


def _is_per_tensor(weights: Cluster) -> bool:
    return weights.quantization is not None and weights.quantization.axis is None


def _is_coarse(weights: Cluster) -> bool:
    return weights.candidate.dtype.bits < 8 or _is_per_tensor(weights)


def _propose(node: Node[ops.Weighted], weights: Cluster, seen: ChannelStatistics) -> Range:
    layer = Im2Col(node)
    filters = layer.filters(node.inputs[1].array)
    # The bias makes up for an input's mean, except at a padded border.
    liveliness = 0.9 * seen.variance + 0.1 * seen.squares / seen.count
    if layer.depth * layer.groups % len(liveliness):
        liveliness = np.ones(layer.groups)
    importance = np.broadcast_to(layer.columns(liveliness.astype(np.float32)), filters.shape)
    rows = (1 if _is_per_tensor(weights) else layer.channels, -1)
    ends = _least_error_ends(filters.reshape(rows), importance.reshape(rows), weights.candidate)
    why = "clipping the largest weights leaves the least error"
    if _is_per_tensor(weights):
        return Range(operand_anchor(node, 1), -ends.item(), ends.item(), Salience.PROPOSED, why=why)
    axis = node.op.channel_axis
    return Range(operand_anchor(node, 1), -ends, ends, Salience.PROPOSED, axis, why=why)


def _least_error_ends(rows: Array, importance: Array, storage: Candidate) -> Array:
    """For each row, the magnitude to give the highest code."""
    peaks = np.abs(rows).max(1).astype(np.float64)
    ends, least = peaks.copy(), np.full(len(rows), np.inf)
    idle = 0
    for share in _WEIGHT_SHARES:
        scales, _ = storage.fit(-peaks * share, peaks * share)
        steps = scales[:, None].astype(np.float32)
        errors = rows - np.rint(rows / steps).clip(storage.lowest, storage.highest) * steps
        costs = np.einsum("ij,ij,ij->i", errors, errors, importance)
        better = costs < least
        ends[better], least[better] = peaks[better] * share, costs[better]
        idle = 0 if better.any() else idle + 1
        if idle == _PATIENCE:
            break
    return np.asarray(ends)
