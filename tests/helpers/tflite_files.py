"""TFLite files made straight from the schema, as other tools spell them, and LiteRT to run them."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tfl
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from requant.formats.tflite.schema import operator_name


class RawFile:
    """Tensors and operators go into the subgraph that was begun last."""

    def __init__(self):
        self.model = tfl.ModelT(3, [], [], buffers=[tfl.BufferT()], metadata=[], signatureDefs=[])
        self.begin()

    def begin(self):
        self.graph = tfl.SubGraphT([], [], [], [])
        self.model.subgraphs.append(self.graph)
        return len(self.model.subgraphs) - 1

    def tensor(self, shape, dtype="float32", name=None, scale=None, zero_point=0, **fields):
        index = len(self.graph.tensors)
        tensor = tfl.TensorT(list(shape), getattr(tfl.TensorType, dtype.upper()), **fields)
        tensor.name = name or f"t{index}"
        if scale is not None:
            tensor.quantization = tfl.QuantizationParametersT(scale=[scale], zeroPoint=[zero_point])
        self.graph.tensors.append(tensor)
        return index

    def buffer(self, data):
        self.model.buffers.append(tfl.BufferT(np.frombuffer(data, np.uint8)))
        return len(self.model.buffers) - 1

    def input(self, shape, dtype="float32", name="x", **fields):
        self.graph.inputs.append(self.tensor(shape, dtype, name, **fields))
        return self.graph.inputs[-1]

    def constant(self, values, dtype="int32", **fields):
        data = np.array(values, dtype)
        return self.tensor(data.shape, dtype, buffer=self.buffer(data.tobytes()), **fields)

    def operator(self, kind, inputs, outputs, options=None, **fields):
        """`kind` is a builtin's name or number, or else a custom operator's name."""
        builtin = kind if isinstance(kind, int) else getattr(tfl.BuiltinOperator, kind, None)
        custom = kind if builtin is None else None
        builtin = tfl.BuiltinOperator.CUSTOM if custom else builtin
        version = 2 if kind == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(
            tfl.OperatorCodeT(min(builtin, 127), custom, version, builtin)
        )
        operator = tfl.OperatorT(len(self.model.operatorCodes) - 1, inputs, outputs, **fields)
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(tfl.BuiltinOptions, type(options).__name__[:-1])
        self.graph.operators.append(operator)

    def apply(self, kind, inputs, shape=(), options=None, **fields):
        """An operator with one result. `fields` describe that."""
        result = self.tensor(shape, **fields)
        self.operator(kind, list(inputs), [result], options)
        return result

    def finish(self, *outputs):
        self.graph.outputs = list(outputs)
        return packed(self.model)


def running_total(dtype):
    """A variable starts at 10, and each input is added to it: that is `sum`. The output is -sum."""
    f = RawFile()
    main, options = f.graph, tfl.VarHandleOptionsT("", "total")
    initializer = f.begin()
    handle = f.apply("VAR_HANDLE", [], options=options, dtype="resource")
    f.operator("ASSIGN_VARIABLE", [handle, f.constant([10], dtype)], [])
    f.graph = main
    f.operator("CALL_ONCE", [], [], tfl.CallOnceOptionsT(initializer))
    handle = f.apply("VAR_HANDLE", [], options=options, dtype="resource")
    operands = f.input([1], dtype), f.apply("READ_VARIABLE", [handle], [1], dtype=dtype)
    total = f.apply("ADD", operands, [1], tfl.AddOptionsT(), dtype=dtype, name="sum")
    f.operator("ASSIGN_VARIABLE", [handle, total], [])
    minus_one = f.constant([-1], dtype)
    return f.finish(f.apply("MUL", [total, minus_one], [1], tfl.MulOptionsT(), dtype=dtype))


def plain_rnn():
    """An operator that requant does not know, with its state in a variable tensor."""
    f, rng = RawFile(), np.random.default_rng(0)
    x = f.apply("TANH", [f.input([1, 8])], [1, 8])
    weights = (f.constant(rng.normal(size=each) / 3, "float32") for each in ((4, 8), (4, 4), 4))
    operands = [x, *weights, f.tensor([1, 4], name="hidden", isVariable=True)]
    y = f.apply("RNN", operands, [1, 4], tfl.RNNOptionsT(tfl.ActivationFunctionType.TANH))
    return f.finish(f.apply("LOGISTIC", [y], [1, 4], name="y"))


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpacked(data):
    return tfl.ModelT.InitFromPackedBuf(data)


def operators(data):
    """The first subgraph's operators, as (name, version)."""
    model = unpacked(data)
    codes = (model.operatorCodes[each.opcodeIndex] for each in model.subgraphs[0].operators)
    return [(operator_name(code), code.version) for code in codes]


def interpreter(data, delegate=False):
    resolver = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_REF
    return Interpreter(model_content=data, experimental_op_resolver_type=resolver, num_threads=1)


def run(data, *inputs, delegate=False):
    """The outputs in order. The inputs are resized where the file allows it."""
    runtime = interpreter(data, delegate)
    ports = list(zip(runtime.get_input_details(), map(np.asarray, inputs), strict=True))
    for port, array in ports:
        if tuple(port["shape"]) != array.shape:
            runtime.resize_tensor_input(port["index"], array.shape, strict=True)
    runtime.allocate_tensors()
    for port, array in ports:
        runtime.set_tensor(port["index"], array)
    runtime.invoke()
    return [runtime.get_tensor(port["index"]) for port in runtime.get_output_details()]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def random_inputs(graph, batch=1, seed=0):
    """An array for each input: reals within 1 of zero, or any codes."""
    rng, arrays = np.random.default_rng(seed), []
    for port, value in graph.public_inputs.items():
        shape = (batch, *value.shape[1:]) if port in graph.open_batch else value.shape
        low, high = (-1, 1) if value.dtype.is_float else (value.dtype.lowest, value.dtype.highest)
        arrays.append(rng.uniform(low, high, shape).astype(value.dtype.numpy))
    return arrays
