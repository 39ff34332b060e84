"""Building a folder of generated C into a program, and running it here or on an emulated board."""

import math
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from requant.ir import Batch, Graph
from requant.plan.cascades import nbytes
from requant.support.processes import RuntimeFailedError, time_allowed

_HARNESS = Path(__file__).with_name("harness")
_PATIENCE_SECONDS = 1800
_LINES_QUOTED = 6
_CLOCK_SHIFT = 7  # an emulated instruction takes 2**7 ns, and so several ticks of SysTick


class TooLargeError(RuntimeFailedError):
    """The program does not fit the board's memory."""


@dataclass(frozen=True)
class CMachine:
    name: str
    compiler: Sequence[str]
    """The command, with its flags for this processor."""
    support: Sequence[str]
    """The flags and files that make a program of the model and `main.c`."""
    emulator: Sequence[str] = ()
    hertz: int = 0
    """Of the board's SysTick."""

    @property
    def missing(self) -> list[str]:
        return [each for each in (*self.compiler[:1], *self.emulator[:1]) if not shutil.which(each)]


def _board(name: str, cpu: str, board: str, hertz: int, memory: range) -> CMachine:
    support = (
        *(str(_HARNESS / "board.c"), "-T", str(_HARNESS / "board.ld"), "-nostartfiles"),
        f"-Wl,--defsym=memory_start={memory.start},--defsym=memory_end={memory.stop}",
    )
    emulator = (
        *("qemu-system-arm", "-machine", board, "-display", "none", "-nic", "none"),
        *("-semihosting", "-icount", f"shift={_CLOCK_SHIFT}", "-kernel"),
    )
    compiler = "arm-none-eabi-gcc", f"-mcpu={cpu}", "-mthumb", "-mfloat-abi=hard"
    return CMachine(f"Emulated {name}", compiler, support, emulator, hertz)


_HOST_COMPILER = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
HOST = CMachine("This computer", (_HOST_COMPILER,), (str(_HARNESS / "host.c"),))
MPS2_AN386 = _board(
    "Cortex-M4", "cortex-m4", "mps2-an386", 25_000_000, range(0x21000000, 0x22000000)
)
MPS3_AN547 = _board(
    "Cortex-M55", "cortex-m55", "mps3-an547", 32_000_000, range(0x60000000, 0x70000000)
)


@dataclass(frozen=True)
class Execution:
    outputs: Batch
    passed_self_test: bool
    instructions: int
    """Of the first sample's run. This and what follows are 0, or empty, except on a board."""
    by_layer: Sequence[int]
    """Only of a profiled run, whose hooks are counted in `instructions` and hardly at all here."""
    flash: int
    """The model's code and constants."""


def execute(
    machine: CMachine, folder: Path, name: str, graph: Graph, batch: Batch, *, profile: bool = False
) -> Execution:
    """`graph` gives the ports of the C model `name`. Failure raises `RuntimeFailedError`."""
    count = len(next(iter(batch.values()))) if batch else 1
    folder = folder.resolve()
    flags = ["-std=c99", "-O2", "-iquote", str(folder), *[f"-D{name.upper()}_PROFILE"] * profile]
    compiler = [*machine.compiler, *flags]
    with TemporaryDirectory() as temporary:
        work = Path(temporary)
        (work / "ports.h").write_text(_ports_header(name, graph, count))
        samples = (batch[port][i].tobytes() for i in range(count) for port in graph.public_inputs)
        (work / "input.bin").write_bytes(b"".join(samples))
        _call([*compiler, "-c", str(folder / f"{name}.c"), "-o", "model.o"], work)
        others = str(folder / f"{name}_self_test.c"), str(_HARNESS / "main.c"), *machine.support
        program = str(work / "program.exe")  # Windows needs the suffix, and no other system minds
        _call([*compiler, "-I.", "model.o", *others, "-o", program], work)
        _call([*machine.emulator, program], work, time_allowed())
        data = (work / "output.bin").read_bytes()
        flash = _object_size(work) if machine.emulator else 0

    fields = [
        (f"f{i}", y.dtype.numpy, y.shape) for i, y in enumerate(graph.public_outputs.values())
    ]
    records = np.frombuffer(data, np.dtype(fields), count)
    outputs = {port: records[f"f{i}"].copy() for i, port in enumerate(graph.public_outputs)}
    failed, *ticks = np.frombuffer(data[records.nbytes :], np.uint64).tolist()
    per_tick = 1e9 / machine.hertz / 2**_CLOCK_SHIFT if machine.hertz else 0
    whole, *layers = (math.floor(each * per_tick) for each in ticks)
    return Execution(outputs, not failed, whole, layers if profile else (), flash)


def _ports_header(name: str, graph: Graph, count: int) -> str:
    """What `main.c` needs to know. Each list of sizes ends with -1."""
    sizes = (
        ", ".join(map(str, [*map(nbytes, side.values()), -1]))
        for side in (graph.public_inputs, graph.public_outputs)
    )
    macros = {
        "FUNCTION(word)": f"{name}_##word",
        "CONSTANT(word)": f"{name.upper()}_##word",
        "SAMPLES": count,
        "INPUT_SIZES": next(sizes),
        "OUTPUT_SIZES": next(sizes),
    }
    return f'#include "{name}.h"\n' + "".join(f"#define {k} {v}\n" for k, v in macros.items())


def _object_size(work: Path) -> int:
    _, figures = _call(["arm-none-eabi-size", "model.o"], work).splitlines()
    return int(figures.split()[0])


def _call(command: Sequence[str], work: Path, seconds: float = _PATIENCE_SECONDS) -> str:
    tool = Path(command[0]).name
    try:
        done = subprocess.run(
            command,
            cwd=work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as failure:
        raise RuntimeFailedError(f"{tool} did not finish: {failure}") from None
    if "the board's memory is full" in done.stderr:
        raise TooLargeError("the model does not fit the board's memory")
    if done.returncode:
        words = done.stderr.splitlines()[:_LINES_QUOTED]
        raise RuntimeFailedError("\n".join([f"{tool} ended with status {done.returncode}", *words]))
    return done.stdout
