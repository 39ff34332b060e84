"""Making a model ready to run in this process.

A file that is wholly integer is kept in the cache, compiled. The next time nothing is read into a
graph, lowered or planned, and the modules that do those things are not even imported.
"""

import os
import pickle
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from requant.api.keywords import Keywords, read_options
from requant.api.paths import as_path
from requant.collector import paused_collection
from requant.diagnostics import Remarks, collect_remarks, repeat
from requant.execute.cache import model_cache, name_for
from requant.execute.codegen.machine import describe_back_end
from requant.execute.isa import choose_instruction_set
from requant.execute.native import NativeProgram, NativeRunner
from requant.execute.program import Program, Worker
from requant.ir import Batch
from requant.version import __version__

if TYPE_CHECKING:
    from requant.api.models import ModelLike

_SELF_CONTAINED = (b"TFL3", b"TOSA")
"""The identifiers of the formats that never refer to another file."""
_MOST_FILE_BYTES = 2**25
_AS_ON_DEVICE: Keywords = {"keep_layout": True}
"""Ports keep their layout, since the outputs are to be those of the file's own runtime."""


@dataclass(frozen=True)
class Started(Program):
    """It holds addresses, and so cannot go to another process."""

    run: Worker[Batch]

    def start(self) -> Worker[Batch]:
        return self.run


class _Entry(NamedTuple):
    program: NativeProgram
    signature: str | None
    remarks: Remarks


def portable(
    model: "ModelLike", like: str | None, signature: str | None, keywords: Keywords
) -> Program:
    """A program that is yet to start, here or in another process."""
    from requant.api.models import as_program

    return as_program(model, like, signature, _AS_ON_DEVICE | keywords)


def start(
    model: "ModelLike", like: str | None, signature: str | None, keywords: Keywords
) -> Started:
    with paused_collection():
        name = _name(model, like, signature, keywords)
        if name and (stored := model_cache().read(name)):
            return _started(pickle.loads(stored), keywords)
        with collect_remarks() as remarks:
            program = portable(model, like, signature, keywords)
            compiled = program.compiled()
        if compiled is None:
            repeat(remarks)
            ports = program.inputs, program.outputs
            return Started(*ports, program.start(), signature=program.signature)
        entry = _Entry(compiled, program.signature, remarks)
        if name and name == _name(model, like, signature, keywords):  # the file may have changed
            model_cache().write(name, pickle.dumps(entry, pickle.HIGHEST_PROTOCOL))
        return _started(entry, keywords)


def _started(entry: _Entry, keywords: Keywords) -> Started:
    repeat(entry.remarks)
    program = entry.program
    runner = NativeRunner(program, keywords.get("threads"))
    return Started(program.inputs, program.outputs, runner.run, signature=entry.signature)


def _name(model: object, like: str | None, signature: str | None, keywords: Keywords) -> str | None:
    """A name for all that the compiled model depends on, if it is one to keep."""
    path = as_path(model)
    if path is None or (data := _keepable_contents(path)) is None:
        return None
    request = path, like, signature, read_options(_AS_ON_DEVICE | keywords)
    # Tables are filled by NumPy and by the system's own mathematical functions.
    system = sys.version, np.__version__, platform.node(), platform.release()
    back_end = describe_back_end(choose_instruction_set())
    return name_for(data, repr((request, system, back_end)), _installation())


def _keepable_contents(path: Path) -> bytes | None:
    with suppress(OSError, ValueError):  # the reader will say what is wrong
        if path.is_file() and path.stat().st_size <= _MOST_FILE_BYTES:
            data = path.read_bytes()
            return data if data[4:8] in _SELF_CONTAINED else None
    return None


@cache
def _installation() -> str:
    """What tells this requant from any other, released or not, without reading all of it."""
    stamps, folders = [], [str(Path(__file__).parent.parent)]
    for folder in folders:
        for entry in list(os.scandir(folder)):
            if entry.name.endswith(".py"):
                stamps.append((entry.path, entry.stat().st_size, entry.stat().st_mtime_ns))
            elif entry.is_dir() and entry.name != "__pycache__":
                folders.append(entry.path)
    return repr((__version__, sorted(stamps)))
