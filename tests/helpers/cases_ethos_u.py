"""Operators on both sides of each of Vela's limits."""

from requant import ops
from requant.numerics.windows import Window
from tests.helpers.cases import EIGHT_BITS, case, constant, data

SIZE = (17, 17)
PICTURE = data(1, *SIZE, 2)
SMALL = data(1, 4, 4, 2)


def _conv(name, window):
    return case(name, ops.Conv2D(window), PICTURE, constant(2, *window.kernel, 2), constant(2))


def _depthwise(name, window):
    weights = constant(1, *window.kernel, 2)
    return case(name, ops.DepthwiseConv2D(window), PICTURE, weights, constant(2))


def _transposed(name, window, size, x=SMALL):
    weights = constant(2, *window.kernel, 2)
    return case(name, ops.TransposeConv2D(window, size), x, weights, constant(2))


def _slice(name, *steps):
    return case(name, ops.Slice(tuple(ops.Span(step=step) for step in steps)), data(4, 4, 4, 4))


_MODES = {"": {}, "_corners": {"align_corners": True}, "_half_pixel": {"half_pixel": True}}
_RESIZES = [
    ((3, 3), (3, 3)),
    ((3, 3), (5, 5)),
    ((3, 3), (6, 6)),
    ((3, 3), (9, 9)),
    ((3, 3), (12, 12)),
    ((3, 3), (6, 12)),
    ((3, 3), (6, 3)),
    ((3, 3), (48, 48)),
    ((1, 1), (5, 7)),
    ((1, 3), (1, 6)),
    ((1, 3), (2, 6)),
    ((4, 4), (2, 2)),
]

# fmt: off
EDGES = [
    *(make(f"{kind}_stride{stride}_{mode}", window)
      for kind, make in [("conv", _conv), ("depthwise", _depthwise)]
      for stride in (3, 4)
      for mode, window in [
          ("valid", Window((3, 3), (stride, stride))),
          ("same", Window((3, 3), (stride, stride)).same(SIZE)),
          ("dilated", Window((3, 3), (stride, stride), (2, 2))),
      ]),
    _conv("conv_stride4_same_unpadded", Window((1, 1), (4, 4)).same(SIZE)),
    _conv("conv_dilation5", Window((3, 3), dilation=(5, 5)).same(SIZE)),
    _conv("conv_odd_padding", Window((3, 3), (2, 2), padding=((2, 0), (0, 1)))),
    _transposed("transposed_stride1", Window((3, 3)), (6, 6)),
    _transposed("transposed_stride3", Window((3, 3), (3, 3)), (12, 12)),
    _transposed("transposed_stride2x1", Window((2, 1), (2, 1)), (8, 4)),
    _transposed("transposed_row", Window((1, 2), (1, 2)), (1, 8), data(1, 1, 4, 2)),
    _transposed("transposed_column", Window((2, 1), (2, 1)), (8, 1), data(1, 4, 1, 2)),
    _transposed("transposed_valid", Window((3, 3), (2, 2)), (9, 9)),
    _transposed("transposed_odd_size", Window((3, 3), (2, 2)).same((7, 7)), (7, 7)),
    case("conv_heavy", ops.Conv2D(Window((4, 4))), data(1, 4, 4, 8000),
         constant(1, 4, 4, 8000, low=1, high=1)),
    case("dense_computed", ops.FullyConnected(), data(2, 8), data(3, 8)),
    *(case(f"{kind.__name__}_{name}", kind(window), x)
      for kind in (ops.MaxPool, ops.AveragePool)
      for name, window, x in [
          ("8_same", Window((8, 8)).same(SIZE), PICTURE),
          ("9_same", Window((9, 9)).same(SIZE), PICTURE),
          ("9_valid", Window((9, 9)), PICTURE),
          ("stride4_valid", Window((3, 3), (4, 4)), PICTURE),
          ("stride4_same", Window((3, 3), (4, 4)).same(SIZE), PICTURE),
          ("256_high", Window((256, 1)), data(1, 256, 1, 2)),
          ("257_high", Window((257, 1)), data(1, 257, 1, 2)),
      ]),
    case("mean_batched", ops.Mean((1, 2)), data(2, 3, 3, 2)),
    case("mean_of_rows", ops.Mean((2,)), data(1, 5, 8)),
    case("mean_of_stacked_rows", ops.Mean((2,)), data(2, 5, 8)),
    case("mean_4096", ops.Mean((1,)), data(1, 4096, 1, 1)),
    case("mean_4097", ops.Mean((1,)), data(1, 4097, 1, 1)),
    case("mean_257x256", ops.Mean((1, 2)), data(1, 257, 256, 1)),
    case("arg_max_127", ops.ArgMax(1), data(1, 127), types=EIGHT_BITS),
    case("arg_max_128", ops.ArgMax(1), data(1, 128), types=EIGHT_BITS),
    case("softmax_256x256", ops.Softmax(), data(1, 256, 256, 2)),
    case("softmax_257x256", ops.Softmax(), data(1, 257, 256, 2)),
    _slice("slice_rows", 1, 2, 3, 1),
    _slice("slice_channels", 1, 1, 1, 2),
    _slice("slice_batch", 2, 1, 1, 1),
    _slice("slice_backwards", 1, -2, 1, 1),
    _slice("slice_reversed", 1, -1, 1, 1),
    case("transpose_long", ops.Transpose((1, 0)), data(65537, 2)),
    case("transpose_batched", ops.Transpose((3, 2, 1, 0)), data(2, 2, 256, 256)),
    case("transpose_batched_large", ops.Transpose((3, 2, 1, 0)), data(2, 2, 257, 256)),
    case("transpose_picture", ops.Transpose((0, 3, 1, 2)), data(1, 257, 256, 2)),
    case("add_batched", ops.Add(), data(2, 3, 4, 5), data(2, 3, 4, 5)),
    case("add_rank5", ops.Add(), data(2, 2, 3, 4, 5), data(5)),
    case("conv_batched", ops.Conv2D(Window((1, 1))), data(2, 3, 3, 2), constant(2, 1, 1, 2)),
    *(case(f"{kind.__name__}_{'x'.join(map(str, (*old, *new)))}{mode}", kind(new, **flags),
           data(1, *old, 2))
      for kind in (ops.ResizeBilinear, ops.ResizeNearest)
      for old, new in _RESIZES
      for mode, flags in _MODES.items()),
]
# fmt: on
