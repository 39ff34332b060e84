"""The shared cases as integer graphs, with scales drawn at random within the kernels' rules.

This does without the quantizer, so that it reaches scales which the quantizer would not choose.
"""

from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Builder, DType, Quantization, TensorType
from requant.ops.evaluation import evaluate
from tests.helpers.cases import CASES, float_graph, float_samples

SHARE_A_SCALE = (
    ops.Movement,
    ops.Pool,
    ops.Resize,
    ops.Minimum,
    ops.Maximum,
    ops.ReduceMin,
    ops.ReduceMax,
    ops.Select,
    ops.Neg,
)

FIXED_RESULTS = {
    ops.Softmax: (1 / 256, -128),
    ops.Logistic: (1 / 256, -128),
    ops.Tanh: (1 / 128, 0),
    ops.L2Normalize: (1 / 128, 0),
    ops.LogSoftmax: (1 / 16, 127),
}

TYPED_CASES = [(case, dtype) for case in CASES for dtype in case.types]
"""Every case in every type that it has."""


@dataclass(frozen=True)
class Scheme:
    """Random scales rarely tell two formulas apart.

    Powers of two produce ties, which show the rounding. Short decimals produce ratios a hair from a
    tie, which show the precision in which a kernel works out its multiplier.
    """

    activations: DType = DType.INT8
    power_of_two: bool = False
    weights: DType = DType.INT8
    per_channel: bool = True
    bias: DType | None = None
    """By default int64 for int16 activations, and int32 otherwise."""
    decimal: bool = False
    spread: float = 1.5
    """Each range is stretched or shrunk by up to this factor."""


def integer_graph(case, scheme=Scheme(), seed=0):
    """`float_graph(case, seed)` quantized, with the same names."""
    rng = np.random.default_rng(seed)
    source = float_graph(case, seed)
    (node,) = source.nodes
    types = _operand_types(case, node, scheme, rng)
    b = Builder()
    b.layer = case.name
    operands = [_retyped(b, value, type) for value, type in zip(node.inputs, types, strict=True)]
    like = [_result_type(case, source, types[0], scheme, rng)] * len(node.outputs)
    return b.finish(b.add_many(case.op, *operands, like=like, names=list(source.outputs)))


def code_samples(case, graph, count=8, seed=1):
    """A batch for `integer_graph`: any codes at all, unless the operator has a narrower domain."""
    rng = np.random.default_rng(seed)
    batch = {}
    for port, value in graph.inputs.items():
        operand = case.operands[int(port[1:])]
        if value.is_quantized:
            batch[port] = rng.choice(codes_in_domain(operand, value), (count, *value.shape))
        else:
            batch[port] = operand.draw(rng, count)
    return batch


def codes_in_domain(operand, value):
    codes = np.arange(value.dtype.lowest, value.dtype.highest + 1)
    if operand.low > 0:
        codes = codes[codes > value.zero_point]
    if operand.high < 0:
        codes = codes[codes < value.zero_point]
    return codes.astype(value.dtype.numpy)


def _retyped(b, value, type):
    if not value.is_constant:
        return b.input(value.name, TensorType(type.dtype, value.shape, type.quantization))
    data = type.quantization.quantize(value.array, type.dtype) if type.quantization else value.array
    return b.constant(data, type.dtype, type.quantization, name=value.name)


def _operand_types(case, node, scheme, rng):
    dtype = scheme.activations
    shared = _covering(-4, 4, dtype, scheme, rng, symmetric=isinstance(case.op, ops.Neg))
    types = []
    for operand in case.operands:
        if not operand.dtype.is_float:
            types.append(TensorType(operand.dtype, ()))
        elif isinstance(case.op, SHARE_A_SCALE):
            types.append(shared)
        else:
            types.append(_covering(operand.low, operand.high, dtype, scheme, rng))
    if isinstance(case.op, ops.Weighted):
        types[1:] = _weight_types(node, types[0], scheme, rng)[: len(types) - 1]
    if isinstance(case.op, ops.Prelu) and dtype is DType.INT16:
        types[1] = _covering(-1, 1, DType.INT8, scheme, rng)
    return types


def _weight_types(node, x, scheme, rng):
    axis, bias_axis = node.op.channel_axis, 0
    if scheme.activations is DType.UINT8:
        weights = _covering(-1, 1, DType.UINT8, scheme, rng)
    elif scheme.per_channel:
        channels = range(node.output.shape[-1])
        scales = [_scale(1 / scheme.weights.highest, scheme, rng) for _ in channels]
        weights = TensorType(scheme.weights, (), Quantization.per_channel(scales, axis))
    else:
        weights = _covering(-1, 1, scheme.weights, scheme, rng, symmetric=True)
    scales = x.quantization.scale * np.array(weights.quantization.scales)
    if weights.quantization.axis is None:
        quantization = Quantization.per_tensor(scales[0])
    else:
        quantization = Quantization.per_channel(scales, bias_axis)
    usual = DType.INT64 if scheme.activations is DType.INT16 else DType.INT32
    return [weights, TensorType(scheme.bias or usual, (), quantization)]


def _result_type(case, source, first, scheme, rng):
    dtype = scheme.activations
    result = source.nodes[0].outputs[0]
    if not result.dtype.is_float:
        return result.type
    if isinstance(case.op, SHARE_A_SCALE):
        return first
    if type(case.op) in FIXED_RESULTS:
        scale, zero_point = FIXED_RESULTS[type(case.op)]
        fixed = (2**-15, 0) if dtype is DType.INT16 else (scale, zero_point + dtype.lowest + 128)
        return TensorType(dtype, (), Quantization.per_tensor(*fixed))
    sample = {port: each[0] for port, each in float_samples(case, 1).items()}
    values = evaluate(source, sample)[result.name]
    return _covering(values.min(), values.max(), dtype, scheme, rng)


def _covering(low, high, dtype, scheme, rng, *, symmetric=False):
    low, high = min(low, 0), max(high, 0)
    if symmetric or dtype is DType.INT16:
        scale, zero_point = max(-low, high) / dtype.highest, 0
    else:
        scale = (high - low) / 255
        zero_point = dtype.lowest + round(-low / scale) + rng.integers(-20, 20)
    zero_point = np.clip(zero_point, dtype.lowest, dtype.highest)
    return TensorType(dtype, (), Quantization.per_tensor(_scale(scale, scheme, rng), zero_point))


def _scale(usual, scheme, rng):
    scale = usual * scheme.spread ** rng.uniform(-1, 1)
    if scheme.decimal:
        return float(f"{scale:.0e}")
    return 2 ** np.round(np.log2(scale)) if scheme.power_of_two else scale
