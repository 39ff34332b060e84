"""LLVM's back end, which turns IR into object code. It imports little, for helpers' sake."""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding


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
