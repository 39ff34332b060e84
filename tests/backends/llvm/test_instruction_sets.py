"""Code for CPUs other than this one: the instructions it has, and for Arm what it computes."""

from dataclasses import replace

import numpy as np
import pytest

from requant import prims
from requant.backends.llvm import jit
from requant.backends.llvm.codegen import emit_kernel
from requant.backends.llvm.isa import INSTRUCTION_SETS
from requant.backends.llvm.jit import (
    choose_instruction_set,
    compile_assembly,
    compile_object,
    is_supported,
    processor_for,
)
from requant.backends.llvm.pipeline import make_schedule
from requant.ir import DType
from requant.numerics.rounding import Rounding, to_significand
from requant.runtime.oracle import NumPyRuntime
from requant.support import host
from requant.support.errors import UsageError
from tests.helpers.emulators import ARM, X86, run_on_arm, run_on_bochs
from tests.helpers.engines import Layers, assert_same, small_network
from tests.helpers.primitive_graphs import random_graph, random_samples


@pytest.mark.parametrize(
    ("name", "register", "instructions"),
    [
        ("avx2", "ymm", ["vpmaddwd", "vpmuldq", "vpackusdw", "vpackssdw"]),
        ("avx512", "zmm", ["vpmaddwd", "vpmuldq", "vpackusdw", "vpackssdw"]),
        ("avx-vnni", "ymm", ["vpdpbusd", "vpmuldq"]),
        ("avx512-vnni", "zmm", ["vpdpbusd", "vpmuldq"]),
        ("arm-dot", ".4s", ["sdot"]),
    ],
)
def test_the_expected_instructions_come_out(name, register, instructions):
    b, isa = Layers(), INSTRUCTION_SETS[name]
    schedule = make_schedule(b.finish([b.conv(b.conv(b.picture(4, 4, 32), 64), 64, zero=0)]), isa)
    triple = ARM if isa.architecture == "aarch64" else X86
    texts = (
        compile_assembly(emit_kernel("f", c.kernel, isa), processor_for(isa, triple))
        for c in schedule.calls
    )
    wide = [line for text in texts for line in text.splitlines() if register in line]
    assert [each for each in instructions if not any(each in line for line in wide)] == []


@pytest.mark.parametrize("name", ["avx512", "avx-vnni", "avx512-vnni", "avx512-vbmi"])
def test_every_kind_of_kernel_compiles(name):
    isa = INSTRUCTION_SETS[name]
    for graph in (small_network(), *map(random_graph, range(4))):
        for call in make_schedule(graph, isa).calls:
            assert compile_object(emit_kernel("f", call.kernel, isa), processor_for(isa, X86))


@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("avx-vnni", ["vpdpbusd", "vpdpwssd", "vcvtps2dq"]),
        ("avx512-vbmi", ["vpdpbusd", "vpdpwssd", "vcvtps2dq", "vpmovswb"]),
        ("arm-dot", ["sdot", "sqxtn"]),
    ],
)
def test_dot_products_and_conversions_take_one_instruction(name, instructions):
    isa = INSTRUCTION_SETS[name]
    processor = processor_for(isa, ARM if isa.architecture == "aarch64" else X86)
    graphs = winograd_beside_bytes(), requantizing_in_float32()
    kernels = [call.kernel for graph in graphs for call in make_schedule(graph, isa).calls]
    text = "".join(compile_assembly(emit_kernel("f", each, isa), processor) for each in kernels)
    assert [each for each in instructions if each not in text] == []
    assert "lrint" not in text  # which would be a call to the C library


def test_the_environment_chooses(monkeypatch):
    monkeypatch.setenv("REQUANT_ISA", "portable")
    assert choose_instruction_set().name == "portable"
    monkeypatch.setenv("REQUANT_ISA", "portabel")
    with pytest.raises(UsageError, match=r"no instruction set.*'portable'"):
        choose_instruction_set()
    absent = next(name for name, isa in INSTRUCTION_SETS.items() if not is_supported(isa))
    monkeypatch.setenv("REQUANT_ISA", absent)
    with pytest.raises(UsageError, match="this CPU lacks"):
        choose_instruction_set()


@pytest.mark.parametrize(("has_dot_product", "name"), [(True, "arm-dot"), (False, "portable")])
def test_on_arm_the_system_tells_of_dot_products(has_dot_product, name, monkeypatch):
    monkeypatch.delenv("REQUANT_ISA", raising=False)
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    monkeypatch.setattr(host, "has_arm_dot_product", lambda: has_dot_product)
    monkeypatch.setattr(jit, "_host_features", jit._host_features.__wrapped__)
    assert choose_instruction_set().name == name


def requantizing_in_float32():
    """The ratios make ties, inexact products, and products too large to round or to convert."""
    b = Layers()
    sums = b.sums(b.picture(4, 4, 8), b.weights(24, 1, 1, 8))
    requantize = prims.Rescale(Rounding.FLOAT32, DType.INT8, zero=3)
    ratios = (to_significand(np.float32(ratio)) for ratio in (2**-8, 0.0031, 200, 10**5))
    return b.finish([b.add(requantize, sums, *map(b.constant, ratio)) for ratio in ratios])


def winograd_beside_bytes():
    b = Layers()
    return b.finish([b.depthwise(b.conv(b.depthwise(b.picture(8, 8, 32)), 64, 3), 5)])


def sample_graph(seed):
    return seed() if callable(seed) else random_graph(seed, layers=6)


SEEDS = [small_network, requantizing_in_float32, winograd_beside_bytes, *range(6)]


@pytest.mark.parametrize("name", ["portable", "arm-dot"])
@pytest.mark.parametrize("seed", SEEDS)
def test_arm_code_under_emulation(name, seed, tmp_path):
    graph, isa = sample_graph(seed), replace(INSTRUCTION_SETS[name], cpu="generic")
    batch = random_samples(graph)
    assert_same(run_on_arm(graph, isa, batch, tmp_path), NumPyRuntime(graph).run(batch))


@pytest.mark.parametrize("name", ["avx512", "avx512-vnni"])
@pytest.mark.parametrize("seed", SEEDS)
def test_avx512_code_under_emulation(name, seed, tmp_path):
    graph, isa = sample_graph(seed), INSTRUCTION_SETS[name]
    batch = random_samples(graph)
    assert_same(run_on_bochs(graph, isa, batch, tmp_path), NumPyRuntime(graph).run(batch))
