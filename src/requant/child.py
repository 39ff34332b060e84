"""Calling a function in a child process, so that an abort or a hang in native code is an error.

A child stays for later calls into the same module, and is replaced after any failure.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from requant.errors import RequantError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PATIENCE_SECONDS = 1800
_LINES_QUOTED = 3


class RuntimeFailedError(RequantError):
    """A real runtime refused its job, aborted or hung. The message is its own account."""


class _Child:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )

    def call(self, request: bytes) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        self._log.seek(0)  # the child shares this position
        self._log.truncate()
        watchdog = threading.Timer(_PATIENCE_SECONDS, self._process.kill)
        watchdog.start()
        try:
            requests.write(request)
            requests.flush()
            complaint, result = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            complaint = _describe_exit(self._process.wait())
        finally:
            watchdog.cancel()
        if complaint is not None:
            raise RuntimeFailedError(" ".join([complaint, *self._last_words()]))
        return result

    def _last_words(self) -> list[str]:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return [line.strip() for line in lines if line.strip()][-_LINES_QUOTED:]

    def close(self) -> None:
        self._process.kill()
        with self._log, suppress(OSError):
            self._process.communicate()


def _describe_exit(status: int) -> str:
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"Its process ended ({cause})."


_idle: dict[str, list[_Child]] = {}


def call_in_child(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call a module's own function. Whatever goes wrong there raises `RuntimeFailedError` here."""
    request = pickle.dumps((function, args, kwargs))
    idle = _idle.setdefault(function.__module__, [])
    try:
        child = idle.pop()
    except IndexError:
        child = _Child()
    try:
        result: Result = child.call(request)
    except BaseException:
        child.close()
        raise
    idle.append(child)
    return result


@atexit.register
def _close_all() -> None:
    for children in _idle.values():
        while children:
            children.pop().close()


def serve() -> None:
    """The child's side. What native code prints goes to the log, and not among the replies."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while True:
        try:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = pickle.dumps((None, function(*args, **kwargs)))
        except Exception as error:
            reply = pickle.dumps((" ".join(str(error).split()) or type(error).__name__, None))
        replies.write(reply)
        replies.flush()
