"""Plans as text."""

from collections.abc import Iterable, Iterator

from requant.plan.kernels import (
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
from requant.plan.program import Schedule
from requant.plan.views import Space, View


def format_schedule(schedule: Schedule) -> str:
    """The calls in order, and then each kernel once."""
    numbers = {
        each: i for i, each in enumerate(dict.fromkeys(call.kernel for call in schedule.calls))
    }
    lines = [f"plan for {schedule.isa.name}, with an arena of {schedule.arena_bytes} bytes"]
    for call in schedule.calls:
        lines.append(f"{call.layer}: call kernel {numbers[call.kernel]}")
        lines += (f"  ${i} = {_view(view, schedule)}" for i, view in enumerate(call.arguments))
    for kernel, number in numbers.items():
        lines.append(f"kernel {number}: {_loops(kernel)}")
        lines += (f"  %{i} = {_step(step, kernel)}" for i, step in enumerate(kernel.steps))
    return "\n".join(lines)


def _view(view: View, schedule: Schedule) -> str:
    buffer, layout = view.buffer, view.layout
    place = f"at {schedule.offsets[buffer]}" if buffer.space is Space.ARENA else buffer.space.value
    parts = [f"{buffer.name} ({place}): {layout.element}{list(buffer.shape)}"]
    if layout.zero:
        parts.append(f"less {layout.zero}")
    if layout.has_halo:
        (top, bottom), (left, right) = layout.halo
        parts.append(f"framed {top}+{bottom} {left}+{right} by {layout.fill}")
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
        yield f"${step.argument}" + (f"+{step.offset}" if step.offset else "")
    elif step.opcode is Opcode.LITERAL:
        yield str(step.offset)
    yield from (f"%{operand}" for operand in step.operands)


def _main_loop(main_loop: MainLoop) -> str:
    match main_loop:
        case DotLoop():
            flush = (
                f", flushing {main_loop.partial} in {main_loop.flush} of them"
                if main_loop.flush
                else ""
            )
            return f"dot ${main_loop.data} ${main_loop.weights} over {_counts(main_loop.taps)} words{flush}"
        case DepthwiseLoop():
            return f"depthwise ${main_loop.data} ${main_loop.weights} from {len(main_loop.pairings)} pairings"
        case ReduceLoop():
            weights = "" if main_loop.weights is None else f" ${main_loop.weights}"
            return f"{main_loop.fold.value} ${main_loop.data}{weights} over {_counts(main_loop.taps)} taps"
        case GatherLoop():
            return f"pick ${main_loop.data} at ${main_loop.indices} of {main_loop.axis.length}"


def _counts(taps: Iterable[Tap]) -> str:
    return "x".join(str(tap.turns) for tap in taps)
