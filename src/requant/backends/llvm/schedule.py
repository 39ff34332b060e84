"""A schedule: the kernel calls that compute one sample. Also its verifier and its printer.

Memory safety has two halves. Here, each argument's reach is shown to lie inside its buffer. While
code is generated, each load and store is shown to lie inside its argument's reach.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from requant.backends.llvm.buffers import Buffer, BufferView, Space
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernels import (
    DepthwiseLoop,
    DotLoop,
    GatherLoop,
    Kernel,
    MainLoop,
    Opcode,
    ReduceLoop,
    Step,
    Tap,
)
from requant.plan.arena import Arena, Lifetime, liveness, overlaps


@dataclass(frozen=True, eq=False)
class KernelCall:
    """A kernel, and for each of its arguments the view at whose start it points."""

    kernel: Kernel
    arguments: tuple[BufferView, ...]
    layer: str

    def moved(self, distances: Mapping[Buffer, int]) -> "KernelCall":
        """The same work, so many elements further on in some of its buffers."""
        views = (
            view.with_axes(view.axes, distances.get(view.buffer, 0)) for view in self.arguments
        )
        return KernelCall(self.kernel, tuple(views), self.layer)


@dataclass(frozen=True, eq=False)
class Schedule:
    isa: InstructionSet
    calls: tuple[KernelCall, ...]
    arena: Arena[Buffer]
    """The working memory of one thread."""


def lifetimes_in(calls: Iterable[KernelCall]) -> dict[Buffer, Lifetime]:
    steps = ([x.buffer for x in call.arguments if x.buffer.space is Space.ARENA] for call in calls)
    return liveness(steps, lambda buffer: buffer.nbytes)


def verify(schedule: Schedule) -> Schedule:
    """Return `schedule`, having checked it."""
    written: set[Buffer] = set()
    breaches = [
        f"{call.layer}: {flaw}" for call in schedule.calls for flaw in _flaws(call, written)
    ]
    breaches += _collisions(schedule)
    if breaches:
        raise AssertionError("\n".join(["unsound schedule:", *breaches]))
    return schedule


def _flaws(call: KernelCall, written: set[Buffer]) -> Iterator[str]:
    stored = {call.arguments[argument].buffer for argument in call.kernel.written}
    for argument, view in enumerate(call.arguments):
        access, buffer = call.kernel.arguments[argument], view.buffer
        low, high = access.reach.moved(view.offset)
        if low < 0 or (high + 1) * access.element.itemsize > buffer.nbytes:
            yield f"it reaches elements {low}..{high}, outside {buffer.name}"
        if access.element != buffer.layout.element:
            yield f"it takes {buffer.name} for {access.element}"
        is_given = buffer.space in (Space.INPUT, Space.CONSTANT)
        if argument in call.kernel.written:
            if is_given:
                yield f"it writes to the {buffer.space.value} {buffer.name}"
            if buffer.layout.has_halo and buffer not in written and not call.kernel.halo:
                yield f"it leaves the halo of {buffer.name} unfilled"
        elif buffer in stored:
            yield f"it computes {buffer.name} in place"
        elif not is_given and buffer.space is not Space.STATE and buffer not in written:
            yield f"it reads {buffer.name} before anything writes it"
    written |= stored


def _collisions(schedule: Schedule) -> Iterator[str]:
    arena, lifetimes = schedule.arena, lifetimes_in(schedule.calls)
    for buffer in lifetimes:
        if not 0 <= arena.offsets[buffer] <= arena.nbytes - buffer.nbytes:
            yield f"{buffer.name} lies outside the arena"
    for buffer, other in overlaps(arena, lifetimes):
        yield f"{buffer.name} overlaps {other.name}"


def format_schedule(schedule: Schedule) -> str:
    """The calls in order, and then each kernel once."""
    numbers = {
        each: i for i, each in enumerate(dict.fromkeys(call.kernel for call in schedule.calls))
    }
    lines = [f"schedule for {schedule.isa.name}, with an arena of {schedule.arena.nbytes} bytes"]
    for call in schedule.calls:
        lines.append(f"{call.layer}: call kernel {numbers[call.kernel]}")
        lines += (f"  ${i} = {_view(view, schedule)}" for i, view in enumerate(call.arguments))
    for kernel, number in numbers.items():
        lines.append(f"kernel {number}: {_loops(kernel)}")
        if halo := kernel.halo:
            lines.append(f"  fill the halo of ${halo.buffer} with ${halo.fill}")
        lines += (f"  %{i} = {_step(step, kernel)}" for i, step in enumerate(kernel.steps))
    return "\n".join(lines)


def _view(view: BufferView, schedule: Schedule) -> str:
    buffer, layout = view.buffer, view.layout
    place = (
        f"at {schedule.arena.offsets[buffer]}"
        if buffer.space is Space.ARENA
        else buffer.space.value
    )
    parts = [f"{buffer.name} ({place}): {layout.element}{list(buffer.shape)}"]
    if layout.zero:
        parts.append(f"less {layout.zero}")
    if layout.has_halo:
        (top, bottom), (left, right) = layout.halo
        parts.append(f"halo {top}+{bottom} {left}+{right} of {layout.fill}")
    return ", ".join(parts)


def _loops(kernel: Kernel) -> str:
    tiling = kernel.tiling
    order = (", by block", ", by line and block", "")[tiling.block_depth]
    size = f"{kernel.lines}x{kernel.length}x{kernel.channels}"
    return f"{size} in tiles of {tiling.rows}x{tiling.block}{order}"


def _step(step: Step, kernel: Kernel) -> str:
    main_loop = kernel.main_loop if step.opcode is Opcode.MAIN_LOOP else None
    name = _main_loop(main_loop) if main_loop else step.opcode.name.lower()
    proved = f" in {step.proved.low}..{step.proved.high}" if step.proved else ""
    return f"{' '.join([name, *_operands(step)])}: {step.element}{proved}"


def _operands(step: Step) -> Iterator[str]:
    if step.argument is not None:
        if step.opcode is Opcode.MAIN_LOOP:
            yield "plus"
        yield f"${step.argument}" + (f"+{step.offset}" if step.offset else "")
    elif step.opcode is Opcode.LITERAL:
        yield str(step.offset)
    yield from (f"%{operand}" for operand in step.operands)


def _main_loop(loop: MainLoop) -> str:
    match loop:
        case DotLoop():
            flush = f", flushing {loop.partial} in {loop.flush} of them" if loop.flush else ""
            return f"dot ${loop.data} ${loop.weights} over {_counts(loop.taps)} words{flush}"
        case DepthwiseLoop():
            return f"depthwise ${loop.data} ${loop.weights} from {len(loop.words)} words"
        case ReduceLoop():
            weights = "" if loop.weights is None else f" ${loop.weights}"
            return f"{loop.fold.value} ${loop.data}{weights} over {_counts(loop.taps)} taps"
        case GatherLoop():
            return f"gather ${loop.data} at ${loop.indices} of {loop.axis.length}"


def _counts(taps: Iterable[Tap]) -> str:
    return "x".join(str(tap.turns) for tap in taps)
