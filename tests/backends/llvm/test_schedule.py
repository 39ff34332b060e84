"""What the scheduler chooses, and what its verifier catches."""

from dataclasses import replace

import numpy as np
import pytest

from requant import ops, prims
from requant.backends.llvm.codegen import emit_kernel
from requant.backends.llvm.isa import INSTRUCTION_SETS
from requant.backends.llvm.kernels import DepthwiseLoop, DotLoop, Opcode
from requant.backends.llvm.pipeline import make_schedule
from requant.backends.llvm.schedule import format_schedule, verify
from requant.ir import DType, TensorType
from requant.numerics.rounding import Rounding, to_significand
from requant.prims.bounds import CodeRange
from tests.helpers.engines import Layers, checked_plan, small_network

AVX2 = INSTRUCTION_SETS["avx2"]


def dots(schedule):
    return [call.kernel for call in schedule.calls if isinstance(call.kernel.main_loop, DotLoop)]


def test_a_schedule_prints():
    b = Layers()
    b.layer = "conv"
    sums = b.sums(b.picture(6, 6, 2), np.ones((16, 1, 1, 2)), x_zero=-128)
    graph = b.finish({"y": b.rescale(sums, 0.25, zero=-128)})
    assert format_schedule(make_schedule(graph, AVX2)).splitlines() == [
        "schedule for avx2, with an arena of 192 bytes",
        "conv: call kernel 0",
        "  $0 = x (input): int8[1, 6, 6, 2]",
        "  $1 = x (at 0): int16[1, 6, 6, 2], less -128",
        "  $2 = constants (constant): uint8[1, 64]",
        "conv: call kernel 1",
        "  $0 = x (at 0): int16[1, 6, 6, 2], less -128",
        "  $1 = weights (constant): int16[1, 1, 1, 32]",
        "  $2 = y (output): int8[1, 6, 6, 16]",
        "  $3 = constants (constant): uint8[1, 448]",
        "kernel 0: 1x1x72 in tiles of 1x16",
        "  %0 = load $0: int32",
        "  %1 = constant $2: int32",
        "  %2 = add %0 %1: int32 in 0..255",
        "  %3 = store $1 %2: int16",
        "kernel 1: 6x6x16 in tiles of 6x16",
        "  %0 = dot $0 $1 over 1 words plus $3+256: int32 in 0..510",
        "  %1 = constant $3: int64",
        "  %2 = constant $3+128: int64",
        "  %3 = multiply_high %0 %1 %2: int32",
        "  %4 = constant $3+320: int32",
        "  %5 = shift_right %3 %4: int32",
        "  %6 = pack %5: uint16",
        "  %7 = constant $3+384: uint16",
        "  %8 = minimum %6 %7: uint16",
        "  %9 = constant $3+416: uint16",
        "  %10 = add %8 %9: uint16",
        "  %11 = store $2 %10: int8",
    ]


def test_a_residual_addition_joins_the_convolution_before_it():
    b = Layers()
    x = b.conv(b.picture(6, 6, 8), 16)
    wide = [b.add(prims.Convert(DType.INT32), each) for each in (x, b.conv(x, 16, zero=0))]
    total = b.rescale(b.add(prims.Combine(prims.Function.ADD), *wide), 0.5)
    assert len(checked_plan(b.finish([total])).calls) == 3  # the first widens the input


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize(("height", "width", "channels"), [(7, 7, 40), (5, 12, 8), (1, 1, 19)])
def test_the_results_of_long_sums_are_finished_in_a_loop(isa, height, width, channels):
    b = Layers()
    graph = b.finish([b.conv(b.picture(height, width, 200), channels, zero=4)])
    assert all(kernel.tiling.rolled for kernel in dots(checked_plan(graph, isa=isa)))


@pytest.mark.parametrize("isa", ["avx2", "avx512", "avx512-vbmi", "portable"])
@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8])
def test_a_gated_activation_becomes_one_table(isa, dtype):
    b = Layers()
    x = b.picture(256, dtype=dtype)
    gate = b.add(prims.Lookup(), x, b.constant(b.weights(256), DType.INT8))
    wide = [b.add(prims.Convert(DType.INT32), each) for each in (x, gate)]
    y = b.rescale(b.add(prims.Combine(prims.Function.MULTIPLY), *wide), 1 / 200, to=dtype)
    codes = np.arange(256).astype(dtype.numpy).reshape(1, 1, 256)
    (call,) = checked_plan(b.finish([y]), {"x": codes}, isa).calls
    assert not any(step.opcode is Opcode.MULTIPLY for step in call.kernel.steps)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_two_wide_channels_stay_apart(isa):
    b, dtype = Layers(), DType.INT64
    x, other = b.picture(5, 7, 2, dtype=dtype), b.input("other", TensorType(dtype, ()))
    condition = b.input("condition", TensorType(DType.BOOL, (7, 1)))
    checked_plan(b.finish([b.add(ops.Select(), x, other, condition)]), isa=isa)


def test_padding_joins_the_convolution_after_it():
    b = Layers()
    fill = b.constant(-128, DType.INT8)
    padded = b.add(ops.Pad(((0, 0), (1, 2), (0, 3), (0, 0))), b.picture(5, 5, 4), fill)
    data = checked_plan(b.finish([b.depthwise(padded)])).calls[-1].arguments[1]
    assert (data.buffer.name, data.layout.halo) == ("x", ((2, 3), (1, 4)))


@pytest.mark.parametrize("isa", ["avx2", "avx512-vbmi"])
@pytest.mark.parametrize(("height", "width", "channels"), [(1, 1, 3), (6, 5, 1), (4, 9, 21)])
def test_the_first_kernel_to_write_a_picture_fills_its_halo(isa, height, width, channels):
    b = Layers()
    x = b.input("x", TensorType(DType.INT8, (2, height, width, channels)))
    twice = b.add(ops.Concat(3), x, x)
    sums = b.sums(twice, b.weights(8, 5, 4, 2 * channels), x_zero=7)
    calls = checked_plan(b.finish([sums]), isa=isa).calls
    assert [call.kernel.halo is not None for call in calls] == [True, False, False]


@pytest.mark.parametrize("isa", ["avx2", "avx512-vbmi", "portable"])
@pytest.mark.parametrize(("channels", "height", "width"), [(2, 4, 3), (3, 5, 37), (4, 3, 16)])
def test_planes_are_interleaved_a_vector_at_a_time(isa, channels, height, width):
    b = Layers()
    x = b.add(ops.Transpose((0, 2, 3, 1)), b.picture(channels, height, width))
    sums = b.sums(x, b.weights(8, 3, 3, channels), x_zero=7, stride=2)
    copy = checked_plan(b.finish([sums]), isa=isa).calls[0].kernel
    assert (copy.channels, len(copy.steps[-1].operands)) == (width, channels)


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.INT16, DType.INT64, DType.FLOAT32])
def test_planes_of_any_type_are_interleaved(dtype):
    b = Layers()
    x = b.add(ops.Transpose((0, 2, 1)), b.picture(3, 21, dtype=dtype))
    (call,) = checked_plan(b.finish([x])).calls
    assert call.kernel.channels == 21


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize(("width", "chains"), [(1, 4), (12, 1)])
def test_one_row_shares_its_sum_out(isa, width, chains):
    b = Layers()
    sums = b.sums(b.picture(1, width, 96), b.weights(40, 1, 1, 96), b.weights(40), x_zero=3)
    (kernel,) = dots(checked_plan(b.finish([sums]), isa=isa))
    assert kernel.main_loop.chains == chains


def test_a_long_chain_reuses_kernels_and_memory():
    def schedule(layers):
        b = Layers()
        x = b.picture(6, 6, 16)
        for _ in range(layers):
            for side in (1, 2):
                x = b.rescale(b.sums(x, b.weights(16, side, side, 16)), 0.002)
        return make_schedule(b.finish([x]), AVX2)

    short, long = schedule(3), schedule(30)
    assert long.arena.nbytes == short.arena.nbytes
    assert {call.kernel for call in long.calls} == {call.kernel for call in short.calls}


@pytest.mark.parametrize(("depth", "points"), [(112, 36), (128, 16)])
def test_winograd_holds_at_the_edge_of_its_proof(depth, points):
    """Large patches need |sums| < 2**25, which 9 * 114 * 127 * 255 is just under."""
    b = Layers()
    x = b.picture(9, 11, depth)
    weights = b.weights(32, 3, 3, depth)
    weights[:2] = np.reshape([127, -127], (2, 1, 1, 1))
    samples = np.stack([np.full(x.shape, 127), b.rng.choice([-128, 127], x.shape)]).astype(np.int8)
    schedule = checked_plan(b.finish([b.sums(x, weights, x_zero=-128)]), {"x": samples})
    assert {kernel.lines for kernel in dots(schedule)} == {points}


@pytest.mark.parametrize(
    ("isa", "channels", "element"),
    [("avx512-vnni", 64, "int16"), ("avx512-vnni", 8, "uint8"), ("arm-dot", 64, "int8")],
)
def test_winograd_must_beat_byte_products(isa, channels, element):
    b = Layers()
    graph = b.finish([b.conv(b.picture(8, 8, channels), channels, 3)])
    (kernel,) = dots(checked_plan(graph, isa=isa))
    assert kernel.arguments[kernel.main_loop.data].element == element


@pytest.mark.parametrize("isa", ["avx512-vbmi", "avx512-vnni", "avx-vnni", "arm-dot"])
@pytest.mark.parametrize(
    ("shape", "window", "words"),
    [((5, 9, 8), (3, 3), 3), ((7, 6, 35), (5, 5), 7), ((9, 1, 16), (6, 1), 2)],
)
def test_depthwise_layers_multiply_four_taps_at_a_time(isa, shape, window, words):
    b = Layers()
    weights = b.weights(1, *window, shape[2])
    sums = b.sums(b.picture(*shape), weights, 1000, kind=prims.DepthwiseConv, x_zero=7)
    loop = checked_plan(b.finish([sums]), isa=isa).calls[-1].kernel.main_loop
    assert isinstance(loop, DepthwiseLoop)
    assert {word for each in loop.words for _, word in each.uses} == set(range(words))


@pytest.mark.parametrize("isa", ["avx512-vbmi", "avx2", "portable"])
@pytest.mark.parametrize(("to", "zero"), [(DType.INT8, -9), (DType.UINT8, 0), (DType.UINT8, 200)])
def test_float32_products_of_any_size_saturate(isa, to, zero):
    b = Layers()
    sums = b.sums(b.picture(256, 1, 1), 2 ** (np.arange(32) % 7).reshape(-1, 1, 1, 1))
    requantize = prims.Rescale(Rounding.FLOAT32, to, zero=zero)
    ratios = (to_significand(np.float32(ratio)) for ratio in (0.5, 100, 10**5, 10**6))
    graph = b.finish([b.add(requantize, sums, *map(b.constant, ratio)) for ratio in ratios])
    checked_plan(graph, {"x": np.arange(-128, 128, dtype=np.int8).reshape(1, 1, 256, 1, 1)}, isa)


def test_winograd_takes_large_pictures_in_bands():
    b = Layers()
    x = b.input("x", TensorType(DType.INT8, (2, 43, 61, 17)))
    kernels = dots(checked_plan(b.finish([b.conv(x, 24, 3)])))
    assert len(kernels) > 2
    assert len(set(kernels)) == 1


@pytest.mark.parametrize(
    ("side", "bias", "left"), [(1, 10**8, 16), (3, -(10**8), 16), (3, 10**8, 40)]
)
def test_constant_channels_are_left_out(side, bias, left):
    """Beside padding, a channel is constant only if it stays at the zero point."""
    b = Layers()
    x, is_dead = b.picture(5, 5, 8), np.arange(40) % 3 > 0
    x = b.rescale(b.sums(x, b.weights(40, 1, 1, 8), bias * is_dead), 0.004, zero=-128)
    schedule = checked_plan(b.finish([b.conv(x, 8, side, stride=2)]))
    assert dots(schedule)[0].channels == left


def test_unread_channels_are_left_out_through_a_depthwise_layer():
    b = Layers()
    x = b.depthwise(b.conv(b.picture(5, 5, 8), 40))
    sums = b.sums(x, b.weights(8, 1, 1, 40) * (np.arange(40) % 2))
    kernels = (call.kernel for call in checked_plan(b.finish([sums])).calls)
    assert [kernel.channels for kernel in kernels if kernel.main_loop] == [24, 24, 8]


def test_the_verifier_refuses_a_view_that_leaves_its_buffer():
    schedule = make_schedule(small_network(), AVX2)
    moves = {view.buffer: 1 for call in schedule.calls for view in call.arguments}
    with pytest.raises(AssertionError, match="outside x"):
        verify(replace(schedule, calls=tuple(call.moved(moves) for call in schedule.calls)))


def test_the_verifier_refuses_live_buffers_that_overlap():
    schedule = make_schedule(small_network(), AVX2)
    piled = replace(schedule.arena, offsets=dict.fromkeys(schedule.arena.offsets, 0))
    with pytest.raises(AssertionError, match="overlaps"):
        verify(replace(schedule, arena=piled))


def test_the_verifier_refuses_a_read_before_the_write():
    schedule = make_schedule(small_network(), AVX2)
    with pytest.raises(AssertionError, match="before anything writes it"):
        verify(replace(schedule, calls=schedule.calls[-1:]))


def test_the_verifier_refuses_a_halo_that_nothing_fills():
    schedule = make_schedule(small_network(), AVX2)
    first, *others = schedule.calls
    kernel = replace(first.kernel, halo=None)
    with pytest.raises(AssertionError, match="leaves the halo of x unfilled"):
        verify(replace(schedule, calls=(replace(first, kernel=kernel), *others)))


def test_no_code_is_written_that_might_leave_its_reach():
    kernel = dots(make_schedule(small_network(), AVX2))[0]
    data, *others = kernel.arguments
    short = replace(data, reach=CodeRange(data.reach.low, data.reach.high - 1))
    with pytest.raises(AssertionError, match="may lie outside"):
        emit_kernel("f", replace(kernel, arguments=(short, *others)), AVX2)
