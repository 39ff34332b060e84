import subprocess

import numpy as np
import pytest

from requant import ops
from requant.formats.c_source import write_c_array
from requant.formats.tflite import write_tflite
from requant.ir import Builder, DType, Model, Quantization, TensorType
from tests.helpers.needs import need_programs

AWKWARD_NAME = 'x */ #error "??/\n\\é'

PROGRAM = """
#include <stdint.h>
#include <stdio.h>
#include "{file}"
int main(void) {{
    printf("%d %.9g %d\\n", (int)((uintptr_t)my_net_data % 16), {scale}, {zero_point});
    fwrite(my_net_data, 1, {size}, stdout);
    return 0;
}}
"""


@pytest.fixture(scope="module")
def flatbuffer():
    b = Builder()
    type = TensorType(DType.INT8, (1, 4), Quantization.per_tensor(0.1, -7))
    x = b.input(AWKWARD_NAME, type)
    y = b.add(ops.Pad(((0, 0), (1, 1))), x, b.constant(3, type.dtype, type.quantization))
    return write_tflite(Model((b.finish([b.add(ops.Add(), y, y)]),)))


def compiled_output(folder, compiler, program):
    need_programs(compiler[0])
    (folder / "main.c").write_text(program)
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-trigraphs"]
    subprocess.run([*compiler, *flags, "main.c", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    ("suffix", "compiler"),
    [(".h", ["gcc", "-std=c99"]), (".h", ["g++", "-std=c++11"]), (".cc", ["g++", "-std=c++11"])],
)
def test_it_compiles_to_the_aligned_model_and_its_scales(tmp_path, flatbuffer, suffix, compiler):
    (tmp_path / f"net{suffix}").write_bytes(write_c_array(flatbuffer, "My net!", suffix))
    spell = str.upper if suffix == ".h" else str.lower
    names = {"scale": "input0_scale", "zero_point": "input0_zero_point", "size": "data_size"}
    constants = {key: spell(f"my_net_{name}") for key, name in names.items()}
    output = compiled_output(tmp_path, compiler, PROGRAM.format(file=f"net{suffix}", **constants))
    first_line, _, data = output.partition(b"\n")
    misalignment, scale, zero_point = first_line.split()
    assert (int(misalignment), np.float32(scale), int(zero_point)) == (0, np.float32(0.1), -7)
    assert data == flatbuffer


def test_the_header_registers_each_operator(tmp_path, flatbuffer):
    (tmp_path / "net.h").write_bytes(write_c_array(flatbuffer, "3", ".h"))
    program = """
    #include <stdio.h>
    #include "net.h"
    struct Resolver { void AddAdd() { puts("add"); } void AddPadV2() { puts("pad"); } } resolver;
    int main() { MODEL_3_ADD_OPERATORS(resolver); printf("%d", MODEL_3_OPERATOR_COUNT); }
    """
    assert compiled_output(tmp_path, ["g++"], program).split() == [b"add", b"pad", b"2"]
