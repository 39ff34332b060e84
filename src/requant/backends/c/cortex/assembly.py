"""Routines in Thumb-2 for one layer's shapes. Each adds up its cycles as it is written.

A routine is a whole function, so it has all 14 registers whatever the compiler's options are.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from requant.backends.c.function import CFunction

_MOST_UNROLLED = 150  # instructions, so that a loop stays within a flash cache of 1 kB
_BYTES_PER_INSTRUCTION = 4

Cycles = Callable[[str, str], int]
"""Of an instruction, given the one before it."""


class Spilled(NamedTuple):
    """A counter on the stack, with a register that is free at both ends of its loop."""

    offset: int
    spare: str


class Routine:
    def __init__(self, name: str, parameters: str, cycles: Cycles) -> None:
        self.cycles = self.cycles_per_turn = 0
        self._name, self._parameters, self._cycles_of = name, parameters, cycles
        self._lines: list[str] = []
        self._previous = ""
        self._instructions = self._depth = 0
        self._runs = self._copies = 1

    def emit(self, *instructions: str) -> None:
        for instruction in instructions:
            self._line(instruction)
            self.cycles += self._runs * self._cycles_of(instruction, self._previous)
            self._instructions += self._copies
            self._previous = instruction

    def comment(self, text: str) -> None:
        self._line(f"@ {text}")

    def advance(self, pointer: str, distance: int) -> None:
        """An immediate holds the lowest 12 bits, or any 8 that are adjacent."""
        verb, size = "add" if distance > 0 else "sub", abs(distance)
        for part in (size & 0xFFF, size & 0xFF000, size & 0xFF00000):
            if part:
                self.emit(f"{verb} {pointer}, {pointer}, #{part}")

    @contextmanager
    def loop(self, turns: int, counter: str | Spilled) -> Iterator[None]:
        if turns == 1:
            yield
            return
        register = counter.spare if isinstance(counter, Spilled) else counter
        slots = [f"{register}, [sp, #{counter.offset}]"] if isinstance(counter, Spilled) else []
        self.emit(f"movw {register}, #{turns & 0xFFFF}")
        if turns >> 16:
            self.emit(f"movt {register}, #{turns >> 16}")
        self.emit(*(f"str {slot}" for slot in slots))
        with self._counting_down(turns, register, slots):
            yield

    @contextmanager
    def given_loop(self, counter: str) -> Iterator[None]:
        """The caller gives its count. `cycles` takes that as 1."""
        before = self.cycles
        with self._counting_down(1, counter, []):
            yield
        self.cycles_per_turn = self.cycles - before

    @contextmanager
    def _counting_down(self, turns: int, register: str, slots: list[str]) -> Iterator[None]:
        label = self._depth + 1
        self._line(f"{label}:")
        with self._nested(turns, copies=1):
            yield
            self.emit(*(f"ldr {slot}" for slot in slots), f"subs {register}, #1")
            self.emit(*(f"str {slot}" for slot in slots), f"bne {label}b")

    def repeat(self, count: int, body: Callable[["Routine"], None], counter: str | Spilled) -> None:
        """`count` times `body`, unrolled as far as is worth while."""
        if not count:
            return
        body(trial := Routine("", "", self._cycles_of))
        turns = math.ceil(count / max(_MOST_UNROLLED // trial._instructions, 1))
        unrolled = count // turns
        with self.loop(count // unrolled, counter):
            self._unroll(unrolled, body)
        self._unroll(count % unrolled, body)

    def call(self, f: CFunction, *arguments: object) -> None:
        lines = "".join(f'        "{line}\\n"\n' for line in self._lines)
        text = f"({self._parameters})\n{{\n    __asm__(\n{lines}    );\n}}"
        name = f.constants.routine(self._name, text, self._instructions * _BYTES_PER_INSTRUCTION)
        f.line(f"{name}({', '.join(map(str, arguments))});")

    def _unroll(self, count: int, body: Callable[["Routine"], None]) -> None:
        if count == 1:
            body(self)
        elif count:
            self._line(f".rept {count}")
            with self._nested(count, copies=count):
                body(self)
            self._line(".endr")

    @contextmanager
    def _nested(self, runs: int, copies: int) -> Iterator[None]:
        outer = self._depth, self._runs, self._copies
        self._depth, self._runs, self._copies = outer[0] + 1, outer[1] * runs, outer[2] * copies
        yield
        self._depth, self._runs, self._copies = outer

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)


class AddressRegister:
    """A register that points into an array, and moves only when an offset is out of reach."""

    def __init__(self, routine: Routine, register: str, reach: range) -> None:
        self._routine, self._register, self._reach, self._place = routine, register, reach, 0

    def at(self, place: int) -> str:
        if place - self._place not in self._reach:
            self.move(place - self._reach.start)
        return f"[{self._register}, #{place - self._place}]"

    def move(self, place: int) -> None:
        self._routine.advance(self._register, place - self._place)
        self._place = place


def listed_registers(instruction: str) -> int:
    """How many an instruction such as `push {r4-r11, lr}` moves; 0 if it has no list."""
    _, _, inside = instruction.partition("{")
    spans = (each.strip(" }").split("-") for each in inside.split(",") if each)
    return sum(int(span[1][1:]) - int(span[0][1:]) + 1 if span[1:] else 1 for span in spans)
