"""What TOSA's integer profile cannot do with operators, and with their primitives."""

from requant import ops, prims
from requant.formats.tosa.profile import MAX_RANK, MAX_TENSOR_LIST, averages_exactly
from requant.ir import DType, Op, is_a
from requant.legalize import Limit, Limits, always, close_batch, rank_limit
from requant.legalize.ranks import RANK_RULES
from requant.legalize.windows import is_dilated
from requant.numerics.rounding import Rounding
from requant.passes.movement import drop_if_type_stays, merge_reshapes
from requant.passes.plain_values import narrow_indices
from requant.prims import Fold
from requant.targets.tflite.limits import (
    ARITHMETIC_LIMITS,
    BOOL_TO_FLOAT,
    LOWERED_TYPES,
    MICRO_SCALE_LIMITS,
    PADDED_AVERAGE,
    kernel_limits,
)
from requant.targets.tosa import cures

_KERNELS = kernel_limits(
    "TOSA's integer profile",
    LOWERED_TYPES,
    BOOL_TO_FLOAT,
    *ARITHMETIC_LIMITS,
    rank_limit(Op, MAX_RANK),
)

OPERATOR_LIMITS = Limits(
    (PADDED_AVERAGE, *_KERNELS, *MICRO_SCALE_LIMITS),
    decompositions=RANK_RULES,
    cleanups=(merge_reshapes, drop_if_type_stays),
    prepare=narrow_indices,
)
"""For the quantizer. A finished graph is lowered first."""

_IN_FLOAT = "it computes in float"

NOT_INTEGER = Limits(
    (
        Limit(ops.Opaque, always, "requant has no integer meaning for it"),
        Limit(Op, lambda n: any(x.dtype.is_float for x in n.inputs + n.outputs), _IN_FLOAT),
        Limit(prims.Rescale, lambda n: n.op.rounding is Rounding.FLOAT64, _IN_FLOAT),
    )
)


_MAY_HAVE_ZERO_POINTS = (DType.INT8, DType.UINT8, DType.UINT16)
_NO_GROUPS = "CONV2D has no groups"
_WIDE_ZERO_POINT = "RESCALE takes zero points only for narrow or unsigned codes"

_OF_PRODUCTS = (
    Limit(
        prims.Product,
        lambda n: n.input.dtype is DType.INT16 and n.op.accumulator is not DType.INT64,
        "int16 products accumulate in 48 bits",
        cures.accumulate_int16_in_48_bits,
    ),
    Limit(
        prims.MatMul,
        lambda n: [x.dtype for x in n.inputs] == [DType.INT16, DType.INT8],
        "MATMUL's factors have one type",
        cures.multiply_like_types,
    ),
    Limit(
        prims.WindowAverage,
        lambda n: n.input.dtype.bits <= 16 and not averages_exactly(n.op.window, n.input.dtype),
        "AVG_POOL2D's reciprocal is not exact for so large a window",
        cures.divide_large_windows,
    ),
    Limit(
        ops.Windowed,
        cures.leaves_a_remainder,
        "strides must divide the padded input exactly",
        cures.end_with_the_last_window,
    ),
    Limit(
        prims.Conv,
        lambda n: cures.group_count(n) > 1 and n.inputs[1].shape[3] == 1,
        _NO_GROUPS,
        cures.groups_of_one_are_depthwise,
    ),
    Limit(
        prims.Rescale,
        lambda n: cures.group_count(n.input.producer) > 1,
        _NO_GROUPS,
        cures.rescale_each_group,
    ),
    Limit(prims.TransposeConv, is_dilated, "it cannot be dilated", cures.spread_dilated_taps),
    Limit(
        prims.TransposeConv,
        cures.cuts_a_whole_kernel,
        "no edge of the result may lose a whole kernel's width",
        cures.cut_less_than_a_kernel,
    ),
)

_OF_ELEMENTWISE_OPERATORS = (
    Limit(
        prims.Lookup,
        lambda n: n.input.dtype is DType.INT8 and n.inputs[1].dtype is not DType.INT8,
        "an int8 TABLE has int8 entries",
        cures.wide_entries_in_fields,
    ),
    Limit(
        prims.Lookup,
        lambda n: n.input.dtype is DType.INT16,
        "an int16 TABLE interpolates",
        cures.gather_from_long_tables,
    ),
    Limit(
        prims.Interpolate,
        lambda n: not cures.slopes_fit(n.inputs[1].array),
        "a TABLE's slopes must fit int16",
        cures.tabulate_steep_tables,
    ),
    Limit(
        prims.Rescale,
        lambda n: n.op.x_zero and n.input.dtype not in _MAY_HAVE_ZERO_POINTS,
        _WIDE_ZERO_POINT,
        cures.subtract_wide_zero_points,
    ),
    Limit(
        prims.Rescale,
        lambda n: n.op.zero and n.op.to not in _MAY_HAVE_ZERO_POINTS,
        _WIDE_ZERO_POINT,
        cures.add_wide_zero_points,
    ),
    Limit(
        prims.Rescale,
        lambda n: n.inputs[1].array.min() < 0 and n.input.dtype is not DType.INT64,
        "a multiplier cannot be negative",
        cures.move_signs_to_the_operand,
    ),
    Limit(
        prims.Rescale,
        lambda n: n.op.rounding is Rounding.DOUBLE and n.inputs[2].array.max() <= 31,
        "rounding twice needs an extension, and differs only with a shift over 31",
        cures.round_once,
    ),
    Limit(
        (prims.Combine, ops.Select),
        lambda n: any(x.rank != n.output.rank for x in n.inputs),
        "only equal ranks broadcast",
        cures.equalize_ranks,
    ),
    Limit(prims.Combine, cures.needs_int32, "it takes only int32", cures.combine_in_int32),
    Limit(
        prims.Clip,
        lambda n: n.input.dtype is DType.INT32,
        "CLAMP takes no int32",
        cures.clip_int32_by_extremes,
    ),
    Limit(
        prims.Convert,
        lambda n: n.input.dtype is DType.INT64 and is_a(n.input.producer, prims.Product),
        "CAST takes no 48-bit sums",
        cures.convert_by_rescale,
    ),
    Limit(
        prims.Reduce,
        lambda n: n.op.fold is Fold.SUM and n.input.dtype.bits < 32,
        "REDUCE_SUM takes only int32",
        cures.sum_in_int32,
    ),
    Limit(
        prims.Reduce,
        lambda n: n.op.fold is Fold.ARGMAX and n.input.dtype is DType.INT32,
        "ARGMAX takes no int32",
        cures.argmax_of_matches,
    ),
)

_OF_MOVEMENT = (
    Limit(
        ops.Pad,
        lambda n: n.inputs[1].shape != (1,),
        "PAD's fill has the shape [1]",
        cures.fill_from_a_list,
    ),
    Limit(
        ops.Concat,
        cures.has_odd_parts,
        f"CONCAT joins 2 to {MAX_TENSOR_LIST} parts, none of them empty",
        cures.join_short_lists,
    ),
    Limit(ops.Slice, cures.has_steps, "SLICE has no steps", cures.slice_without_steps),
    Limit(
        ops.Gather,
        lambda n: not cures.picks_rows(n),
        "GATHER picks rows of [batch, rows, columns] by int32 indices of [batch, picks]",
        cures.gather_rows,
    ),
)

PRIMITIVE_LIMITS = Limits(
    (*_OF_PRODUCTS, *_OF_ELEMENTWISE_OPERATORS, *_OF_MOVEMENT),
    cleanups=(
        cures.widen_by_one_rescale,
        cures.drop_idle_conversions,
        cures.drop_rescales_by_one,
        cures.drop_idle_moves,
        cures.merge_reshapes,
        cures.drop_moves_of_scalars,
        cures.tile_repeated_indices,
    ),
    prepare=close_batch,
)
"""Within them, each primitive is one TOSA operator. The cures keep the codes."""

GROUPS = Limit(
    prims.Conv, lambda n: cures.group_count(n) > 1, _NO_GROUPS, cures.convolve_each_group
)
"""It comes once the groups that a rescale follows have been split together with it."""
