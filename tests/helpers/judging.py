"""Holding the lowering of a small graph against a real runtime."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant.formats.tflite import write_tflite
from requant.ir import Builder, Model, Quantization, TensorType, verify
from requant.lowering import lower
from requant.runtime.graph import GraphRuntime
from requant.targets.tflite.runtimes import LITERT_LIBRARY, MICRO_LIBRARY
from tests.helpers.needs import need_package

JUDGES = (LITERT_LIBRARY, MICRO_LIBRARY)
each_judge = pytest.mark.parametrize("judge", JUDGES, ids=lambda judge: judge.arithmetic.name)


def coded(dtype, scale, zero_point=0):
    return TensorType(dtype, (), Quantization.per_tensor(scale, zero_point))


def plain(dtype):
    return TensorType(dtype, ())


def one_op(op, result, *operands):
    """A graph with the output y, and one sample for it. An operand is a type and its values."""
    b = Builder()
    b.layer = "layer"
    batch = {f"x{i}": np.asarray(x, type.dtype.numpy)[None] for i, (type, x) in enumerate(operands)}
    inputs = [
        b.input(port, replace(type, shape=batch[port].shape[1:]))
        for port, (type, _) in zip(batch, operands, strict=True)
    ]
    return b.finish([b.add(op, *inputs, like=result, name="y")]), batch


def predict(graph, batch, arithmetic):
    """By the primitives' plain meaning. The executor's own tests hold its code to that."""
    return GraphRuntime(
        verify(lower(graph, arithmetic)), arithmetic, threads=1, engine="numpy"
    ).run(batch)


def observe(graph, batch, judge):
    need_package(judge.package)
    return judge.load(write_tflite(Model((graph,))), graph).run(batch)


def assert_agrees(graph, batch, judge):
    ours, theirs = predict(graph, batch, judge.arithmetic), observe(graph, batch, judge)
    for port in graph.outputs:
        assert_array_equal(ours[port], theirs[port], strict=True)
