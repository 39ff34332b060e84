"""Operators that make constants, and those that are computed only on constants.

Exporters use the latter for shapes, masks and tables of positions.
"""

import math
from collections.abc import Callable

import numpy as np

from requant.formats.folding import from_front
from requant.formats.onnx.call import ANY_TYPE, Call, reads
from requant.formats.onnx.tensors import Declined, element
from requant.ir import Array, DType, Value, expect

_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Atan": np.arctan,
    "Mod": np.mod,
}


def _constant_operands(n: Call) -> list[Array]:
    if not all(x is None or x.is_constant for x in n.operands):
        raise Declined("it is supported only on constants")
    return [x.array for x in n.operands if x]


@reads("Constant", types=ANY_TYPE)
def constant(n: Call) -> Value:
    expect(len(n.node.attribute) == 1, "it must have one value")
    name = n.node.attribute[0].name
    if name == "value":
        tensor = n.attribute(name)
        value = n.b.constant(n.tensors.decode(tensor))
        n.b.elements[value] = element(tensor.data_type)
        return value
    if not name.startswith(("value_float", "value_int")):
        raise Declined(f"a {name} is not supported")
    return n.b.constant(n.attribute(name), DType.FLOAT32 if "float" in name else DType.INT64)


@reads("Shape", types=ANY_TYPE)
def shape(n: Call) -> Value:
    return n.b.constant(n.x.shape[n.attribute("start") : n.attribute("end")], DType.INT64)


@reads("Size", types=ANY_TYPE)
def size(n: Call) -> Value:
    return n.b.constant(n.x.type.size, DType.INT64)


@reads("ConstantOfShape", types=ANY_TYPE)
def constant_of_shape(n: Call) -> Value:
    tensor = n.attribute("value")
    fill = np.zeros((), np.float32) if tensor is None else n.tensors.decode(tensor).reshape(())
    return n.filled(tuple(n.integers("shape", 0) or ()), fill, DType.of(fill))


@reads("Range", types=ANY_TYPE)
def arange(n: Call) -> Value:
    start, stop, step = (n.constant(index).item() for index in range(3))
    count = max(math.ceil((stop - start) / step), 0)
    n.b.allot(DType.INT64, (count,))
    return n.b.constant(start + step * np.arange(count), n.x.dtype)


@reads(*_ELEMENTWISE, types=ANY_TYPE)
def elementwise(n: Call) -> Value:
    arrays = _constant_operands(n)
    n.b.allot(n.x.dtype, np.broadcast_shapes(*(array.shape for array in arrays)))
    function = np.fmod if n.attribute("fmod") else _ELEMENTWISE[n.kind]
    return n.b.constant(function(*arrays), n.x.dtype)


@reads("CumSum", types=ANY_TYPE)
def cumulative_sum(n: Call) -> Value:
    x, axis = _constant_operands(n)
    along = from_front(int(axis.item()), x.ndim)
    flipped = (along,) if n.attribute("reverse") else ()
    totals = np.flip(np.flip(x, flipped).cumsum(along), flipped)
    return n.b.constant(totals - x if n.attribute("exclusive") else totals, n.x.dtype)


@reads("ReduceProd", types=ANY_TYPE)
def product(n: Call) -> Value:
    x = _constant_operands(n)[0]
    axes = n.integers("axes", 1) or ([] if n.attribute("noop_with_empty_axes") else range(x.ndim))
    return n.b.constant(x.prod(tuple(axes), keepdims=bool(n.attribute("keepdims", 1))), n.x.dtype)


@reads("NonZero", types=ANY_TYPE)
def non_zero(n: Call) -> Value:
    (x,) = _constant_operands(n)
    n.b.allot(DType.INT64, (x.ndim, int(np.count_nonzero(x))))
    return n.b.constant(np.argwhere(x).T, DType.INT64)


@reads("ScatterND", types=ANY_TYPE)
def scatter(n: Call) -> Value:
    x, indices, updates = _constant_operands(n)
    n.choice("reduction", "none", ["none"])
    n.b.allot(n.x.dtype, x.shape)
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return n.b.constant(result)
