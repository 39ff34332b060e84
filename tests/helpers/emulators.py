"""Running generated code on emulators of processors that this machine lacks.

The kernels are linked into a program that holds all memory, runs the driver, and gives it back.
"""

import platform
import subprocess
from pathlib import Path

import numpy as np

from requant.backends.llvm.buffers import Space
from requant.backends.llvm.codegen import emit_kernel
from requant.backends.llvm.jit import compile_object, processor_for
from requant.backends.llvm.pipeline import make_schedule
from requant.backends.llvm.routines import emit_driver
from requant.runtime.batches import empty_batch
from tests.helpers.needs import missing, need_programs

ARM, X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"

PROGRAM = """
extern char memory[], {functions};
__asm__(".data; .balign 64; memory: .incbin \\"memory.bin\\"; .text");
long driver(long, long, void *);
long write(int, const void *, unsigned long);
static long places[][3] = {{{places}}};
static char *addresses[sizeof places / sizeof *places], *bases[] = {{memory}};
static void *calls[][2] = {{{calls}}};
static void *tables[] = {{calls, (void *)(sizeof calls / sizeof *calls),
                         addresses, (void *)(sizeof places / sizeof *places), places, bases}};
int main(void) {{
    long status = driver(0, {samples}, tables);
    return status != 0 || write(1, memory, {result_bytes}) != {result_bytes};
}}
"""

BOCHS_SETTINGS = """
cpu: model=tigerlake, reset_on_triple_fault=0
memory: guest=256, host=256
romimage: file=rom.bin
com1: enabled=1, mode=file, dev=results.bin
display_library: term
speaker: enabled=0
sound: driver=dummy
log: log.txt
"""


def run_on_arm(graph, isa, batch, folder):
    """Under qemu-user."""
    need_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    sources, results = write_program(graph, isa, ARM, batch, folder)
    call(folder, "aarch64-linux-gnu-gcc", "-static", *sources)
    return filled(results, call(folder, "qemu-aarch64", "-cpu", "max", "a.out"))


def run_on_bochs(graph, isa, batch, folder):
    """qemu knows no AVX-512. Bochs does, but it is a whole PC, so the program goes into its ROM."""
    need_programs("gcc", "bochs")
    if platform.machine() != "x86_64":
        missing("the compiler is not one for x86-64")
    sources, results = write_program(graph, isa, X86, batch, folder)
    bare = "gcc", "-nostdlib", "-static", "-fno-pie", "-Wl,--build-id=none"
    start_up = Path(__file__).with_name("bare_pc.S")
    call(folder, *bare, "-Wl,-Ttext=0x200000", start_up, *sources, "-o", "program")
    call(folder, "objcopy", "-O", "binary", "program", "program.bin")
    call(folder, *bare, "-DROM", "-Wl,-Ttext=0", start_up, "-o", "rom")
    call(folder, "objcopy", "-O", "binary", "-j", ".text", "rom", "rom.bin")
    (folder / "settings").write_text(BOCHS_SETTINGS)
    # Its debugger waits for a "c", and it ends with status 1 even when all went well.
    command = "env", "TERM=vt100", "bochs", "-q", "-f", "settings"
    subprocess.run(command, cwd=folder, input=b"c\n", capture_output=True, timeout=300)
    assert "shutdown requested" in (folder / "log.txt").read_text()
    return filled(results, (folder / "results.bin").read_bytes())


def call(folder, *command):
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout


def write_program(graph, isa, triple, batch, folder):
    """The names of its files, and room for the results with which its memory starts."""
    schedule, samples = make_schedule(graph, isa), len(next(iter(batch.values())))
    results = empty_batch(graph.outputs, samples)
    memory, places = lay_out(schedule, batch, results)
    views = [view for call in schedule.calls for view in call.arguments]
    firsts = np.cumsum([0, *(len(call.arguments) for call in schedule.calls[:-1])])
    numbers = {kernel: i for i, kernel in enumerate({call.kernel: 0 for call in schedule.calls})}
    offsets = (places[v.buffer] + v.offset * v.layout.element.itemsize for v in views)
    advances = (v.buffer.nbytes * (v.buffer.space in (Space.INPUT, Space.OUTPUT)) for v in views)
    source = PROGRAM.format(
        functions=", ".join(f"f{i}[]" for i in numbers.values()),
        places=", ".join(map("{{0, {}, {}}}".format, offsets, advances)),
        calls=", ".join(
            f"{{f{numbers[call.kernel]}, addresses + {first}}}"
            for call, first in zip(schedule.calls, firsts, strict=True)
        ),
        samples=samples,
        result_bytes=sum(each.nbytes for each in results.values()),
    )
    (folder / "main.c").write_text(source)
    (folder / "memory.bin").write_bytes(memory)
    modules = [*(emit_kernel(f"f{i}", k, isa) for k, i in numbers.items()), emit_driver("driver")]
    for i, module in enumerate(modules):
        (folder / f"{i}.o").write_bytes(compile_object(module, processor_for(isa, triple)))
    return ["main.c", *(f"{i}.o" for i in range(len(modules)))], results


def lay_out(schedule, batch, results):
    """The results, the arena, and then the rest. What nothing has written yet is not zero."""
    memory, starts = bytearray(), {}
    for port, result in results.items():
        starts[port] = len(memory)
        memory += b"?" * result.nbytes
    places = {buffer: len(memory) + offset for buffer, offset in schedule.arena.offsets.items()}
    memory += b"?" * schedule.arena.nbytes
    for buffer in (view.buffer for call in schedule.calls for view in call.arguments):
        if buffer.space is Space.OUTPUT:
            places[buffer] = starts[buffer.name]
        elif buffer not in places:
            places[buffer] = len(memory)
            memory += (batch[buffer.name] if buffer.data is None else buffer.data).tobytes()
    return memory, places


def filled(results, data):
    start = 0
    for result in results.values():
        result.flat = np.frombuffer(data, result.dtype, result.size, start)
        start += result.nbytes
    return results
