"""Plans as text."""

from collections.abc import Iterable, Iterator

from requant.plan.kernels import (
    Core,
    Depthwise,
    Dot,
    Kernel,
    Opcode,
    Pick,
    Step,
    Sweep,
    Tap,
)
from requant.plan.program import Plan
from requant.plan.views import Space, View


def format_plan(plan: Plan) -> str:
    """The calls in order, and then each kernel once."""
    numbers = {each: i for i, each in enumerate(dict.fromkeys(call.kernel for call in plan.calls))}
    lines = [f"plan for {plan.isa.name}, with an arena of {plan.arena_bytes} bytes"]
    for call in plan.calls:
        lines.append(f"{call.layer}: call kernel {numbers[call.kernel]}")
        lines += (f"  ${i} = {_view(view, plan)}" for i, view in enumerate(call.arguments))
    for kernel, number in numbers.items():
        lines.append(f"kernel {number}: {_loops(kernel)}")
        lines += (f"  %{i} = {_step(step, kernel)}" for i, step in enumerate(kernel.steps))
    return "\n".join(lines)


def _view(view: View, plan: Plan) -> str:
    buffer, layout = view.buffer, view.layout
    place = f"at {plan.offsets[buffer]}" if buffer.space is Space.ARENA else buffer.space.value
    parts = [f"{buffer.name} ({place}): {layout.element}{list(buffer.shape)}"]
    if layout.zero:
        parts.append(f"less {layout.zero}")
    if layout.is_framed:
        (top, bottom), (left, right) = layout.margins
        parts.append(f"framed {top}+{bottom} {left}+{right} by {layout.fill}")
    return ", ".join(parts)


def _loops(kernel: Kernel) -> str:
    tiling = kernel.tiling
    order = (", by block", ", by line and block", "")[tiling.block_depth]
    size = f"{kernel.lines}x{kernel.length}x{kernel.channels}"
    return f"{size} in tiles of {tiling.rows}x{tiling.block}{order}"


def _step(step: Step, kernel: Kernel) -> str:
    core = kernel.core if step.opcode is Opcode.CORE else None
    name = _core(core) if core else step.opcode.name.lower()
    proved = f" in {step.proved.low}..{step.proved.high}" if step.proved else ""
    return f"{' '.join([name, *_operands(step)])}: {step.element}{proved}"


def _operands(step: Step) -> Iterator[str]:
    if step.argument is not None:
        yield f"${step.argument}" + (f"+{step.offset}" if step.offset else "")
    elif step.opcode is Opcode.LITERAL:
        yield str(step.offset)
    yield from (f"%{operand}" for operand in step.operands)


def _core(core: Core) -> str:
    match core:
        case Dot():
            flush = f", flushing {core.partial} in {core.flush} of them" if core.flush else ""
            return f"dot ${core.data} ${core.weights} over {_counts(core.taps)} words{flush}"
        case Depthwise():
            return f"depthwise ${core.data} ${core.weights} from {len(core.pairings)} pairings"
        case Sweep():
            weights = "" if core.weights is None else f" ${core.weights}"
            return f"{core.fold.value} ${core.data}{weights} over {_counts(core.taps)} taps"
        case Pick():
            return f"pick ${core.data} at ${core.indices} of {core.axis.length}"


def _counts(taps: Iterable[Tap]) -> str:
    return "x".join(str(tap.turns) for tap in taps)
