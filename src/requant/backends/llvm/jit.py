"""Functions for this machine: from the cache or compiled, and loaded into this process."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from llvmlite import binding

from requant.backends.llvm.cache import code_cache, name_for
from requant.backends.llvm.isa import InstructionSet, host_features
from requant.runtime.batches import thread_count
from requant.support.processes import Child, RuntimeFailedError


class Processor(NamedTuple):
    """In LLVM's own words."""

    triple: str
    cpu: str
    features: str


def compile_object(text: str, processor: Processor) -> bytes:
    machine = _machine(processor)
    return bytes(machine.emit_object(_module(text, machine)))


def compile_assembly(text: str, processor: Processor) -> str:
    machine = _machine(processor)
    return str(machine.emit_assembly(_module(text, machine)))


@cache
def engine() -> Any:
    """What loads object code into this process."""
    machine = _target(binding.get_process_triple()).create_target_machine(jit=True)
    # llvmlite's own memory manager keeps an object's constants within reach of its code.
    return binding.create_mcjit_compiler(_module("", machine), machine, use_lmm=True)


def _module(text: str, machine: Any) -> Any:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


@cache
def _machine(processor: Processor) -> Any:
    """No pass runs on the IR, which is written as it should be. Level 1 is enough for the rest."""
    options = {"opt": 1, "reloc": "pic", "codemodel": "small", "jit": True}
    triple, cpu, features = processor
    return _target(triple).create_target_machine(cpu, features, **options)


def _target(triple: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple)


_MODULES_FOR_A_HELPER = 16  # starting one takes as long as compiling a few
_MOST_HELPERS = 3  # more would wait for this process to write their IR

_Queue = SimpleQueue[tuple[str, str] | None]


def compile_all(
    modules: Iterable[tuple[str, str]], count: int, processor: Processor
) -> dict[str, bytes]:
    """Object code for `count` named texts. Helpers begin while the later ones are written."""
    helpers = _helpers_for(count)
    queue, texts, objects = _Queue(), dict[str, str](), dict[str, bytes]()
    with ThreadPoolExecutor(max(helpers, 1)) as pool:
        try:
            for _ in range(helpers):
                pool.submit(_help, queue, processor, objects)
            for name, text in modules:
                texts[name] = text
                queue.put((name, text))
        finally:
            for _ in range(helpers + 1):
                queue.put(None)
        for name, text in _taken_from(queue):
            objects[name] = compile_object(text, processor)
    # A helper that failed has cost only time.
    return {name: objects.get(name) or compile_object(texts[name], processor) for name in texts}


def _helpers_for(modules: int) -> int:
    if getattr(sys, "frozen", False):  # sys.executable is then an application, and no Python
        return 0
    return min(modules // _MODULES_FOR_A_HELPER, thread_count(None) - 1, _MOST_HELPERS)


def _help(queue: _Queue, processor: Processor, objects: dict[str, bytes]) -> None:
    with suppress(OSError, RuntimeFailedError), closing(Child()) as child:
        for name, text in _taken_from(queue):
            objects[name] = child.call(compile_object, text, processor)


def _taken_from(queue: _Queue) -> Iterator[tuple[str, str]]:
    while job := queue.get():
        yield job


Emit = Callable[[str], str]
"""It gives the text of a module that defines one function, of the given name."""


class Function(NamedTuple):
    name: str
    code: bytes
    """An object file that defines it."""


_lock = threading.Lock()
_objects: dict[str, bytes] = {}
_addresses: dict[str, int] = {}


def compiled(emitters: Mapping[str, Emit], isa: InstructionSet) -> list[Function]:
    """A function for each emitter, which is called only if its key is new to the cache."""
    generator = _generator(), describe_back_end(isa)
    named = {name_for(*generator, key): emit for key, emit in emitters.items()}
    with _lock:
        if wanted := {name: emit for name, emit in named.items() if name not in _objects}:
            _objects.update(_fetch(wanted, processor_for(isa)))
        return [Function(name, _objects[name]) for name in named]


def _fetch(emitters: Mapping[str, Emit], processor: Processor) -> dict[str, bytes]:
    stored = code_cache()
    objects = {name: code for name in emitters if (code := stored.read(name))}
    if missing := [name for name in emitters if name not in objects]:
        modules = ((name, emitters[name](name)) for name in missing)
        objects |= compile_all(modules, len(missing), processor)
        for name in missing:
            stored.write(name, objects[name])
    return objects


def load(function: Function) -> int:
    """Its address in this process."""
    name = function.name
    with _lock:
        if name not in _addresses:
            engine().add_object_file(binding.ObjectFileRef.from_data(function.code))
            engine().finalize_object()
            _addresses[name] = engine().get_function_address(name)
            assert _addresses[name], name
        return _addresses[name]


def describe_back_end(isa: InstructionSet) -> str:
    """All that object code depends on, but for the text that it is compiled from."""
    return repr((binding.llvm_version_info, processor_for(isa), isa))


def processor_for(isa: InstructionSet, triple: str | None = None) -> Processor:
    """By default, for this process."""
    features = ",".join(f"+{feature}" for feature in isa.features)
    model = _host_processor() if isa.cpu is None else (isa.cpu, features)
    return Processor(triple or binding.get_process_triple(), *model)


@cache
def _host_processor() -> tuple[str, str]:
    features = (("+" if has else "-") + name for name, has in sorted(host_features().items()))
    return binding.get_host_cpu_name(), ",".join(features)


@cache
def _generator() -> str:
    """What tells this code generator from any other: its source."""
    here = Path(__file__).parent
    sources = [*here.glob("*.py"), *(here.parents[1] / "plan").glob("*.py")]
    return name_for(*(path.read_bytes() for path in sorted(sources)))
