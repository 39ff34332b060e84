"""The operations that instruction sets have intrinsics for, each beside its portable meaning."""

import numpy as np

from requant.execute.codegen.code import Pointer
from requant.execute.codegen.vectors import Vector, intrinsic, joined, vector_type
from requant.execute.isa import InstructionSet
from requant.execute.plan.kernels import I8, I32, Element, interleaving

_SHUFFLED = 16  # the bytes that a shuffle can choose among


def dot(isa: InstructionSet, sums: Vector, data: Vector, weights: Vector) -> Vector:
    """`sums`, each lane with the products of its own word of `data` and `weights` added."""
    builder, per_word = sums.builder, data.lanes // sums.lanes
    if per_word == 2 and (name := isa.pairs.get(sums.lanes)):
        pairs = intrinsic(builder, name, sums.value.type, data.value, weights.value)
        return sums + Vector(builder, pairs, I32)
    if per_word == 4 and (name := isa.quads.get(sums.lanes)):
        # LLVM reads the x86 intrinsic with words for operands in every version, not with bytes.
        as_words = isa.architecture == "x86_64"
        operands = (each.bits_as(I32).value if as_words else each.value for each in (data, weights))
        return Vector(
            builder, intrinsic(builder, name, sums.value.type, sums.value, *operands), I32
        )
    products = data.to(sums.element) * weights.to(sums.element)
    first, *others = (products.shuffle(range(i, data.lanes, per_word)) for i in range(per_word))
    return sums + sum(others, first)


def look_up(isa: InstructionSet, table: Pointer, indices: Vector) -> Vector:
    """The entries at `indices`, which count modulo the table's length."""
    name = isa.shuffle_bytes.get(_SHUFFLED // 2)
    is_small = table.element.itemsize == 1 and table.length == 256
    if not (name and is_small) or indices.lanes < _SHUFFLED:
        return table.gather(indices)
    parts = indices.halves() if indices.lanes > _SHUFFLED else [indices]
    return joined([_look_up_bytes(name, table, part.to(I8)) for part in parts])


def _look_up_bytes(name: str, table: Pointer, indices: Vector) -> Vector:
    """The low four bits pick from every 16 entries at once, and the other four among those."""
    twice, builder = joined([indices, indices]), indices.builder
    low, found = twice & 15, []
    for start in range(0, 256, twice.lanes):
        entries = (table + start).load(twice.lanes).value
        found.append(
            Vector(
                builder, intrinsic(builder, name, entries.type, entries, low.value), table.element
            )
        )
    for bit in (7, 6, 5):
        is_set, half = (twice << 7 - bit).compare("<", 0), len(found) // 2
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
