"""The instruction sets that code is generated for, and all that differs between them."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from requant.numerics.dtypes import DType
from requant.support.errors import UsageError, suggest


@dataclass(frozen=True)
class InstructionSet:
    """The tables name an intrinsic for each vector width. Any other gets portable code."""

    name: str
    widths: tuple[int, ...]
    """The 32-bit lanes of each kind of vector register, the widest first."""
    registers: int
    architecture: str | None = None
    cpu: str | None = None
    """LLVM's name for the oldest processor to compile for; None for this machine's own."""
    features: tuple[str, ...] = ()
    byte_type: DType | None = None
    """What an instruction that sums four 8-bit products takes its data as, if there is one."""
    pairs: Mapping[int, str] = field(default_factory=dict, repr=False)
    quads: Mapping[int, str] = field(default_factory=dict, repr=False)
    pack: Mapping[int, str] = field(default_factory=dict, repr=False)
    pack_unsigned: Mapping[int, str] = field(default_factory=dict, repr=False)
    shuffle_bytes: Mapping[int, str] = field(default_factory=dict, repr=False)

    def emulated(self) -> "InstructionSet":
        """The same plans, with each intrinsic replaced by its meaning, for any CPU to run."""
        return InstructionSet(self.name, self.widths, self.registers, byte_type=self.byte_type)


_PORTABLE = InstructionSet("portable", widths=(4,), registers=16)
_AVX2 = InstructionSet(
    "avx2",
    widths=(8, 4),
    registers=16,
    architecture="x86_64",
    cpu="x86-64-v3",
    features=("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
    pairs={4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd"},
    pack={4: "llvm.x86.sse2.packssdw.128", 8: "llvm.x86.avx2.packssdw"},
    pack_unsigned={4: "llvm.x86.sse41.packusdw", 8: "llvm.x86.avx2.packusdw"},
    shuffle_bytes={8: "llvm.x86.avx2.pshuf.b"},
)
_AVX512 = replace(
    _AVX2,
    name="avx512",
    widths=(16, 8, 4),
    registers=32,
    cpu="x86-64-v4",
    features=(*_AVX2.features, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    pairs={**_AVX2.pairs, 16: "llvm.x86.avx512.pmaddw.d.512"},
    pack={**_AVX2.pack, 16: "llvm.x86.avx512.packssdw.512"},
    pack_unsigned={**_AVX2.pack_unsigned, 16: "llvm.x86.avx512.packusdw.512"},
)
_AVX_VNNI = replace(
    _AVX2,
    name="avx-vnni",
    features=(*_AVX2.features, "avxvnni"),
    byte_type=DType.UINT8,
    quads={4: "llvm.x86.avx512.vpdpbusd.128", 8: "llvm.x86.avx512.vpdpbusd.256"},
)
_AVX512_VNNI = replace(
    _AVX512,
    name="avx512-vnni",
    features=(*_AVX512.features, "avx512vnni"),
    byte_type=DType.UINT8,
    quads={**_AVX_VNNI.quads, 16: "llvm.x86.avx512.vpdpbusd.512"},
)
_ARM_DOT = InstructionSet(
    "arm-dot",
    widths=(4,),
    registers=32,
    architecture="aarch64",
    cpu="generic",
    features=("neon", "dotprod"),
    byte_type=DType.INT8,
    quads={4: "llvm.aarch64.neon.sdot.v4i32.v16i8"},
)

INSTRUCTION_SETS = {
    each.name: each for each in (_AVX512_VNNI, _AVX_VNNI, _AVX512, _AVX2, _ARM_DOT, _PORTABLE)
}
"""The fastest first."""

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


def choose_instruction_set() -> InstructionSet:
    """The one that REQUANT_ISA names, or else the fastest that this machine has."""
    usable = [name for name, each in INSTRUCTION_SETS.items() if is_supported(each)]
    name = os.environ.get("REQUANT_ISA") or usable[0]
    if name not in usable:
        cause = "this CPU lacks" if name in INSTRUCTION_SETS else "is no instruction set"
        raise UsageError(f"REQUANT_ISA is {name!r}, which {cause}. {suggest(name, usable)}")
    return INSTRUCTION_SETS[name]


def is_supported(isa: InstructionSet) -> bool:
    machine = platform.machine().lower()
    if isa.architecture not in (None, _ARCHITECTURES.get(machine, machine)):
        return False
    return all(host_features().get(feature) for feature in isa.features)


@cache
def host_features() -> Mapping[str, bool]:
    from llvmlite import binding

    try:
        return dict(binding.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot tell on every system
        return {}
