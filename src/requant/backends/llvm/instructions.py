"""The operations that instruction sets have intrinsics for, each beside its portable meaning."""

import numpy as np

from requant.backends.llvm.code import Pointer
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.vectors import Vector, intrinsic, joined, vector_type
from requant.plan.kernels import I8, I32, Element, interleaving

_SHUFFLED = 16  # the bytes that a shuffle can choose among


def dot(isa: InstructionSet, sums: Vector, data: Vector, weights: Vector) -> Vector:
    """`sums`, each lane with the products of its own word of `data` and `weights` added."""
    per_word = data.lanes // sums.lanes
    if per_word == 2 and (name := isa.pairs.get(sums.lanes)):
        return sums + sums.like_result_of(name, data, weights)
    if per_word == 4 and (name := isa.quads.get(sums.lanes)):
        if isa.architecture == "x86_64":  # every version of LLVM takes these operands as words
            data, weights = data.bits_as(I32), weights.bits_as(I32)
        return sums.like_result_of(name, sums, data, weights)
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
