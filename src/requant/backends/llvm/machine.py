"""Functions for this machine: from the cache or compiled, and loaded into this process."""

import threading
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding

from requant.backends.llvm.back_end import Processor, engine
from requant.backends.llvm.cache import code_cache, name_for
from requant.backends.llvm.isa import InstructionSet, host_features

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
        from requant.backends.llvm.helpers import compile_all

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
