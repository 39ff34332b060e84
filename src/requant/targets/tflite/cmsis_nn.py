"""What TFLite Micro refuses or gets wrong when it is built with CMSIS-NN, as firmware is.

The Python package has only the portable kernels, so these rows come from reading the sources:
`kernels/cmsis_nn` in the Micro of August 2026, and the CMSIS-NN functions that it calls.
"""

from requant import ops
from requant.formats.tflite.versions import has_narrow_bias
from requant.ir import DType, Node
from requant.legalize import Limit, Phase, during, linear, rank_limit, windows
from requant.legalize.elementwise import separate_activation
from requant.ops.pointwise import is_implied


def _is_int8(node: Node) -> bool:
    return node.input.dtype is DType.INT8


def _is_int16(node: Node) -> bool:
    return node.input.dtype is DType.INT16


def _is_taken_for_a_convolution(node: Node) -> bool:
    return _is_int8(node) and node.output.rank > 2 and node.inputs[1].shape[1] % 4 == 0


def _has_groups_beyond_int8(node: Node[ops.Conv2D]) -> bool:
    return linear.group_count(node) > 1 and (_is_int16(node) or node.inputs[1].dtype is DType.INT4)


def _misplaces_the_right_edge(node: Node[ops.Conv2D]) -> bool:
    """Helium's kernel for one row takes the first window that passes the edge to pass it by 1."""
    window, (_, height, _, channels) = node.op.window, node.input.shape
    (kernel_height, kernel_width), stride = window.kernel, window.stride[1]
    is_one_row = height == kernel_height == window.dilation[1] == 1 < kernel_width
    is_chosen = is_one_row and stride * channels % 4 == 0 and linear.group_count(node) == 1
    return _is_int8(node) and is_chosen and stride > 1 and windows.overhang(node, 1) not in (0, 1)


def _ends_between_strides(node: Node[ops.TransposeConv2D]) -> bool:
    """The kernel writes a whole stride of rows for each that it reads, and then the overhang."""
    window, x = node.op.window, node.input
    ends = (cut + size for (cut, _), size in zip(window.padding, node.op.size, strict=True))
    axes = zip(
        windows.picture_size(x), window.stride, ends, windows.full_size(window, x), strict=True
    )
    return _is_int8(node) and not all(n * stride <= end <= full for n, stride, end, full in axes)


def _overflows_coordinates(node: Node) -> bool:
    if isinstance(node.op, ops.DepthwiseConv2D):
        return node.input.is_quantized and max(node.input.shape) > DType.INT16.highest
    return _is_int8(node) and max(*node.input.shape[1:], *node.output.shape[1:]) >= 2**16


CMSIS_NN_LIMITS = (
    Limit(
        ops.FullyConnected,
        lambda node: _is_int16(node) and not node.inputs[1].has_one_scale,
        "takes one weight scale in an int16 dense layer",
        linear.dense_by_convolution,
    ),
    Limit(ops.FullyConnected, has_narrow_bias, "reads an int32 bias as if it were int64"),
    Limit(
        ops.FullyConnected,
        lambda node: not 2 <= node.output.rank <= 4,
        "gives a dense layer's result 2 to 4 dimensions",
        linear.flatten_rows,
    ),
    Limit(
        ops.Conv2D,
        _has_groups_beyond_int8,
        "has groups only for int8 activations and weights",
        linear.convolve_each_group,
    ),
    Limit(
        (ops.Conv2D, ops.DepthwiseConv2D),
        _overflows_coordinates,
        "counts along each axis in 16 bits",
    ),
    rank_limit((ops.BatchMatMul, ops.Minimum, ops.Maximum), 4),
    rank_limit((ops.Pad, ops.Transpose), 4).where(_is_int8),
    *during(
        Phase.FINISHED,
        Limit(
            ops.FullyConnected,
            lambda node: _is_taken_for_a_convolution(node) and node.inputs[1].has_one_scale,
            "can fail an assertion on a dense layer with one weight scale and over 2 dimensions",
            linear.flatten_rows,
        ),
        Limit(
            ops.Conv2D,
            _misplaces_the_right_edge,
            "gets the end of a strided row wrong on Helium",
            windows.fit_width_to_windows,
        ),
        Limit(
            ops.TransposeConv2D,
            lambda node: (
                node.input.is_quantized and not is_implied(node.op.activation, node.output)
            ),
            "ignores a transposed convolution's activation",
            separate_activation,
        ),
        Limit(
            ops.TransposeConv2D,
            lambda node: _is_int16(node) and len(node.inputs) < 3,
            "reads the bias of an int16 transposed convolution that has none",
            linear.add_zero_bias,
        ),
        Limit(
            ops.TransposeConv2D,
            _ends_between_strides,
            "writes a transposed convolution's result only in whole strides",
            windows.crop_after_transposed_convolution,
        ),
    ),
)
