"""What a graph means, computed by the plain NumPy meaning of each node."""

from collections.abc import Mapping

import numpy as np

from requant.ir import Array, Graph, Value


def real_values(constant: Value) -> Array:
    quantization = constant.type.quantization
    return quantization.dequantize(constant.array) if quantization else constant.array


def evaluate(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs of a float graph for one sample. It is slow, and meant to be obviously right."""
    known = {value: inputs[port] for port, value in graph.inputs.items()}

    def read(value: Value) -> Array:
        return real_values(value) if value.is_constant else known[value]

    for node in graph.nodes:
        results = node.op.results(*map(read, node.inputs))
        known.update(zip(node.outputs, map(np.asarray, results), strict=True))
    return {port: read(value) for port, value in graph.outputs.items()}
