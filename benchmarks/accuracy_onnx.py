"""Quantize an ONNX model with a peer, or save what ONNX Runtime computes with the result.

python accuracy_onnx.py nncf|onnxruntime MODEL SAMPLES.npy OUT.onnx
python accuracy_onnx.py run MODEL QUANTIZED SAMPLES.npy OUT.npy

`accuracy_peers.py` runs this in the peer's own environment. Arrays of pictures are NHWC.
"""

import sys
from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnxruntime

OPSET_WITH_CHANNEL_SCALES = 13


def by_nncf(model, out, feeds):
    import nncf

    has_attention = any(node.op_type == "Softmax" for node in model.graph.node[:-1])
    kind = nncf.ModelType.TRANSFORMER if has_attention else None
    settings = {"preset": nncf.QuantizationPreset.MIXED, "model_type": kind}
    quantized = nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), **settings)
    onnx.save(quantized, out)


def by_onnxruntime(model, out, feeds):
    from onnxruntime import quantization

    class Reader:
        get_next = partial(next, iter(feeds), None)

    quantization.quantize_static(model, out, Reader(), per_channel=True)


def with_float_operands(path):
    """How many operators of each kind read a computed tensor that was not rounded."""
    nodes = onnx.load(path).graph.node
    unrounded = {y for node in nodes if not node.op_type.endswith("Linear") for y in node.output}
    unrounded -= {y for node in nodes if node.op_type == "Constant" for y in node.output}
    readers = (node for node in nodes if unrounded.intersection(node.input))
    return Counter(node.op_type for node in readers if node.op_type != "QuantizeLinear")


def feeds(model, path):
    port = model.graph.input[0].name
    return [{port: np.ascontiguousarray(x.transpose(2, 0, 1)[None])} for x in np.load(path)]


def quantize(peer, path, samples, out):
    model = onnx.load(path)
    if model.opset_import[0].version < OPSET_WITH_CHANNEL_SCALES:
        model = onnx.version_converter.convert_version(model, OPSET_WITH_CHANNEL_SCALES)
    {"nncf": by_nncf, "onnxruntime": by_onnxruntime}[peer](model, out, feeds(model, samples))


def run(model, quantized, samples, out):
    pictures = feeds(onnx.load(model), samples)
    # Unfused, each operator computes exactly: fused int8 kernels can saturate on AVX2.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(each, options) for each in (model, quantized)]
    np.save(out, [[each.run(None, feed)[0] for feed in pictures] for each in sessions])
    print(", ".join(f"{n} {kind}" for kind, n in with_float_operands(quantized).most_common()))


if __name__ == "__main__":
    verb, *paths = sys.argv[1:]
    (run if verb == "run" else partial(quantize, verb))(*paths)
