"""LLVM's back end: turning IR into object code, and loading that into this process."""

import hashlib
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding

from requant.execute.codegen.cache import CodeCache
from requant.execute.isa import InstructionSet, host_features

Emit = Callable[[str], str]
"""It gives the text of a module that defines one function, of the given name."""

_lock = threading.Lock()
_addresses: dict[str, int] = {}


def load(identity: str, emit: Emit, isa: InstructionSet) -> int:
    """The address of a function, which is compiled only if `identity` is new to the cache."""
    triple = binding.get_process_triple()
    key = "\n".join([_generator(), triple, *_processor(isa), repr(isa), identity])
    name = "f" + hashlib.sha256(key.encode()).hexdigest()[:40]
    with _lock:
        if name not in _addresses:
            code = CodeCache.default().get(name, lambda: compile_object(emit(name), isa, triple))
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
            assert _addresses[name], name
        return _addresses[name]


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
    """What tells this code generator from any other: LLVM's version, and the source itself."""
    digest = hashlib.sha256(repr(binding.llvm_version_info).encode())
    package = Path(__file__).parent.parent
    sources = [package / "isa.py", package / "plan/kernels.py", *package.glob("codegen/*.py")]
    for path in sorted(sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()
