"""Compiling many modules on several cores. llvmlite compiles one at a time in each process."""

import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from queue import SimpleQueue

from requant.backends.llvm.back_end import Processor, compile_object
from requant.runtime.batches import thread_count
from requant.support.processes import Child, RuntimeFailedError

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
