"""Building a schedule: where each value lies, and the calls that put it there."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from requant import ops
from requant.backends.llvm.buffers import Buffer, BufferView, Layout, Space, constant
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernel_builder import (
    UNBOUNDED,
    Expr,
    KernelBuilder,
    lanes_for,
    load,
    store,
    store_planes,
)
from requant.backends.llvm.kernels import Element, MainLoop, Opcode
from requant.backends.llvm.schedule import KernelCall
from requant.ir import Array, Graph, Node, Registry, Shape, Value
from requant.numerics.windows import Pair, Window
from requant.plan.views import Axis
from requant.prims.bounds import CodeRange, value_bounds

_MOST_PLANES = 4  # more channels than this fill enough of a vector themselves


class Scheduler:
    def __init__(self, graph: Graph, isa: InstructionSet, needs: Mapping[Node, Layout]) -> None:
        """`needs` says in which layout some nodes must find their first operand."""
        self.graph, self.isa = graph, isa
        self.bounds = value_bounds(graph)
        self.results: dict[Value, list[str]] = {}
        for port, value in graph.public_outputs.items():
            self.results.setdefault(value, []).append(port)
        self.calls: list[KernelCall] = []
        self.layer = ""
        self._needs = needs
        self._wanted = _wanted(graph, needs)
        self._copies: dict[Value, list[BufferView]] = defaultdict(list)
        self._filled: set[Buffer] = set()
        states = {state.input for state in graph.states}
        self._views = {
            value: port_view(port, value, Space.STATE if port in states else Space.INPUT)
            for port, value in graph.inputs.items()
        }

    def bounds_of(self, value: Value) -> CodeRange:
        return self.bounds.get(value, UNBOUNDED)

    def data_of(self, node: Node) -> BufferView:
        """The node's first operand, in the layout that it needs."""
        layout = self._needs.get(node)
        return self.view_as(node.input, layout) if layout else self.view(node.input)

    def view(self, value: Value) -> BufferView:
        """Where `value` lies, in whatever layout."""
        if value not in self._views:
            self._views[value] = constant(value.name, value.array)
        return self._views[value]

    def view_as(self, value: Value, layout: Layout) -> BufferView:
        """`value` in the arena, with dense rows, in `layout`. It is copied there if need be."""
        for view in (self.view(value), *self._copies[value]):
            if _serves(view, layout):
                return view
        view = self.scratch(value.name, value.shape, self._widest(value, layout))
        self.copy(self.view(value), view, self.bounds_of(value))
        self._copies[value].append(view)
        return view

    def place(self, value: Value) -> BufferView:
        """Make a buffer for `value`, to suit as many of its readers as can be."""
        wanted = self._wanted[value]
        if value in self.results and not wanted:
            view = port_view(self.results[value][0], value, Space.OUTPUT)
        else:
            layout = self._widest(value, wanted[0]) if wanted else Layout.plain(value.dtype)
            view = self.scratch(value.name, value.shape, layout)
        self.alias(value, view)
        return view

    def dense_copy(self, value: Value, source: BufferView) -> BufferView:
        """The elements of `value`, which `source` holds in another shape, side by side."""
        wanted = (each for each in self._wanted[value] if not each.has_halo)
        view = self.scratch(value.name, source.shape, next(wanted, Layout.plain(value.dtype)))
        self.copy(source, view, self.bounds_of(value))
        return view

    def alias(self, value: Value, view: BufferView) -> None:
        self._views[value] = view

    def scratch(self, name: str, shape: Shape, layout: Layout) -> BufferView:
        """A new buffer in the arena."""
        return Buffer(name, Space.ARENA, shape, layout).view

    def copy(self, source: BufferView, destination: BufferView, bounds: CodeRange) -> None:
        if 0 in destination.shape:
            return
        if _interleaves(source, destination):
            kernel, (*axes, (count, stride)) = self.kernel(source.shape[:-1]), source.axes
            planes = (source.with_axes(axes, i * stride) for i in range(count))
            store_planes(kernel, [load(kernel, each, bounds) for each in planes], destination)
            self._finish_writing(kernel, destination.buffer)
        else:
            kernel = self.kernel(destination.shape)
            self.store(kernel, load(kernel, kernel.cover(source), bounds), destination)

    def kernel(self, shape: Shape, region: Sequence[ops.Span] = ()) -> KernelBuilder:
        return KernelBuilder(self.isa, shape, region)

    def store(self, kernel: KernelBuilder, expr: Expr, destination: BufferView) -> None:
        """Finish a kernel with its result."""
        store(kernel, expr, kernel.cover(destination))
        self._finish_writing(kernel, destination.buffer)

    def finish(self, kernel: KernelBuilder) -> None:
        self.calls.append(kernel.finish(self.layer))

    def _finish_writing(self, kernel: KernelBuilder, buffer: Buffer) -> None:
        """The first kernel that writes to a buffer fills its halo."""
        if buffer.layout.has_halo and buffer not in self._filled:
            self._filled.add(buffer)
            kernel.fill_halo(buffer)
        self.finish(kernel)

    def _widest(self, value: Value, layout: Layout) -> Layout:
        for other in self._wanted[value]:
            layout = layout.merged(other) or layout
        return layout


def port_view(port: str, value: Value, space: Space) -> BufferView:
    return Buffer(port, space, value.shape, Layout.plain(value.dtype)).view


def _wanted(graph: Graph, needs: Mapping[Node, Layout]) -> dict[Value, list[Layout]]:
    """The layouts in which each value will be needed, reshaped or not."""
    wanted: dict[Value, list[Layout]] = defaultdict(list)
    for node in reversed(graph.nodes):
        if node in needs:
            wanted[node.input].insert(0, needs[node])
        elif isinstance(node.op, ops.Reshape):
            wanted[node.input] += [each for each in wanted[node.output] if not each.has_halo]
    return wanted


def _interleaves(source: BufferView, destination: BufferView) -> bool:
    """Whether a copy turns a few planes into the channels of pixels, as from NCHW to NHWC."""
    if source.shape != destination.shape or len(source.shape) < 2:
        return False
    *_, pixels, channels = destination.axes
    strides = source.axes[-2].stride, pixels.stride, channels.stride
    return 1 < channels.length <= _MOST_PLANES and strides == (1, channels.length, 1)


def _serves(view: BufferView, layout: Layout) -> bool:
    if view.buffer.space is not Space.ARENA or view.layout.merged(layout) != view.layout:
        return False
    return view == view.buffer.view or (view.is_dense and not view.layout.has_halo)


Piece = tuple[KernelBuilder, Expr]
"""A kernel that computes all or part of a node's result, and that result within it."""

MAIN_LOOPS: Registry[Callable[[Node[Any], Scheduler], Iterator[Piece]]] = Registry()

LAYOUTS: Registry[Callable[[Node[Any], InstructionSet], Layout | None]] = Registry()
"""How a node needs to find its first operand, if that matters to it."""


def set_main_loop(kernel: KernelBuilder, main_loop: MainLoop, element: Element) -> int:
    kernel.main_loop = main_loop
    return kernel.step(Opcode.MAIN_LOOP, element)


def slide(data: BufferView, window: Window, shape: Shape) -> tuple[BufferView, tuple[Axis, Axis]]:
    """The corner of the window for each pixel of a result of `shape`, and the window's axes."""
    (top, _), (left, _) = window.padding
    return corners(data, (-top, -left), window.stride, shape), taps(data, window)


def corners(data: BufferView, first: Pair, stride: Pair, shape: Shape) -> BufferView:
    (_, picture), rows, columns, channels = data.axes
    pixels = Axis(shape[1], rows.stride * stride[0]), Axis(shape[2], columns.stride * stride[1])
    moved = first[0] * rows.stride + first[1] * columns.stride
    return data.with_axes((Axis(shape[0], picture), *pixels, channels), moved)


def taps(data: BufferView, window: Window) -> tuple[Axis, Axis]:
    (height, width), (down, across) = window.kernel, window.dilation
    return Axis(height, data.axes[1].stride * down), Axis(width, data.axes[2].stride * across)


def biased(kernel: KernelBuilder, sums: int, bias: int | Array, bounds: CodeRange) -> Expr:
    """Sums plus a bias, which is deferred only if it makes them outgrow their lanes."""
    if lanes_for(bounds).itemsize > kernel.element(sums).itemsize:
        return Expr(sums, bounds, offset=bias)
    return Expr(kernel.added_to_sums(sums, bias), bounds)
