"""Small models with state, signals for them, and streaming by hand on the real LiteRT."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from requant import ops
from requant.ir import Builder, DType, Model, Signature, State, TensorType

WIDTH = 8
PAIRS = {"level": "next_level", "last": "next_last"}


def floats(*shape):
    return TensorType(DType.FLOAT32, shape)


def leaky_filter(*, leak=0.9, variables=False, initial=None):
    """`level` sums features, and `last` delays the input. They are paired only as variables."""
    b, rng = Builder(), np.random.default_rng(0)
    x, level = b.input("x", floats(1, WIDTH)), b.input("level", floats(1, 6))
    last = b.input("last", floats(1, WIDTH))

    def dense(x, units):
        weights = rng.normal(size=(units, x.shape[1])) / 3
        return b.add(ops.FullyConnected(), x, b.constant(weights))

    features = b.add(ops.RELU, dense(x, 6))
    total = b.add(ops.Add(), b.add(ops.Mul(), level, b.constant([leak])), features, name="sum")
    y = b.add(ops.Add(), dense(total, 4), dense(last, 4), name="y")
    states = [State("level", "next_level", True, initial), State("last", "next_last", True)]
    outputs = {"y": y, "next_level": total, "next_last": x}
    graph = b.finish(outputs, states=states if variables else ())
    ports = tuple(graph.public_inputs), tuple(graph.public_outputs)
    return Model((graph,), (Signature("serving_default", 0, *ports),))


def random_steps(steps, seed=0):
    return np.random.default_rng(seed).normal(size=(steps, WIDTH)).astype(np.float32)


def stream_on_litert(path, x, pairs=None):
    """The real values of y. The codes of each state are fed back as they are."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    step = interpreter.get_signature_runner()
    inputs, (scale, zero) = step.get_input_details(), step.get_output_details()["y"]["quantization"]

    def codes(values, port):
        (scale, zero), dtype = inputs[port]["quantization"], inputs[port]["dtype"]
        if not scale:
            return values.astype(dtype)
        limits = np.iinfo(dtype)
        return np.clip(np.rint(values / np.float32(scale)) + zero, limits.min, limits.max).astype(
            dtype
        )

    carried, ys = {port: codes(np.zeros(inputs[port]["shape"]), port) for port in pairs or {}}, []
    for row in x:
        found = step(x=codes(row[None], "x"), **carried)
        carried = {port: found[pairs[port]] for port in carried}
        ys.append(found["y"][0])
    return (np.array(ys, np.float32) - zero) * np.float32(scale or 1)


def sqnr_db(wanted, found):
    return 10 * np.log10(wanted.var() / np.mean(np.square(found - wanted)))
