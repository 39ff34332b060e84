"""Holding generated C equal to the primitives' plain meaning, many graphs to a compilation."""

import re
import subprocess
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

from requant import prims
from requant.backends.c.files import source_files
from requant.ir import DType
from requant.numerics.windows import Window
from requant.runtime.oracle import NumPyRuntime
from requant.targets.c import machines
from tests.helpers.engines import Layers
from tests.helpers.needs import need_programs

STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
SANITIZED = ("gcc", *STRICT, "-fsanitize=address,undefined", "-fno-sanitize-recover=all")

_HARNESS = Path(machines.__file__).with_name("harness")

# A board has no sanitizer, so there the bytes on either side of an arena are watched.
_ARENAS = """
#ifdef __thumb__
enum { MARGIN = 256 };
static uint8_t pool[1 << 22] __attribute__((aligned(16)));
static void *take(int bytes)
{
    return (uint8_t *)memset(pool, 0x5A, bytes + 2 * MARGIN) + MARGIN;
}
static int overran(uint8_t *arena, int bytes)
{
    int changed = 0;
    for (int i = 0; i < MARGIN; i++) changed |= pool[i] != 0x5A || arena[bytes + i] != 0x5A;
    return changed;
}
#else
#include <stdlib.h>
#define take(bytes) memset(malloc(bytes), 0x5A, bytes)
#define overran(arena, bytes) (free(arena), 0)
#endif
"""

_RUN = """
    for (int sample = 0; sample < {count}; sample++) {{
        void *arena = take({NAME}_ARENA_BYTES);
        {name}_reset(arena);
        {reads}
        {name}_run(arena);
        {writes}
        if (overran(arena, {NAME}_ARENA_BYTES)) return 1;
    }}
"""


def call(*command, folder, **options):
    need_programs(command[0])
    done = subprocess.run(command, cwd=folder, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return done.stdout


def assert_c_agrees(trials, folder, compiler=SANITIZED, machine=machines.HOST):
    """`trials` holds a graph of primitives, its compiled form and samples, by a C identifier."""
    source, body, data = ['#include "machine.h"', '#include "shared.h"', _ARENAS], [], []
    for name, (graph, compiled, batch) in trials.items():
        files, count = source_files(compiled, name), len(next(iter(batch.values()), [0]))
        shared = files[f"{name}_arithmetic.h"] + files.get(f"{name}_{compiled.core.header}", "")
        (folder / "shared.h").write_text(shared)
        source.append(_joined(name, files))
        body.append(_runs(name, graph, count))
        data += [batch[port][i].tobytes() for i in range(count) for port in graph.inputs]
    (folder / "main.c").write_text("\n".join([*source, "int main(void) {", *body, "}\n"]))
    (folder / "input.bin").write_bytes(b"".join(data))
    if not machine.emulator:
        call("clang", *STRICT, f"-I{_HARNESS}", "-fsyntax-only", "main.c", folder=folder)
    call(*compiler, f"-I{_HARNESS}", "-c", "main.c", folder=folder)
    linker = machine.compiler if machine.emulator else compiler
    call(*linker, "main.o", *machine.support, "-o", "program", folder=folder)
    call(*machine.emulator, folder / "program", folder=folder)
    found, at = (folder / "output.bin").read_bytes(), 0

    for name, (graph, _, batch) in trials.items():
        expected = NumPyRuntime(graph, threads=1).run(batch)
        for sample in zip(*expected.values(), strict=True):
            for values in sample:
                ours = np.frombuffer(found, values.dtype, values.size, at).reshape(values.shape)
                assert_array_equal(ours, values, err_msg=name)
                at += values.nbytes
    assert at == len(found)


def _joined(name, files):
    """One translation unit compiles far faster than many, but needs distinct static names."""
    text = files[f"{name}_constants.h"] + re.sub(r'#include ".*"', "", files[f"{name}.c"])
    statics = r"\b(layer\d+_\w+|cascade\d+|[a-z]+_\d+)\b"
    return files[f"{name}.h"] + re.sub(statics, rf"{name}_\1", text) + "#undef PROFILE\n"


def _runs(name, graph, count):
    def transfers(role, ports, verb):
        return "".join(
            f"machine_{verb}({name}_{role}(arena, {i}), {name.upper()}_{role.upper()}_{i}_BYTES);\n"
            for i in range(len(ports))
        )

    reads = transfers("input", graph.inputs, "read")
    writes = transfers("output", graph.outputs, "write")
    return _RUN.format(name=name, NAME=name.upper(), count=count, reads=reads, writes=writes)


def added(b, x, y):
    wide = [b.add(prims.Convert(DType.INT32), each) for each in (x, y)]
    return b.rescale(b.add(prims.Combine(prims.Function.ADD), *wide), 0.5, zero=-128)


def resnet8():
    b = Layers()
    x = b.conv(b.picture(32, 32, 3), 16, 3)
    for channels, stride in ((16, 1), (32, 2), (64, 2)):
        b.layer = f"block of {channels}"
        branch = b.conv(b.conv(x, channels, 3, stride=stride), channels, 3, zero=0)
        x = added(b, x if stride == 1 else b.conv(x, channels, stride=stride, zero=0), branch)
    return b.finish([x])


def random_network(seed):
    """Tall pictures through windows and shortcuts, which is what cascades are made of."""
    b, rng = Layers(), np.random.default_rng(seed)
    values = [b.picture(int(rng.integers(30, 60)), 3, int(rng.integers(1, 4)))]
    values.append(b.conv(values[0], 6, 3))
    for _ in range(4):
        x, side, stride = values[-1], int(rng.choice([1, 2, 3, 5])), int(rng.choice([1, 1, 1, 2]))
        alike = [each for each in values[:-1] if each.shape == x.shape]
        kind = rng.integers(4)
        if alike and rng.random() < 0.6:
            values.append(added(b, alike[rng.integers(len(alike))], x))
        elif kind == 0:
            values.append(b.depthwise(x, side, stride=stride))
        elif kind == 1:
            window = Window((side, 2), (stride, 1)).same(x.shape[1:3])
            values.append(b.add(prims.WindowAverage(window), x))
        else:
            values.append(b.conv(x, int(rng.choice([6, 6, 9])), side, stride=stride))
    return b.finish(
        [b.conv(values[-1], 2), *(each for each in values[1:-1] if rng.random() < 0.08)]
    )
