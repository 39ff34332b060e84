import os
import subprocess
import sys
import time
from contextlib import closing

import pytest

from requant.support.processes import Child, RuntimeFailedError, call_in_child
from tests.helpers.needs import posix_only


def test_one_child_serves_call_after_call():
    assert call_in_child(os.getpid) == call_in_child(os.getpid) != os.getpid()


def test_what_a_child_prints_stays_out_of_its_answer(capfd):
    assert call_in_child(os.write, 1, b"noise\n") == 6
    assert capfd.readouterr() == ("", "")


def test_an_exception_becomes_an_error_with_its_words():
    with pytest.raises(RuntimeFailedError, match="invalid literal"):
        call_in_child(int, "one")


def test_an_abort_becomes_an_error_and_the_next_call_works():
    with pytest.raises(RuntimeFailedError, match=r"Its process ended \(Abort"):
        call_in_child(os.abort)
    assert call_in_child(os.getpid) != os.getpid()


def test_an_error_quotes_only_what_its_own_call_printed():
    call_in_child(os.write, 2, b"an earlier call's noise\n")
    with pytest.raises(RuntimeFailedError, match=r"^\[Errno \d+\] Bad file descriptor$"):
        call_in_child(os.write, -1, b"")
    call_in_child(exec, 'import os; os.write(2, b"earlier noise")', {})
    with pytest.raises(RuntimeFailedError, match=r"status 3\)\. last words$"):
        call_in_child(exec, 'import os; os.write(1, b"last words"); os._exit(3)', {})


def test_a_call_that_takes_too_long_is_ended():
    with closing(Child(seconds=0.1)) as child, pytest.raises(RuntimeFailedError, match="no answer"):
        child.call(time.sleep, 600)


@posix_only
def test_a_fork_gets_children_of_its_own():
    script = (
        "import os; from requant.support.processes import call_in_child; call_in_child(os.getppid);"
        "os.wait() if os.fork() else None; print(call_in_child(os.getppid) == os.getpid())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\nTrue\n"
