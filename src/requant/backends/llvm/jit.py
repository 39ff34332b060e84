"""Functions for this machine: from the cache or compiled, and loaded into this process."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite

from requant import version
from requant.backends.llvm.cache import code_cache, name_for
from requant.backends.llvm.ir_builder import Ir
from requant.backends.llvm.isa import INSTRUCTION_SETS, InstructionSet
from requant.support import host
from requant.support.errors import UsageError, suggest
from requant.support.processes import Child

_MODULES_FOR_A_WORKER = 16  # starting one takes as long as compiling several
_MOST_WORKERS = 3  # more would wait for this process to write their IR

Emit = Callable[[str], str]
"""It gives the text of a module that defines one function, of the given name."""

_lock = threading.Lock()
_addresses: dict[str, int] = {}


class Processor(NamedTuple):
    """In LLVM's own words."""

    triple: str
    cpu: str
    features: str


def load_functions(emitters: Mapping[str, Emit], isa: InstructionSet, cores: int = 1) -> list[int]:
    """The address of each emitter's function. It is called only if its key is new to the cache."""
    processor = processor_for(isa)
    context = _compiler_digest(), repr((processor, isa))
    named = {name_for(*context, key): emit for key, emit in emitters.items()}
    with _lock:
        wanted = {name: emit for name, emit in named.items() if name not in _addresses}
        for name, code in _object_code(wanted, processor, cores).items():
            _engine().add_object_file(_llvm().ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
            assert _addresses[name], name
        return [_addresses[name] for name in named]


def _object_code(
    emitters: Mapping[str, Emit], processor: Processor, cores: int
) -> dict[str, bytes]:
    stored = code_cache()
    objects = {name: code for name in emitters if (code := stored.read(name))}
    missing = [name for name in emitters if name not in objects]
    modules = (emitters[name](name) for name in missing)
    compiled = compile_all(modules, processor, _workers_for(len(missing), cores))
    for name, code in zip(missing, compiled, strict=True):
        objects[name] = code
        stored.write(name, code)
    return objects


@cache
def _compiler_digest() -> str:
    """Of all the source, so that no list of the files that decide code has to be kept right.

    The versions stand in for it where an application was frozen without source.
    """
    sources = sorted(Path(version.__file__).parent.rglob("[!.]*.py"))
    versions = version.__version__, llvmlite.__version__, _llvm().llvm_version_info
    return name_for(repr(versions), *(path.read_bytes() for path in sources))


def choose_instruction_set() -> InstructionSet:
    """The one that REQUANT_ISA names, or else the fastest that this machine has."""
    usable = [name for name, each in INSTRUCTION_SETS.items() if is_supported(each)]
    name = os.environ.get("REQUANT_ISA") or usable[0]
    if name not in usable:
        cause = "this CPU lacks" if name in INSTRUCTION_SETS else "is no instruction set"
        raise UsageError(f"REQUANT_ISA is {name!r}, which {cause}. {suggest(name, usable)}")
    return INSTRUCTION_SETS[name]


def is_supported(isa: InstructionSet) -> bool:
    if isa.architecture not in (None, host.architecture()):
        return False
    return all(_host_features().get(feature) for feature in isa.features)


def processor_for(isa: InstructionSet, triple: str | None = None) -> Processor:
    """By default, for this process."""
    features = dict.fromkeys(isa.features, True) if isa.cpu else _host_features()
    listed = ",".join(("+" if has else "-") + name for name, has in features.items())
    cpu = isa.cpu or _llvm().get_host_cpu_name()
    return Processor(triple or _host_triple(), cpu, listed)


def _host_triple() -> str:
    """LLVM's loader aborts on Windows's own objects. ELF ones keep its calling convention."""
    triple = str(_llvm().get_process_triple())
    return f"{triple}-elf" if sys.platform == "win32" else triple


@cache
def _host_features() -> Mapping[str, bool]:
    features = {}
    with suppress(RuntimeError):  # LLVM cannot tell on every system
        features = dict(_llvm().get_host_cpu_features())
    if host.architecture() == "aarch64":  # and on Arm it looks for few
        features |= {"neon": True, "dotprod": host.has_arm_dot_product()}
    return dict(sorted(features.items()))


def compile_all(modules: Iterable[str], processor: Processor, workers: int) -> list[bytes]:
    """Object code for each text, with the aid of so many child processes.

    llvmlite compiles one module at a time in a process. The workers begin while the later texts
    are written, and this process then starts from the other end. One that fails costs only time.
    """
    if not workers:
        return [compile_object(text, processor) for text in modules]

    @cache
    def child_of(thread: int) -> Child:
        return children.enter_context(closing(Child()))

    def in_child(text: str) -> bytes:
        return child_of(threading.get_ident()).call(compile_object, text, processor)

    with ExitStack() as children, ThreadPoolExecutor(workers) as pool:
        jobs = [(text, pool.submit(in_child, text)) for text in modules]
        objects = [
            compile_object(text, processor) if job.cancel() or job.exception() else job.result()
            for text, job in reversed(jobs)
        ]
    return objects[::-1]


def _workers_for(modules: int, cores: int) -> int:
    if getattr(sys, "frozen", False):  # sys.executable is then an application, and no Python
        return 0
    return min(modules // _MODULES_FOR_A_WORKER, cores - 1, _MOST_WORKERS)


def compile_object(text: str, processor: Processor) -> bytes:
    machine = _machine(processor)
    return bytes(machine.emit_object(_module(text, machine)))


def compile_assembly(text: str, processor: Processor) -> str:
    machine = _machine(processor)
    return str(machine.emit_assembly(_module(text, machine)))


def _module(text: str, machine: Ir) -> Ir:
    module = _llvm().parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


@cache
def _machine(processor: Processor) -> Ir:
    """No pass runs on the IR, which is written as it should be. Level 1 is enough for the rest."""
    options = {"opt": 1, "reloc": "pic", "codemodel": "small", "jit": True}
    triple, cpu, features = processor
    if "windows" in triple:
        # There a frame of over a page calls the system's __chkstk. The loader has no room for the
        # table that a short call would go through, and no other code calls anything.
        options |= {"reloc": "static", "codemodel": "large"}
    return _llvm().Target.from_triple(triple).create_target_machine(cpu, features, **options)


@cache
def _engine() -> Ir:
    """What loads object code into this process."""
    llvm = _llvm()
    machine = llvm.Target.from_triple(_host_triple()).create_target_machine(jit=True)
    # llvmlite's own memory manager keeps an object's constants within reach of its code.
    return llvm.create_mcjit_compiler(_module("", machine), machine, use_lmm=True)


@cache
def _llvm() -> Ir:
    """LLVM itself is large, and many commands never need it."""
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding
