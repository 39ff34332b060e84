"""Epilogues: a statement for each elementwise primitive.

A value is held in 32 bits wherever its bounds allow. Signed arithmetic is written only where they
prove that it cannot overflow; what may wrap is computed unsigned.
"""

from collections.abc import Callable, Mapping

import numpy as np

from requant import ops, prims
from requant.backends.c.function import CFunction, Position
from requant.backends.c.source import AffineIndex, Register, Scalar, c_type, literal, plus
from requant.ir import Array, DType, Node, Registry, Value
from requant.numerics import tables
from requant.numerics.rounding import Rounding
from requant.prims.bounds import CodeRange, unwrapped_bounds


class CEpilogue:
    """The values of a group at one position. An operand is loaded when it is first asked for."""

    def __init__(self, f: CFunction, position: Position) -> None:
        self.f, self.position = f, position
        self.known: dict[Value, Scalar] = {}

    def __getitem__(self, value: Value) -> Scalar:
        if value not in self.known:
            self.known[value] = self.f.load(value, self.position)
        return self.known[value]


def finish(f: CFunction, position: Position, known: Mapping[Value, Scalar]) -> None:
    """Take what is known, such as the anchor's result, through the epilogue, and store the end."""
    e = CEpilogue(f, position)
    e.known.update(known)
    for node in f.group.epilogue:
        if node.output in known:
            continue
        rule = _EXPRESSIONS.find(node.op)
        assert rule, node.op
        expression, register = rule(node, e), f.register_of(node.output)
        if isinstance(expression, Scalar) and expression.register is register:
            e.known[node.output] = expression
        elif register is Register.INT32 and node.output.dtype is DType.INT64:
            e.known[node.output] = f.let(register, f"({register})({expression})")
        else:
            qualifier = "volatile" if _could_contract(node, f) else "const"
            e.known[node.output] = f.let(register, expression, qualifier)
    f.store(position, e[f.group.result])


def _could_contract(node: Node, f: CFunction) -> bool:
    """Compilers may fuse a float product with a sum, and so skip a rounding."""
    sums = prims.Combine(prims.Function.ADD), prims.Combine(prims.Function.SUBTRACT)
    is_added = any(each.op in sums and node.output in each.inputs for each in f.group.epilogue)
    return node.output.dtype.is_float and is_added


_EXPRESSIONS: Registry[Callable[..., Scalar | str]] = Registry()


def _clamped(x: object, register: Register, low: int, high: int) -> str:
    if register is Register.INT32 and CodeRange(low, high).fits(DType.INT32):
        return f"clamp32({x}, {literal(low)}, {literal(high)})"
    return f"clamp64({x}, {literal(low)}, {literal(high)})"


@_EXPRESSIONS.register(prims.Rescale)
def _rescale(node: Node[prims.Rescale], e: CEpilogue) -> str:
    op, f, x = node.op, e.f, e[node.input]
    multipliers, shifts = (each.array for each in node.inputs[1:])
    channel = e.position[-1] if e.position else AffineIndex()
    width = Register.holding(f.bounds[node.input], f.bounds[node.input].moved(-op.x_zero))
    centred = plus(x.widened(width), -op.x_zero)
    ratios = np.ldexp(multipliers.astype(np.float64), -shifts.astype(np.int32))
    if op.rounding is Rounding.FLOAT32:
        ratio = f.per_channel("ratios", ratios.astype(np.float32), channel)
        scaled, width = f"round_to_even((float){centred} * {ratio})", Register.INT32
    elif op.rounding is Rounding.FLOAT64:
        ratio = f.per_channel("ratios", ratios, channel)
        scaled, width = f"round_double((double){centred} * {ratio})", Register.INT64
    else:
        is_fraction = shifts.min() >= 31 and 0 <= multipliers.min() <= multipliers.max() < 2**31
        if not (op.rounding is Rounding.DOUBLE and is_fraction):
            width = Register.INT64
        name = "scale_" + ("by_fraction" if width is Register.INT32 else op.rounding.name.lower())
        multiplier = f.per_channel("multipliers", multipliers, channel)
        scaled = f"{name}({centred}, {multiplier}, {f.per_channel('shifts', shifts, channel)})"
    if op.to.bits >= (32 if width is Register.INT32 else 64) and not op.zero:
        return scaled
    low, high = CodeRange.of_type(op.to).moved(-op.zero)
    return plus(_clamped(f.let(width, scaled), width, low, high), op.zero)


@_EXPRESSIONS.register(prims.Clip)
def _clip(node: Node[prims.Clip], e: CEpilogue) -> str:
    x = e[node.input]
    return _clamped(x, x.register, node.op.low, node.op.high)


@_EXPRESSIONS.register(prims.Lookup)
def _lookup(node: Node, e: CEpilogue) -> str:
    """Flash holds only the entries that can be reached, less the level runs at either end."""
    x, table, lowest = e[node.input], node.inputs[1].array, node.input.dtype.lowest
    low, high = e.f.bounds[node.input]
    reached = table[low - lowest : high - lowest + 1]
    changes = np.flatnonzero(np.diff(reached.view(f"u{reached.itemsize}")))
    first, last = (int(changes[0]), int(changes[-1]) + 1) if changes.size else (0, 0)
    if last - first > tables.STEPS and (knots := _knots(table)) is not None:
        return f"look_between({e.f.constants.add('table', knots)}, {plus(x, -lowest)})"
    is_whole = last - first + 1 == len(table)
    code = x if is_whole else _clamped(x, x.register, low + first, low + last)
    return e.f.entry("table", reached[first : last + 1], plus(code, -low - first))


def _knots(table: Array) -> Array | None:
    """The 513 entries from which TFLite would interpolate this table, if there are such."""
    if table.dtype != np.int16:
        return None
    rise = int(table[-1]) - int(table[-128])
    ends = int(table[-128]) + rise * 128 // 127 + np.arange(-1, 3)
    candidates = (np.append(table[::128], end).astype(np.int16) for end in ends)
    return next((each for each in candidates if np.array_equal(tables.expand(each), table)), None)


@_EXPRESSIONS.register(prims.Interpolate)
def _interpolate(node: Node, e: CEpilogue) -> str:
    return f"interpolate({e.f.constants.add('table', node.inputs[1].array)}, {e[node.input]})"


@_EXPRESSIONS.register(prims.LeadingZeros)
def _leading_zeros(node: Node, e: CEpilogue) -> str:
    return f"leading_zeros((uint32_t){e[node.input]})"


@_EXPRESSIONS.register(prims.MultiplyAdd)
def _multiply_add(node: Node, e: CEpilogue) -> str:
    a, b, c = (e[each] for each in node.inputs)
    return f"(float)((double){a} * (double){b} + (double){c})"


@_EXPRESSIONS.register(ops.Select)
def _select(node: Node, e: CEpilogue) -> str:
    chosen, other, condition = (e[each] for each in node.inputs)
    register = e.f.register_of(node.output)
    return f"{condition} ? {chosen.widened(register)} : {other.widened(register)}"


@_EXPRESSIONS.register(prims.Convert)
def _convert(node: Node[prims.Convert], e: CEpilogue) -> Scalar | str:
    x, to = e[node.input], node.op.to
    if to is DType.BOOL:
        return f"{x} != 0"
    if to.is_float:
        return x if x.register is Register.FLOAT else f"(float){x}"
    if x.register is Register.FLOAT:
        return _clamped(f"round_float({x})", Register.INT32, to.lowest, to.highest)
    return x if e.f.bounds[node.input].fits(to) else f"({c_type(to.numpy)}){x}"


_F = prims.Function
_COMPARISONS = {_F.EQUAL: "==", _F.GREATER: ">", _F.GREATER_EQUAL: ">="}
_BITWISE = {_F.AND: "&", _F.OR: "|", _F.XOR: "^"}
_ARITHMETIC = {_F.ADD: "+", _F.SUBTRACT: "-", _F.MULTIPLY: "*", _F.DIVIDE: "/"}
_EXTREMES = {_F.MINIMUM: "<", _F.MAXIMUM: ">"}


@_EXPRESSIONS.register(prims.Combine)
def _combine(node: Node[prims.Combine], e: CEpilogue) -> str:
    function, (a, b) = node.op.function, (e[each] for each in node.inputs)
    if function in _COMPARISONS or function in _EXTREMES:
        a, b = _comparable(a, b, e.f)
    if function in _COMPARISONS:
        return f"{a} {_COMPARISONS[function]} {b}"
    if function in _EXTREMES:
        is_nan = f" || {a} != {a}" if a.register is Register.FLOAT else ""
        return f"{a} {_EXTREMES[function]} {b}{is_nan} ? {a} : {b}"
    if function in _BITWISE:
        return f"{a} {_BITWISE[function]} {b}"
    if a.register is Register.FLOAT:
        return f"{a} {_ARITHMETIC[function]} {b}"
    if function is _F.HIGH_MULTIPLY:
        return f"high_multiply({a}, {b})"
    if function in _ARITHMETIC:
        return _arithmetic(node, a, b, e.f)
    return _shift(node, a, b, e.f)


def _comparable(a: Scalar, b: Scalar, f: CFunction) -> tuple[Scalar, Scalar]:
    """Compilers warn of a comparison that its types or its names already decide."""
    if a.register is b.register and a != b:
        return a, b
    register = a.register if a.register is b.register else Register.INT64
    return f.let(register, a), f.let(register, b)


def _arithmetic(node: Node[prims.Combine], a: Scalar, b: Scalar, f: CFunction) -> str:
    dtype, symbol = node.output.dtype, _ARITHMETIC[node.op.function]
    exact = unwrapped_bounds(node, f.bounds)
    assert exact is not None
    register = Register.holding(exact, *(f.bounds[each] for each in node.inputs))
    if node.op.function is _F.DIVIDE:
        return f"({c_type(dtype.numpy)})divide{32 if register is Register.INT32 else 64}({a}, {b})"
    if exact.fits(dtype):
        return f"{a.widened(register)} {symbol} {b}"
    unsigned = _unsigned(dtype)
    return f"({c_type(dtype.numpy)})(({unsigned}){a} {symbol} ({unsigned}){b})"


def _shift(node: Node[prims.Combine], a: Scalar, b: Scalar, f: CFunction) -> str:
    dtype = node.output.dtype
    is_in_range = f.bounds[node.inputs[1]].within(CodeRange(0, dtype.bits - 1))
    amount = b if is_in_range else f"({b} & {dtype.bits - 1})"
    if node.op.function is _F.SHIFT_LEFT:
        return f"({c_type(dtype.numpy)})(({_unsigned(dtype)}){a} << {amount})"
    if node.op.function is _F.SHIFT_RIGHT:
        return f"{f'(int64_t){a}' if dtype.bits == 64 else a} >> {amount}"
    return f"rounding_shift{max(dtype.bits, 32)}({a}, {amount})"


def _unsigned(dtype: DType) -> str:
    return f"uint{max(dtype.bits, 32)}_t"
