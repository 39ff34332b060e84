"""Generated C equals the primitives' meaning under the sanitizers, within its budgets."""

import re
from dataclasses import replace

import numpy as np
import pytest

from requant import ops, prims
from requant.backends.c.compiler import compile_graph
from requant.backends.c.cores import PORTABLE
from requant.backends.c.portable import portable_kernel
from requant.ir import DType
from requant.lowering import TFLITE_MICRO, lower
from requant.plan.cascades import Needs
from requant.support.diagnostics import collect_remarks
from requant.support.errors import ModelError
from tests.helpers.c_programs import STRICT, assert_c_agrees, random_network, resnet8
from tests.helpers.cases import BY_NAME, WEIGHTED
from tests.helpers.cases_integer import TYPED_CASES, Scheme, code_samples, integer_graph
from tests.helpers.engines import Layers
from tests.helpers.primitive_graphs import random_graph, random_samples


def trial(graph, batch=None, core=PORTABLE):
    return graph, compile_graph(graph, core), batch or random_samples(graph, count=2)


def lowered(case, scheme):
    graph = integer_graph(case, scheme)
    with collect_remarks():
        return trial(lower(graph, TFLITE_MICRO), code_samples(case, graph, count=3))


def demanding_core(needs, constants=0):
    """Its kernels scribble on all of their scratch, and are otherwise the portable ones."""

    def kernel(group, bounds):
        plain = portable_kernel(group, PORTABLE.timing)

        def write(f):
            f.line(f"memset({f.scratch}, 0x77, {needs.scratch});")
            if constants:
                f.constants.add("packed", np.zeros(constants, np.int8))
            plain.write(f)

        return replace(plain, write=write, cycles=1, needs=needs)

    return replace(PORTABLE, kernel=kernel)


def test_random_graphs_of_primitives(tmp_path):
    assert_c_agrees({f"g{seed}": trial(random_graph(seed, 5)) for seed in range(56)}, tmp_path)


def test_gcc_keeps_every_layer_when_it_optimizes(tmp_path):
    """In this graph gcc 12.2 rebases a load on a null pointer, and finds the layer to be pure."""
    assert_c_agrees({"g": trial(random_graph(107, 5))}, tmp_path, ("gcc", *STRICT, "-O2"))


def test_cascades_and_overwritten_operands(tmp_path):
    cores = [PORTABLE, demanding_core(Needs(24, stripe=2)), demanding_core(Needs(8, stripe=3))]
    trials = {f"g{n}": trial(random_network(n), core=cores[n % 3]) for n in range(24)}
    stages = [stage for _, compiled, _ in trials.values() for stage in compiled.memory.stages]
    assert sum(len(x.cascade.groups) > 2 and x.overwrites is not None for x in stages) > 5
    assert_c_agrees(trials, tmp_path)


def test_every_operator_in_every_type(tmp_path):
    schemes = [(case, Scheme(dtype)) for case, dtype in TYPED_CASES if dtype is not DType.UINT8]
    schemes += [(case, Scheme(weights=DType.INT4)) for case in WEIGHTED]
    schemes += [(BY_NAME["dense"], Scheme(DType.INT16, weights=DType.INT4))]
    schemes += [(BY_NAME[name], Scheme(DType.UINT8)) for name in ("dense", "add", "softmax")]
    trials = {f"{case.name}{i}": lowered(case, scheme) for i, (case, scheme) in enumerate(schemes)}
    assert_c_agrees(trials, tmp_path)


def test_outputs_that_no_layer_computes(tmp_path):
    b = Layers()
    x, table = b.picture(2, 3), b.constant(np.arange(6), DType.INT16)
    graph = b.finish([x, table, b.add(ops.Reshape((3, 2)), table)])
    assert_c_agrees({"idle": trial(graph)}, tmp_path)


def test_int4_weights_take_half_a_byte_each():
    def constants(largest):
        b = Layers()
        weights = b.weights(16, 1, 1, 64).clip(-largest, largest)
        return compile_graph(b.finish([b.sums(b.picture(1, 1, 64), weights)]), PORTABLE).footprint

    assert (constants(7).constants, constants(8).constants) == (512, 1024)


def test_an_interpolated_table_is_stored_as_its_513_entries():
    _, compiled, _ = lowered(BY_NAME["exp"], Scheme(DType.INT16))
    assert any(isinstance(node.op, prims.Lookup) for node in compiled.plan.graph.nodes)
    assert compiled.footprint.constants == 2 * 513


def test_the_refusal_names_the_least_ram_which_then_suffices():
    with pytest.raises(ModelError, match=r"peak at the layer block of \d+") as refusal:
        compile_graph(resnet8(), PORTABLE, ram=10_000)
    least = int(re.search(r"--ram (\d+)", str(refusal.value))[1])
    assert compile_graph(resnet8(), PORTABLE, ram=least).footprint.ram == least
    with pytest.raises(ModelError):
        compile_graph(resnet8(), PORTABLE, ram=least - 1)


def test_a_cores_kernels_give_way_to_a_budget():
    graph, core = random_network(0), demanding_core(Needs(scratch=5000), constants=50_000)
    plain, fast = (compile_graph(graph, each).footprint for each in (PORTABLE, core))
    assert fast.ram > 5000 > plain.ram
    assert fast.cycles < plain.cycles
    assert compile_graph(graph, core, ram=plain.ram).footprint.ram == plain.ram
    assert compile_graph(graph, core, flash=plain.flash).footprint == plain
    with pytest.raises(ModelError, match=f"least possible is about {plain.flash:,}"):
        compile_graph(graph, core, flash=plain.flash - 1)
