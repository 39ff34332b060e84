"""Code for CPUs other than this one: the instructions it has, and for Arm what it computes."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from requant.errors import UsageError
from requant.execute.batches import empty_batch
from requant.execute.codegen.back_end import compile_assembly, compile_object
from requant.execute.codegen.driver import emit_driver
from requant.execute.codegen.kernel import emit_kernel
from requant.execute.codegen.machine import processor_for
from requant.execute.isa import INSTRUCTION_SETS, choose_instruction_set, is_supported
from requant.execute.plain import PlainRunner
from requant.execute.plan import make_plan
from requant.execute.plan.views import Space
from tests.support.engines import Layers, assert_same, small_network
from tests.support.needs import missing
from tests.support.primitive_graphs import random_graph, random_samples

ARM, X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"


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
    plan = make_plan(b.finish([b.conv(b.conv(b.picture(4, 4, 32), 64), 64, zero=0)]), isa)
    triple = ARM if isa.architecture == "aarch64" else X86
    texts = (
        compile_assembly(emit_kernel("f", c.kernel, isa), processor_for(isa, triple))
        for c in plan.calls
    )
    wide = [line for text in texts for line in text.splitlines() if register in line]
    assert [each for each in instructions if not any(each in line for line in wide)] == []


@pytest.mark.parametrize("name", ["avx512", "avx-vnni", "avx512-vnni"])
def test_every_kind_of_kernel_compiles(name):
    isa = INSTRUCTION_SETS[name]
    for graph in (small_network(), *map(random_graph, range(4))):
        for call in make_plan(graph, isa).calls:
            assert compile_object(emit_kernel("f", call.kernel, isa), processor_for(isa, X86))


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


@pytest.mark.parametrize("name", ["portable", "arm-dot"])
@pytest.mark.parametrize("seed", [None, *range(6)])
def test_arm_code_under_emulation(name, seed, tmp_path):
    graph = small_network() if seed is None else random_graph(seed, layers=6)
    batch = random_samples(graph)
    plan = make_plan(graph, replace(INSTRUCTION_SETS[name], cpu="generic"))
    assert_same(run_on_arm(plan, graph, batch, tmp_path), PlainRunner(graph).run(batch))


HARNESS = """
#include <stdio.h>
extern char {functions};
long driver(long, void *, long, void *, void *, long);
static char memory[{size}] __attribute__((aligned(64)));
static char *addresses[] = {{{addresses}}};
static long advances[] = {{{advances}}};
static void *calls[][2] = {{{calls}}};
int main(void) {{
    if (fread(memory, sizeof memory, 1, stdin) != 1) return 2;
    long status = driver({samples}, calls, sizeof calls / sizeof *calls,
                         addresses, advances, sizeof advances / sizeof *advances);
    fwrite(memory, sizeof memory, 1, stdout);
    return status != 0;
}}
"""


def run_on_arm(plan, graph, batch, folder):
    """Link the kernels into a program that takes all memory on its input, and gives it back."""
    for tool in ("aarch64-linux-gnu-gcc", "qemu-aarch64"):
        if not shutil.which(tool):
            missing(f"{tool} is not installed")
    samples = len(next(iter(batch.values())))
    results = empty_batch(graph.outputs, samples)
    memory, places = lay_out(plan, {Space.INPUT: batch, Space.OUTPUT: results})
    views = [view for call in plan.calls for view in call.arguments]
    firsts = np.cumsum([0, *(len(call.arguments) for call in plan.calls[:-1])])
    per_sample = (Space.INPUT, Space.OUTPUT)
    source = HARNESS.format(
        functions=", ".join(f"f{i}[]" for i in range(len(plan.calls))),
        size=len(memory),
        addresses=", ".join(
            f"memory + {places[v.buffer] + v.offset * v.layout.element.itemsize}" for v in views
        ),
        advances=", ".join(str(v.buffer.nbytes * (v.buffer.space in per_sample)) for v in views),
        calls=", ".join(f"{{f{i}, addresses + {first}}}" for i, first in enumerate(firsts)),
        samples=samples,
    )
    modules = [emit_kernel(f"f{i}", call.kernel, plan.isa) for i, call in enumerate(plan.calls)]
    memory = link_and_run(source, [*modules, emit_driver("driver")], plan.isa, memory, folder)
    for buffer, place in places.items():
        if buffer.space is Space.OUTPUT:
            result = results[buffer.name]
            result.flat = np.frombuffer(memory, result.dtype, result.size, place)
    return results


def lay_out(plan, batches):
    memory, places = bytearray(b"?" * plan.arena_bytes), dict(plan.offsets)
    for buffer in (view.buffer for call in plan.calls for view in call.arguments):
        if buffer not in places:
            places[buffer] = len(memory)
            data = batches[buffer.space][buffer.name] if buffer.data is None else buffer.data
            memory += data.tobytes()
    return memory, places


def link_and_run(source, modules, isa, memory, folder):
    (folder / "main.c").write_text(source)
    for i, module in enumerate(modules):
        (folder / f"{i}.o").write_bytes(compile_object(module, processor_for(isa, ARM)))
    objects = [f"{i}.o" for i in range(len(modules))]
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", "main.c", *objects], cwd=folder, check=True)
    command = ["qemu-aarch64", "-cpu", "max", folder / "a.out"]
    return subprocess.run(command, input=memory, capture_output=True, check=True).stdout
