"""Small ONNX models written as text, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose
from onnx import numpy_helper

from requant import ops
from requant.formats.onnx import read_onnx
from requant.ir import verify
from requant.options import ReadOptions
from requant.passes.batch import with_batch_size

onnxruntime.set_default_logger_severity(4)


def make_model(inputs, body, outputs="float y", *, opset=17, **constants):
    """A tuple among `constants` is the shape of seeded weights; a list is int64; else an array."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]>'
    model = onnx.parser.parse_model(f"{header} test ({inputs}) => ({outputs}) {{ {body} }}")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    random = np.random.default_rng(0)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = random.normal(scale=0.3, size=value).astype(np.float32)
        elif isinstance(value, float):
            value = np.float32(value)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def save_model(folder, *args, **options):
    path = folder / "model.onnx"
    onnx.save(make_model(*args, **options), path)
    return path


def read_graph(path, **options):
    return verify(read_onnx(path, ReadOptions(**options)).graph())


def run_onnxruntime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def check_meaning(path, batch=1, tolerance=1e-4):
    """The model's graph, having checked it against ONNX Runtime on seeded noise."""
    graph = read_graph(path, keep_layout=True)
    sized = with_batch_size(graph, batch)
    random = np.random.default_rng(1)
    inputs = {
        port: random.normal(scale=2, size=x.shape).astype(x.dtype.numpy)
        for port, x in sized.inputs.items()
    }
    found = ops.evaluate(sized, inputs).values()
    for ours, theirs in zip(found, run_onnxruntime(path, inputs), strict=True):
        assert ours.shape == theirs.shape
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    return graph


def kinds(graph):
    return [node.op.name for node in graph.nodes]
