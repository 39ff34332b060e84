"""The conformance cases in the onnx package, run through our reader and LiteRT."""

import re
from pathlib import Path

import onnx
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import numpy_helper

from requant.formats.onnx import read_onnx
from requant.ir import verify
from requant.options import ReadOptions
from requant.passes import simplify
from requant.support.diagnostics import collect_remarks
from requant.support.errors import UnsupportedError
from requant.targets.base import WriteOptions
from requant.targets.tflite import LITERT

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
CASES = sorted(
    path.parent
    for suite in ("node", "pytorch-converted", "pytorch-operator")
    for path in (DATA / suite).glob("*/model.onnx")
)


def recorded(case, kind):
    count = len(list(case.glob(f"test_data_set_0/{kind}_*.pb")))
    return [onnx.load_tensor(case / f"test_data_set_0/{kind}_{i}.pb") for i in range(count)]


def read_case(case, path, *, bind_all=False):
    """The case's model and its inputs. An input that must be constant takes its recorded value."""
    model = onnx.load(case / "model.onnx")
    stored = {tensor.name for tensor in model.graph.initializer}
    names = [each.name for each in model.graph.input if each.name not in stored]
    while True:
        onnx.save(model, path)
        try:
            with collect_remarks():
                read = read_onnx(path, ReadOptions(keep_layout=True))
        except UnsupportedError as error:
            needed = set(re.findall(r"its input (\S+) must be constant", str(error))) & set(names)
            needed = set(names) if bind_all else needed
            needed -= {tensor.name for tensor in model.graph.initializer}
            if not needed:
                raise
            for name in needed:
                tensor = recorded(case, "input")[names.index(name)]
                tensor.name = name
                model.graph.initializer.append(tensor)
        else:
            inputs = dict(zip(names, recorded(case, "input"), strict=True))
            return read, {name: numpy_helper.to_array(inputs[name]) for name in read.graph().inputs}


def run_as_tflite(model, inputs):
    """The outputs, in order, of the model converted to TFLite."""
    with collect_remarks():
        flatbuffer = LITERT.write(model.map(verify).map(simplify), WriteOptions())
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=flatbuffer, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    for port, detail in zip(model.graph().inputs, interpreter.get_input_details(), strict=True):
        interpreter.set_tensor(detail["index"], inputs[port].astype(detail["dtype"]))
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]
