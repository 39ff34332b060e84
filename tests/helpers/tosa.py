"""Holding written TOSA against Arm's tools."""

import subprocess
from importlib import resources

import numpy as np
from numpy.testing import assert_array_equal

from requant import prims
from requant.formats.tosa import read_tosa, to_flatbuffer
from requant.ir import Builder, DType, TensorType, verify
from requant.lowering import TOSA
from requant.lowering.term import Term
from requant.runtime.graph import GraphRuntime
from requant.targets.tosa.compiler import compile_graph
from requant.targets.tosa.verify import run_reference


def graph_of(formula, *operands):
    """A formula over terms as a graph, from x0, x1... to y. Operands are (dtype, shape)."""
    b = Builder()
    b.layer = "layer"
    inputs = (b.input(f"x{i}", TensorType(*operand)) for i, operand in enumerate(operands))
    return b.finish({"y": formula(*(Term(b, value) for value in inputs)).value()})


def rescaled(x, rounding, to, multipliers, shifts, **zero_points):
    width = DType.INT16 if x.dtype is DType.INT64 else DType.INT32
    scales = x.constant(multipliers, width), x.constant(shifts, DType.INT32)
    return x.apply(prims.Rescale(rounding, to, **zero_points), *scales)


def compute(graph, batch, arithmetic=TOSA):
    return GraphRuntime(graph, arithmetic, threads=1, engine="numpy").run(batch)


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    for port in ours:
        assert_array_equal(ours[port], theirs[port], err_msg=port)


def any_codes(graph, count=4, seed=0):
    """Random codes, then a sample of the lowest and one of the highest."""
    rng = np.random.default_rng(seed)
    batch = {}
    for port, value in graph.inputs.items():
        dtype = value.dtype
        low, high = (0, 1) if dtype is DType.BOOL else (dtype.lowest, dtype.highest)
        codes = rng.integers(low, high, (count + 2, *value.shape), endpoint=True)
        codes[-2], codes[-1] = low, high
        batch[port] = codes.astype(dtype.numpy)
    return batch


def assert_exact_in_tosa(graph, batch=None):
    """The graph, its file on the reference model, and that file read back all agree."""
    batch = batch or any_codes(graph)
    program = compile_graph(graph)
    data = to_flatbuffer(program)
    read = verify(read_tosa(data, "model.tosa").graph())
    given = {port: batch[port].astype(value.dtype.numpy) for port, value in read.inputs.items()}
    expected = compute(graph, batch)
    assert_same(run_reference(data, read, given), expected)
    assert_same(compute(read, given), expected)
    return program


def run_tool(name, *arguments, text):
    tool = resources.files("tosa_tools") / "bin" / name
    return subprocess.run([tool, *arguments], input=text, capture_output=True, check=False)


def assert_valid_mlir(*modules):
    text = b"// -----\n".join(modules)
    done = run_tool("tosa-opt", "--split-input-file", "--tosa-validate", text=text)
    assert done.returncode == 0, done.stderr.decode()[:4000]
