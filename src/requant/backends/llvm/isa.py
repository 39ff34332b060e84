"""The instruction sets that code is generated for, and all that differs between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from requant.backends.llvm.ir_builder import Pointer, Vector, intrinsic, joined, vector_type
from requant.backends.llvm.kernels import I8, I32, U16, Element, interleaving
from requant.numerics.dtypes import DType
from requant.numerics.rounding import ROUNDING_BIAS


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
    summing_pairs: Mapping[int, str] = field(default_factory=dict, repr=False)
    """Like `quads`, and unlike `pairs`, these add to the sums themselves."""
    quads: Mapping[int, str] = field(default_factory=dict, repr=False)
    pack: Mapping[int, str] = field(default_factory=dict, repr=False)
    pack_unsigned: Mapping[int, str] = field(default_factory=dict, repr=False)
    shuffle_bytes: Mapping[int, str] = field(default_factory=dict, repr=False)
    permute_bytes: str | None = field(default=None, repr=False)
    """An intrinsic that picks any bytes from two of the widest registers."""

    @property
    def byte_advantage(self) -> int:
        """How many 8-bit products take the time of one of 16 bits, given a `byte_type`."""
        return 2 if self.byte_type is DType.UINT8 else 4  # Arm has no sum of pairs

    def emulated(self) -> "InstructionSet":
        """The same schedules, with each intrinsic replaced by its meaning, for any CPU to run."""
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
    summing_pairs={4: "llvm.x86.avx512.vpdpwssd.128", 8: "llvm.x86.avx512.vpdpwssd.256"},
    quads={4: "llvm.x86.avx512.vpdpbusd.128", 8: "llvm.x86.avx512.vpdpbusd.256"},
)
_AVX512_VNNI = replace(
    _AVX512,
    name="avx512-vnni",
    features=(*_AVX512.features, "avx512vnni"),
    byte_type=DType.UINT8,
    summing_pairs={**_AVX_VNNI.summing_pairs, 16: "llvm.x86.avx512.vpdpwssd.512"},
    quads={**_AVX_VNNI.quads, 16: "llvm.x86.avx512.vpdpbusd.512"},
)
_AVX512_VBMI = replace(
    _AVX512_VNNI,
    name="avx512-vbmi",
    features=(*_AVX512_VNNI.features, "avx512vbmi"),
    permute_bytes="llvm.x86.avx512.vpermi2var.qi.512",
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
    each.name: each
    for each in (_AVX512_VBMI, _AVX512_VNNI, _AVX_VNNI, _AVX512, _AVX2, _ARM_DOT, _PORTABLE)
}
"""The fastest first."""

_SHUFFLED = 16  # the bytes that a shuffle can choose among
_PERMUTED = 64  # the bytes of a register that can be permuted


def dot(isa: InstructionSet, sums: Vector, data: Vector, weights: Vector) -> Vector:
    """`sums`, each lane with the products of its own word of `data` and `weights` added."""
    per_word = data.lanes // sums.lanes
    if name := {2: isa.summing_pairs, 4: isa.quads}.get(per_word, {}).get(sums.lanes):
        if isa.architecture == "x86_64":  # every version of LLVM takes these operands as words
            data, weights = data.bits_as(I32), weights.bits_as(I32)
        return sums.like_result_of(name, sums, data, weights)
    if per_word == 2 and (name := isa.pairs.get(sums.lanes)):
        return sums + sums.like_result_of(name, data, weights)
    products = data.to(sums.element) * weights.to(sums.element)
    first, *others = (products.shuffle(range(i, data.lanes, per_word)) for i in range(per_word))
    return sums + sum(others, first)


def interleave(isa: InstructionSet, parts: Sequence[Vector], order: Sequence[int]) -> list[Vector]:
    """Two registers of words. Each word holds one lane of all the parts, taken in `order`."""
    lanes, element = parts[0].lanes, parts[0].element
    if len(parts) == 4 and isa.permute_bytes:
        first, second = joined(parts[:2]), joined(parts[2:])
    elif len(parts) == 4:
        pairs = [_zipped(isa, *parts[:2]), _zipped(isa, *parts[2:])]
        return [each.bits_as(element) for each in interleave(isa, pairs, order)]
    else:
        first, second = parts
    halves = order[: lanes // 2], order[lanes // 2 :]
    return [first.shuffle(_words(half, len(parts), lanes), second) for half in halves]


def _zipped(isa: InstructionSet, low: Vector, high: Vector) -> Vector:
    """The bytes of each lane side by side. x86 can zip no more than 16 at once, but widens any."""
    if isa.architecture == "x86_64":
        return low.to(U16) | (high.to(U16) << 8)
    return low.shuffle(_words(range(low.lanes), 2, low.lanes), high).bits_as(U16)


def side_by_side(parts: Sequence[Vector], count: int) -> Vector:
    """The first lane of each of two to four vectors, then the second, for `count` lanes."""
    first, second = joined(parts[:2]), joined([*parts, *parts][2:4])
    return first.shuffle(_words(range(count), len(parts), parts[0].lanes), second)


def _words(chosen: Sequence[int], parts: int, lanes: int) -> list[int]:
    """Where the chosen lanes are found in so many parts that lie end to end."""
    return [part * lanes + lane for lane in chosen for part in range(parts)]


def round_to_even(isa: InstructionSet, x: Vector) -> Vector:
    """`Opcode.ROUND_TO_EVEN`."""
    if isa.architecture:
        name = f"llvm.lrint.v{x.lanes}i32.{x.suffix}"
        return Vector.full(x.builder, I32, x.lanes).like_result_of(name, x)
    # Not every CPU has the conversion. This addition leaves the integer in the low bits.
    bias, least = x.like(ROUNDING_BIAS), x.like(-(2.0**22))
    return (x.compare(">", least).select(x, least) + bias).bits_as(I32) - bias.bits_as(I32)


def look_up(isa: InstructionSet, table: Pointer, indices: Vector) -> Vector:
    """The entries at `indices`, which count modulo the table's length."""
    name = isa.shuffle_bytes.get(_SHUFFLED // 2)
    is_small = table.element.itemsize == 1 and table.length == 256
    if isa.permute_bytes and is_small:
        return _permute_table(isa.permute_bytes, table, indices.to(I8))
    if not (name and is_small) or indices.lanes < _SHUFFLED:
        return table.gather(indices.to(I32))
    parts = indices.halves() if indices.lanes > _SHUFFLED else [indices]
    return joined([_look_up_bytes(name, table, part.to(I8)) for part in parts])


def _permute_table(name: str, table: Pointer, indices: Vector) -> Vector:
    """The low seven bits pick from each half of the table, and the top one between those."""
    lanes = indices.lanes
    wide = indices.shuffle((min(lane, lanes) for lane in range(_PERMUTED)), indices.like(0))
    a, b, c, d = ((table + start).load(_PERMUTED) for start in range(0, table.length, _PERMUTED))
    low, high = a.like_result_of(name, a, wide, b), c.like_result_of(name, c, wide, d)
    return wide.compare("<", 0).select(high, low).shuffle(range(lanes))


def _look_up_bytes(name: str, table: Pointer, indices: Vector) -> Vector:
    """The low four bits pick from every 16 entries at once, and the other four among those."""
    twice = joined([indices, indices])
    parts = ((table + start).load(twice.lanes) for start in range(0, table.length, twice.lanes))
    low_bits = twice & 15
    found = [part.like_result_of(name, part, low_bits) for part in parts]
    for bit in (7, 6, 5):
        is_set, half = (twice << (7 - bit)).compare("<", 0), len(found) // 2
        found = [is_set.select(b, a) for a, b in zip(found[:half], found[half:], strict=True)]
    a, b = found[0].halves()
    return (indices << 3).compare("<", 0).select(b, a)


def pack(isa: InstructionSet, x: Vector, element: Element) -> Vector:
    """int32 to 16 bits, saturating. Interleaved lanes come out in the order of the channels."""
    width, limits = x.lanes // 2, np.iinfo(element)
    if name := (isa.pack if limits.min else isa.pack_unsigned).get(width):
        halves = (half.value for half in x.halves())
        packed = intrinsic(x.builder, name, vector_type(element, x.lanes), *halves)
        return Vector(x.builder, packed, element)
    narrow = [half.maximum(limits.min).minimum(limits.max).to(element) for half in x.halves()]
    return joined(narrow).shuffle(np.argsort(interleaving(width)).tolist())
