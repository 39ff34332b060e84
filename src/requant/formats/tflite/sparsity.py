"""Sparse constants: a tree with a level per dimension, each dense or compressed by rows."""

import math

import numpy as np

from requant.formats.tflite.schema import Table, listed, require, tfl
from requant.ir import Array, Shape

_DAMAGED = "its sparse weights are damaged"


def densify(values: Array, sparsity: Table, shape: Shape) -> Array:
    """Blocked axes count in blocks, and each adds one more dimension that runs within its block."""
    order, blocked = listed(sparsity.traversalOrder), listed(sparsity.blockMap)
    levels = listed(sparsity.dimMetadata)
    require(sorted(order) == list(range(len(shape) + len(blocked))), _DAMAGED)
    require(len(levels) == len(order) and set(blocked) <= set(range(len(shape))), _DAMAGED)

    # Each dimension's length, and how far one step along it moves in the dense array.
    lengths, steps = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for dimension, axis in enumerate(blocked, start=len(shape)):
        block = levels[order.index(dimension)].denseSize
        require(block > 0 and lengths[axis] % block == 0, _DAMAGED)
        lengths.append(block)
        steps.append(steps[axis])
        lengths[axis] //= block
        steps[axis] *= block

    # Each node of the tree owns a value or a segment, so the file's size bounds the work.
    most = len(values) + sum(len(_integers(level.arraySegments)) for level in levels)
    offsets = np.zeros(1, np.int64)
    for dimension, level in zip(order, levels, strict=True):
        is_dense = level.format == tfl.DimensionType.DENSE
        require(not is_dense or len(offsets) * lengths[dimension] <= most, _DAMAGED)
        offsets = _descend(offsets, level, lengths[dimension], steps[dimension])
    require(len(offsets) <= len(values), _DAMAGED)
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[offsets] = values[: len(offsets)]
    return dense.reshape(shape)


def _descend(offsets: Array, level: Table, length: int, step: int) -> Array:
    """The offsets of the children of the tree's nodes at `offsets`."""
    if level.format == tfl.DimensionType.DENSE:
        return np.add.outer(offsets, np.arange(length) * step).ravel()
    segments, indices = _integers(level.arraySegments), _integers(level.arrayIndices)
    counts = np.diff(segments)
    require(len(counts) == len(offsets) and counts.sum() == len(indices), _DAMAGED)
    require(np.all((counts >= 0) & (counts <= length)), _DAMAGED)
    require(np.all((indices >= 0) & (indices < length)), _DAMAGED)
    return np.asarray(np.repeat(offsets, counts) + indices * step)


def _integers(vector: Table) -> Array:
    return np.array(listed(vector and vector.values), np.int64)
