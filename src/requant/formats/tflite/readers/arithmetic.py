"""Arithmetic and conversions that take more than a row of the table."""

from requant import ops
from requant.formats.tflite.readers.layer import Layer, Results, reads
from requant.formats.tflite.schema import only_if
from requant.numerics.quantization import nudged_grid


@reads("SELECT_V2")
def _select(layer: Layer) -> Results:
    return layer.finish(ops.Select(), layer.operand(1), layer.operand(2), layer.operand(0))


@reads("SELECT")
def _select_rows(layer: Layer) -> Results:
    """A condition of rank 1 chooses along the first axis, where NumPy would take the last."""
    condition, if_true, if_false = (layer.operand(index) for index in range(3))
    if condition.rank == 1 and if_true.rank > 1:
        column = ops.Reshape(condition.shape + (1,) * (if_true.rank - 1))
        condition = layer.b.add(column, condition)
    return layer.finish(ops.Select(), if_true, if_false, condition)


@reads("ADD_N")
def _add_all(layer: Layer) -> Results:
    total, terms = layer.operand(0), layer.operands_from(1)
    only_if(terms and not total.is_quantized)
    *middle, last = terms
    for term in middle:
        total = layer.b.add(ops.Add(), total, term)
    return layer.finish(ops.Add(), total, last)


@reads("POW")
def _power(layer: Layer) -> Results:
    x, exponent = layer.operand(0), layer.constant(1)
    only_if(x.dtype.is_float and exponent.size == 1 and exponent.ndim <= x.rank)
    if exponent.item() == 3:
        return layer.finish(ops.Mul(), layer.b.add(ops.Square(), x), x)
    known = {2: ops.Square(), 0.5: ops.Sqrt(), -0.5: ops.Rsqrt()}
    only_if(exponent.item() in known)
    return layer.finish(known[exponent.item()], x)


@reads("CAST")
def _cast(layer: Layer) -> Results:
    return layer.finish(ops.Cast(layer.types[0].dtype), layer.operand(0))


@reads("FAKE_QUANT")
def _fake_quant(layer: Layer) -> Results:
    options = layer.options("FakeQuant")
    only_if(2 <= options.numBits <= 16 and 0 < options.max - options.min < 1e38)
    grid = nudged_grid(options.min, options.max, options.numBits, options.narrowRange)
    return layer.finish(ops.FakeQuant(*grid), layer.operand(0))
