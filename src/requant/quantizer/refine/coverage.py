"""Samples may be narrow: one class, one scene, grey pictures, one regime of a sensor.

Held-out samples are as narrow as the rest, so they cannot show what fitting to them costs. Two
things guard against it. Samples that hardly differ give little support to any correction, which
then shrinks towards the plain result. And where they differ, but some of their parts always move
together, mixtures of them show what happens once those parts move apart.
"""

from itertools import cycle

import numpy as np

from requant import ops
from requant.data import Samples, open_samples
from requant.ir import Array, Graph, is_a
from requant.quantizer.refine.channel_statistics import Channels

_ALIKE, _VARIED = 0.04, 0.25
"""By what share a channel's level differs between views of one thing, and between many things."""
_PRIOR_SAMPLES = 8
"""As many samples as the plain result is worth."""
_SAMPLES_PER_MIXTURE = 3
_MOST_MIXTURES = 32
_BLEND = 0.5


def measure_support(graph: Graph, seen: Channels) -> float:
    """The share of a correction that the samples support: from 0, if all are alike, to 1."""
    weighted = (node for node in graph.nodes if is_a(node, ops.Weighted))
    # A mere factor for each channel repeats what the layer before it tells.
    results = [n.output.name for n in weighted if n.inputs[1].type.size > n.output.shape[-1]]
    layers = [seen[name] for name in results if name in seen]
    if not layers:
        return 1.0
    # A channel that never changes tells of the model, and not of the samples.
    varying = (each.variety[each.variety > 1e-3] for each in layers)
    by_layer = [np.median(each) for each in varying if each.size] or [0]
    # In a layer of few pixels, even a shifted view changes the levels. So the calmer layers decide.
    by_variety = np.interp(np.quantile(by_layer, 0.25), (_ALIKE, _VARIED), (0, 1))
    return float(by_variety) * layers[0].samples / (layers[0].samples + _PRIOR_SAMPLES)


def mix(samples: Samples) -> Samples:
    """Blends of one sample with slices of others, taken along each of the axes in turn.

    Each element stays within what the samples hold in its place, whatever the layout means.
    """
    parents = samples.spread(_MOST_MIXTURES * _SAMPLES_PER_MIXTURE)
    parents = parents.spread(max(len(parents) // _SAMPLES_PER_MIXTURE, 2))
    mixtures = {port: _mixtures(values) for port, values in parents.read().items()}
    return open_samples(mixtures, samples.input_types)


def _mixtures(parents: Array) -> Array:
    rng = np.random.default_rng(0)
    axes = [axis for axis in range(1, parents.ndim) if parents.shape[axis] > 1]
    mixtures = parents.astype(np.float64)
    for number, axis in zip(range(len(parents)), cycle(axes)):
        shape = [parents.shape[axis] if each == axis else 1 for each in range(parents.ndim)]
        (spliced,) = np.take_along_axis(parents, rng.integers(len(parents), size=shape), 0)
        mixtures[number] += _BLEND * (spliced - mixtures[number])
    is_whole = not np.issubdtype(parents.dtype, np.floating)
    return (np.rint(mixtures) if is_whole else mixtures).astype(parents.dtype)
