import shutil
import sys

import pytest

from requant.backends.llvm import jit as helpers
from requant.backends.llvm.isa import choose_instruction_set
from requant.backends.llvm.jit import compile_object, processor_for

HERE = processor_for(choose_instruction_set())
TEXTS = {f"f{i}": f"define i64 @f{i}() {{ ret i64 {i} }}" for i in range(50)}


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(helpers, "thread_count", lambda _: 8)


@pytest.mark.parametrize("python", [sys.executable, shutil.which("false"), "/no/such/python"])
def test_the_code_is_the_same_whatever_becomes_of_the_helpers(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    expected = {name: compile_object(text, HERE) for name, text in TEXTS.items()}
    assert helpers.compile_all(TEXTS.items(), len(TEXTS), HERE) == expected


def test_a_frozen_application_is_not_started_again(monkeypatch):
    assert helpers._helpers_for(50) == 3
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert helpers._helpers_for(50) == 0


def test_a_helper_does_compile():
    queue, objects = helpers._Queue(), {}
    for job in (("f7", TEXTS["f7"]), None):
        queue.put(job)
    helpers._help(queue, HERE, objects)
    assert objects == {"f7": compile_object(TEXTS["f7"], HERE)}


def test_helpers_stop_when_writing_the_text_fails():
    def modules():
        yield "f0", TEXTS["f0"]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        helpers.compile_all(modules(), len(TEXTS), HERE)
