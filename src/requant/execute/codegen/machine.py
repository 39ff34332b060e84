"""LLVM's back end: turning IR into object code, and loading that into this process."""

import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding

from requant.execute.cache import code_cache, name_for
from requant.execute.isa import InstructionSet, host_features

Emit = Callable[[str], str]
"""It gives the text of a module that defines one function, of the given name."""


class Function(NamedTuple):
    name: str
    code: bytes
    """An object file that defines it."""


_lock = threading.Lock()
_functions: dict[str, Function] = {}
_addresses: dict[str, int] = {}


def compiled(identity: str, emit: Emit, isa: InstructionSet) -> Function:
    """A function, which is emitted only if `identity` is new to the cache."""
    name = name_for(_generator(), describe_back_end(isa), identity)
    with _lock:
        if name not in _functions:
            triple = binding.get_process_triple()
            code = code_cache().get(name, lambda: compile_object(emit(name), isa, triple))
            _functions[name] = Function(name, code)
        return _functions[name]


def load(function: Function) -> int:
    """Its address in this process."""
    name = function.name
    with _lock:
        if name not in _addresses:
            _engine().add_object_file(binding.ObjectFileRef.from_data(function.code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
            assert _addresses[name], name
        return _addresses[name]


def describe_back_end(isa: InstructionSet) -> str:
    """All that object code depends on, but for the text that it is compiled from."""
    return repr((binding.llvm_version_info, binding.get_process_triple(), _processor(isa), isa))


def compile_object(text: str, isa: InstructionSet, triple: str) -> bytes:
    machine = _machine(triple, *_processor(isa))
    return bytes(machine.emit_object(_module(text, machine)))


def compile_assembly(text: str, isa: InstructionSet, triple: str) -> str:
    machine = _machine(triple, *_processor(isa))
    return str(machine.emit_assembly(_module(text, machine)))


def _module(text: str, machine: Any) -> Any:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def _processor(isa: InstructionSet) -> tuple[str, str]:
    """LLVM's name for the processor, and its features."""
    if isa.cpu is None:
        return _host_processor()
    return isa.cpu, ",".join(f"+{feature}" for feature in isa.features)


@cache
def _host_processor() -> tuple[str, str]:
    features = (("+" if has else "-") + name for name, has in sorted(host_features().items()))
    return binding.get_host_cpu_name(), ",".join(features)


@cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    """No pass runs on the IR, which is written as it should be. Level 1 is enough for the rest."""
    options = {"opt": 1, "reloc": "pic", "codemodel": "small", "jit": True}
    return _target(triple).create_target_machine(cpu, features, **options)


def _target(triple: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple)


@cache
def _engine() -> Any:
    machine = _target(binding.get_process_triple()).create_target_machine(jit=True)
    # llvmlite's own memory manager keeps an object's constants within reach of its code.
    return binding.create_mcjit_compiler(_module("", machine), machine, use_lmm=True)


@cache
def _generator() -> str:
    """What tells this code generator from any other: its source."""
    package = Path(__file__).parent.parent
    sources = [package / "isa.py", package / "plan/kernels.py", *package.glob("codegen/*.py")]
    return name_for(*(path.read_bytes() for path in sorted(sources)))
