"""An ONNX graph in the making, in which each float operator stands between Q/DQ pairs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

from requant.ir import DType, Graph, TensorType, Value

OPSET, IR_VERSION = 21, 10  # the first with 4- and 16-bit codes


class Assembler:
    """Tensors go by name. Set `layer` to the source layer that the next nodes come from."""

    def __init__(self, graph: Graph) -> None:
        self.layer = ""
        self._graph = graph
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._taken = {*graph.inputs, *graph.outputs}
        self._repeats: Counter[str] = Counter()
        self._grids: dict[Value, tuple[str, str]] = {}
        self._reals: dict[Value, str] = {}
        self._stored = {value: port for port, value in graph.inputs.items()}
        self._output_ports = {
            port: self._fresh(port) if port in graph.inputs else port for port in graph.outputs
        }
        self._wanted = {value: self._output_ports[port] for port, value in graph.outputs.items()}

    @staticmethod
    def element_type(dtype: DType) -> int:
        if dtype is DType.INT4:
            return onnx.TensorProto.INT4
        return helper.np_dtype_to_tensor_dtype(dtype.numpy)

    def constant(self, data: npt.ArrayLike, dtype: DType = DType.INT64, name: str = "") -> str:
        array = np.asarray(data, dtype.numpy)
        name = self._fresh(name or f"{self.layer}/constant")
        if dtype is DType.INT4:
            tensor = helper.make_tensor(name, self.element_type(dtype), array.shape, array.ravel())
        else:
            tensor = numpy_helper.from_array(array, name)
        self._constants.append(tensor)
        return name

    def real(self, value: Value) -> str:
        """The tensor that a float operator reads in place of `value`."""
        if not value.is_quantized:
            return self._storage(value)
        if value not in self._reals:
            inputs, name = [self._storage(value), *self._grid(value)], f"{value.name}/real"
            self._reals[value] = self._fresh(name)
            self._append(
                "DequantizeLinear", inputs, [self._reals[value]], axis=value.quantization.axis
            )
        return self._reals[value]

    def compute(
        self, op_type: str, inputs: Sequence[str], results: Sequence[Value], **attributes: Any
    ) -> None:
        """A node whose results, quantized where they have a scale, are `results`."""
        names = [
            self._fresh(f"{y.name}/unrounded") if y.is_quantized else self._claim(y)
            for y in results
        ]
        self._append(op_type, inputs, names, **attributes)
        for name, result in zip(names, results, strict=True):
            if result.is_quantized:
                self.quantize(name, result)

    def quantize(self, real: str, result: Value) -> None:
        inputs, axis = [real, *self._grid(result)], result.quantization.axis
        self._append("QuantizeLinear", inputs, [self._claim(result)], axis=axis)

    def dequantize(self, codes: Value, result: Value) -> None:
        inputs, axis = [self._storage(codes), *self._grid(codes)], codes.quantization.axis
        self._append("DequantizeLinear", inputs, [self._claim(result)], axis=axis)

    def finish(self) -> onnx.ModelProto:
        outputs = []
        for port, value in self._graph.outputs.items():
            name = self._output_ports[port]
            if self._storage(value) != name:
                self._append("Identity", [self._storage(value)], [name])
            outputs.append(_declare(name, value.type))
        inputs = [_declare(port, value.type) for port, value in self._graph.inputs.items()]
        graph = helper.make_graph(self._nodes, self._graph.name, inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="requant"
        )

    def _storage(self, value: Value) -> str:
        if value not in self._stored:
            self._stored[value] = self.constant(value.array, value.dtype, value.name)
        return self._stored[value]

    def _claim(self, value: Value) -> str:
        self._stored[value] = self._wanted.get(value) or self._fresh(value.name)
        return self._stored[value]

    def _grid(self, value: Value) -> tuple[str, str]:
        if value not in self._grids:
            grid = value.quantization
            shape = () if grid.axis is None else (-1,)
            scales = np.reshape(grid.scales, shape)
            zero_points = np.reshape(grid.zero_points, shape)
            self._grids[value] = (
                self.constant(scales, DType.FLOAT32, f"{value.name}/scale"),
                self.constant(zero_points, value.dtype, f"{value.name}/zero_point"),
            )
        return self._grids[value]

    def _append(
        self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> None:
        """An attribute that is None is left out."""
        name = self._fresh(f"{self.layer}/{op_type}")
        self._nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name


def _declare(name: str, type: TensorType) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, Assembler.element_type(type.dtype), type.shape)
