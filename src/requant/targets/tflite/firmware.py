"""What firmware must know of a model before TFLite Micro runs it: its arena, and a right answer."""

import math
from contextlib import suppress

from requant import ops
from requant.backends.c.array import CArray, MicroArena
from requant.backends.c.interface import Legend, known_input
from requant.formats.tflite import read_tflite
from requant.formats.tflite.container import without_inner_names
from requant.ir import Batch, DType, Graph, Node
from requant.lowering import TFLITE_MICRO, is_left_to_litert
from requant.ops.loops import nested_nodes
from requant.plan.arena import round_up
from requant.runtime.graph import GraphRuntime
from requant.runtime.streams import streamed
from requant.support.diagnostics import collect_remarks, note, warn
from requant.support.errors import ModelError
from requant.support.processes import RuntimeFailedError, call_in_child, time_limit
from requant.targets.tflite.runtimes import MICRO_LIBRARY, ample_arena, micro_arena_used

_SECONDS = 120
_ALIGNMENT = 16
_HELIUM_CHANNELS = 124
"""How many channels CMSIS-NN's depthwise kernel takes at a time."""


def as_c_array(flatbuffer: bytes, legend: Legend) -> CArray:
    with collect_remarks():  # whoever made the model has said all that there is to say
        graph = read_tflite(flatbuffer).graph()
    flatbuffer = without_inner_names(flatbuffer)
    is_exact = not any(map(is_left_to_litert, nested_nodes(graph)))
    arena = answer = None
    ports = *graph.inputs.values(), *graph.outputs.values()
    if any(value.dtype is DType.FOREIGN for value in ports):
        note("A port has no fixed type and shape, so the header has no arena size or self-test.")
    elif MICRO_LIBRARY.is_installed:
        try:
            measured, answer = _run_in_least_arena(flatbuffer, graph)
            arena = MicroArena(measured, cmsis_nn_margin(graph))
        except RuntimeFailedError as failure:
            warn(f"TFLite Micro cannot run the model, so the header has no arena size: {failure}")
    else:
        note(f"The header has no arena size, since {MICRO_LIBRARY.absence}")
        with collect_remarks(), suppress(ModelError):
            step = GraphRuntime(graph, TFLITE_MICRO, engine="numpy")
            variables = [state for state in graph.states if state.is_variable]
            answer = streamed(step, variables).run(known_input(graph))
    return CArray(flatbuffer, graph, legend, arena, answer, is_exact)


def _run_in_least_arena(flatbuffer: bytes, graph: Graph) -> tuple[int, Batch]:
    """While it plans, Micro may need more of the arena than it says that it uses."""
    ample, sample = ample_arena(graph), known_input(graph)
    with time_limit(_SECONDS):
        answer = MICRO_LIBRARY.load(flatbuffer, graph).run(sample)
        size = _aligned(call_in_child(micro_arena_used, flatbuffer, ample)) + _ALIGNMENT
        step = _aligned(max(size // 64, 512))
        while size < ample:
            with suppress(RuntimeFailedError):
                return size, MICRO_LIBRARY.load(flatbuffer, graph, arena=size).run(sample)
            size, step = size + step, 2 * step
    return ample, answer


def cmsis_nn_margin(graph: Graph) -> int:
    """The most that CMSIS-NN adds on any core: what all layers keep, and the largest scratch.

    The formulas bound those of its `get_buffer_size` functions, with DSP and with Helium.
    """
    nodes = [n for n in nested_nodes(graph) if n.inputs and n.input.is_quantized]
    kept = sum(_aligned(_persistent_bytes(node)) for node in nodes)
    return kept + _aligned(max(map(_scratch_bytes, nodes), default=0))


def _persistent_bytes(node: Node) -> int:
    """Sums of weights, worked out once."""
    match node.op:
        case ops.FullyConnected():
            return 4 * node.output.shape[-1]
        case ops.Svdf():
            return 4 * node.inputs[2].shape[0]
        case ops.Lstm():
            return 8 * _aligned(8 * node.outputs[0].shape[-1])
    return 0


def _scratch_bytes(node: Node) -> int:
    width = node.input.dtype.bits // 8
    match node.op:
        case ops.Conv2D():
            return _im2col_bytes(math.prod(node.inputs[1].shape[1:]), width)
        case ops.DepthwiseConv2D(window=window):
            taps, channels = math.prod(window.kernel), node.output.shape[-1]
            if width == 2:
                return 8 * taps * channels + 8
            return taps * max(4 * _HELIUM_CHANNELS, 2 * channels)
        case ops.TransposeConv2D(window=window):
            weights, reach = node.inputs[1], max(*window.kernel, *window.stride)
            row = (node.input.shape[2] - 1) * window.stride[1] + reach
            sums = 4 * reach * row * node.output.shape[-1]
            as_convolution = weights.type.size + _im2col_bytes(math.prod(weights.shape[1:]), width)
            return max(sums, as_convolution) + _ALIGNMENT
        case ops.FullyConnected() if node.output.rank > 2:
            return 8 * node.output.shape[-1]
        case ops.BatchMatMul() | ops.AveragePool():
            return 4 * node.output.shape[-1]
    return 0


def _im2col_bytes(depth: int, width: int) -> int:
    return 4 * _aligned(depth) * width


def _aligned(size: int) -> int:
    return round_up(size, _ALIGNMENT)
