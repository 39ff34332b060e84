import ctypes
import shutil
import sys
import threading

import pytest

from requant.backends.llvm import jit
from requant.backends.llvm.jit import (
    choose_instruction_set,
    compile_all,
    compile_object,
    processor_for,
)
from requant.support.processes import Child

HERE = processor_for(choose_instruction_set())
TEXTS = [f"define i64 @f{i}() {{ ret i64 {i} }}" for i in range(20)]


def test_a_function_may_use_many_pages_of_stack():
    """On Windows it must probe them, with a routine of the system's."""
    text = """
    define i8 @NAME(i8 %byte) {
      %room = alloca [200000 x i8]
      store volatile i8 %byte, ptr %room
      %found = load volatile i8, ptr %room
      ret i8 %found
    }"""
    emitters = {text: lambda name: text.replace("NAME", name)}
    (address,) = jit.load_functions(emitters, choose_instruction_set())
    assert ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.c_int8)(address)(42) == 42


@pytest.mark.parametrize(
    "python", [sys.executable, shutil.which("false") or "false", "/no/such/python"]
)
def test_the_code_is_the_same_whatever_becomes_of_the_workers(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    assert compile_all(TEXTS, HERE, workers=2) == [compile_object(text, HERE) for text in TEXTS]


def test_a_worker_does_compile(monkeypatch):
    started, replies = threading.Event(), []

    class Watched(Child):
        def call(self, *args):
            started.set()
            replies.append(super().call(*args))
            return replies[-1]

    def modules():
        yield TEXTS[7]
        assert started.wait(60)

    monkeypatch.setattr(jit, "Child", Watched)
    assert compile_all(modules(), HERE, workers=1) == replies == [compile_object(TEXTS[7], HERE)]


def test_a_frozen_application_is_not_started_again(monkeypatch):
    assert jit._workers_for(50, cores=8) == 3
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert jit._workers_for(50, cores=8) == 0


def test_workers_stop_when_writing_the_text_fails():
    def modules():
        yield TEXTS[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compile_all(modules(), HERE, workers=1)


def test_source_outside_the_back_end_is_part_of_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(jit.version, "__file__", str(tmp_path / "version.py"))
    (tmp_path / "prims").mkdir()
    digests = set()
    for source in ("LOW = 0", "LOW = 1"):
        (tmp_path / "prims" / "bounds.py").write_text(source)
        digests.add(jit._compiler_digest.__wrapped__())
    assert len(digests) == 2
