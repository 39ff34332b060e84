"""ONNX's own shape inference, for tensors below operators that we cannot read.

It runs in a child process, because it aborts on some malformed nodes.
"""

import math
from collections.abc import Mapping
from contextlib import closing

from onnx import GraphProto, ModelProto, ValueInfoProto, helper, shape_inference

from requant.formats.onnx.source import Source
from requant.formats.onnx.tensors import type_code
from requant.ir import TensorType
from requant.support.processes import Child, RuntimeFailedError

_LONGEST_SETTING = 64  # elements of a constant that may decide a shape
_SECONDS = 60


def infer_types(source: Source, inputs: Mapping[str, TensorType]) -> dict[str, ValueInfoProto]:
    """What can be told of the inner tensors, given some of the inputs' types."""
    describe = helper.make_tensor_value_info
    graph = GraphProto(node=source.graph.node, value_info=source.graph.value_info)
    for name in source.inputs:
        type = inputs.get(name)
        fixed = describe(name, type_code(type.dtype), type.shape) if type else None
        graph.input.append(fixed or source.declared[name])
    for name, tensor in source.initializers.items():
        if math.prod(tensor.dims) <= _LONGEST_SETTING and not tensor.external_data:
            graph.initializer.append(tensor)
        else:
            graph.input.append(describe(name, tensor.data_type, tensor.dims))
    model = ModelProto(ir_version=10, opset_import=source.model.opset_import, graph=graph)
    try:
        with closing(Child(_SECONDS)) as child:
            inferred = child.call(_infer, model.SerializeToString())
    except (RuntimeFailedError, OSError):
        return {}
    return {each.name: each for each in GraphProto.FromString(inferred).value_info}


def _infer(model: bytes) -> bytes:
    graph = shape_inference.infer_shapes(model, data_prop=True).graph
    return bytes(GraphProto(value_info=graph.value_info).SerializeToString())
