"""Generated code equals the NumPy primitives."""

import numpy as np
import pytest

from requant import ops, prims
from requant.backends.llvm.isa import INSTRUCTION_SETS
from requant.ir import DType, TensorType
from requant.lowering import LITERT_REFERENCE
from requant.numerics.rounding import Rounding
from requant.plan.batching import gains_by_batching
from requant.runtime.graph import GraphRuntime
from requant.runtime.native import NativeRuntime
from requant.runtime.oracle import NumPyRuntime
from requant.support.errors import SamplesError
from tests.helpers.cases_integer import TYPED_CASES, Scheme, code_samples, integer_graph
from tests.helpers.engines import Layers, assert_same, checked_plan, small_network
from tests.helpers.primitive_graphs import random_graph, random_samples


@pytest.mark.parametrize(("case", "dtype"), TYPED_CASES, ids=lambda each: getattr(each, "name", ""))
def test_every_operator(case, dtype):
    graph = integer_graph(case, Scheme(dtype))
    batch = code_samples(case, graph, 3)
    found = GraphRuntime(graph, LITERT_REFERENCE, threads=1).run(batch)
    assert_same(found, GraphRuntime(graph, LITERT_REFERENCE, engine="numpy").run(batch))


@pytest.mark.parametrize("seed", range(120))
def test_random_primitives(seed):
    names = list(INSTRUCTION_SETS)
    checked_plan(random_graph(seed), isa=names[seed % len(names)])


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_a_network_on_every_instruction_set(isa):
    checked_plan(small_network(), isa=isa)


@pytest.mark.parametrize("rounding", [Rounding.SINGLE, Rounding.DOUBLE])
@pytest.mark.parametrize("zero", [-128, 3])
@pytest.mark.parametrize("ratios", [[2.0**-k for k in range(2, 9)], [0.5, 0.25, 1.5, 2**-31, 0.3]])
def test_every_tie_of_a_rescale(rounding, zero, ratios):
    b = Layers()
    x = b.picture(2**16, len(ratios), dtype=DType.INT16)
    codes = np.arange(-(2**15), 2**15, dtype=np.int16)[:, None].repeat(len(ratios), axis=1)
    checked_plan(b.finish([b.rescale(x, ratios, zero, rounding)]), {"x": codes[None, None]})


def test_sums_beyond_int32_are_flushed():
    b = Layers()
    x = b.picture(2, 3, 1200, dtype=DType.INT16)
    sums = b.sums(x, np.full((5, 1, 1, 1200), -128), accumulator=DType.INT64)
    schedule = checked_plan(b.finish([sums]), {"x": np.full((1, *x.shape), -(2**15), np.int16)})
    assert schedule.calls[-1].kernel.main_loop.flush == 1


@pytest.mark.parametrize("count", [5, 6, 27])
def test_dense_layers_take_samples_in_batches(count):
    b = Layers()
    hidden = b.conv(b.add(ops.Reshape((1, 1, 1, 30)), b.picture(5, 6)), 20)
    graph = b.finish([hidden, b.add(prims.Reduce(prims.Fold.ARGMAX, 3), b.conv(hidden, 9))])
    batch = random_samples(graph, count)
    assert gains_by_batching(graph)
    assert_same(NativeRuntime(graph, threads=2).run(batch), NumPyRuntime(graph).run(batch))


def test_samples_that_would_mix_are_not_batched():
    b = Layers()
    dense = b.conv(b.picture(1, 1, 30), 20)
    assert not gains_by_batching(b.finish([b.add(prims.Reduce(prims.Fold.MAX, 0), dense)]))


@pytest.mark.parametrize("engine", [NativeRuntime, NumPyRuntime])
@pytest.mark.parametrize("index", [-1, 7, 2**32])
@pytest.mark.parametrize("axis", [1, 2])
def test_a_bad_index_names_its_sample(engine, index, axis):
    b = Layers()
    b.layer = "embedding"
    table = b.constant(b.weights(1, 7, 7), DType.INT8)
    picked = b.add(ops.Gather(axis), table, b.input("i", TensorType(DType.INT64, (3,))))
    indices = np.zeros((6, 3), np.int64)
    indices[4:, 1] = index
    with pytest.raises(SamplesError, match=r"Sample 104 makes embedding gather .* outside 0\.\.6"):
        engine(b.finish([picked]), threads=2).run({"i": indices}, first=100)


def test_empty_tensors_and_empty_batches():
    b = Layers()
    x = b.picture(4, 4)
    nothing = b.add(ops.Slice((ops.Span(), ops.Span(), ops.Span(0, 0))), x)
    product = b.add(prims.MatMul(), nothing, b.add(ops.Transpose((0, 2, 1)), nothing))
    graph = b.finish([nothing, product, b.add(ops.Concat(2), x, nothing)])
    checked_plan(graph)
    checked_plan(graph, {"x": np.zeros((0, 1, 4, 4), np.int8)})


def test_samples_may_be_read_only_or_strided():
    graph = small_network()
    x, runtime = random_samples(graph, 4)["x"], NativeRuntime(graph, threads=2)
    wanted = NumPyRuntime(graph).run({"x": x})
    x.flags.writeable = False
    assert_same(runtime.run({"x": x}), wanted)
    assert_same(runtime.run({"x": x[::-2]}), {port: y[::-2] for port, y in wanted.items()})
