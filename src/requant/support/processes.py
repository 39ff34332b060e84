"""Calling a function in a child process, where an abort or a hang in native code is an error.

multiprocessing would run the user's script again in the child. Pools such as loky's do not, but
they give back neither what a runtime printed as it died nor the signal, which are the message.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from typing import ParamSpec, TypeVar, cast

from requant.support.errors import RequantError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_time_limit: ContextVar[float] = ContextVar("time_limit", default=1800)
_LINES_QUOTED = 3
_WINDOWS_EXCEPTIONS = {
    0xC0000005: "Access violation",
    0xC000001D: "Illegal instruction",
    0xC0000094: "Integer division by zero",
    0xC00000FD: "Stack overflow",
    0xC0000409: "Aborted",
}
"""Where POSIX has a signal, Windows has an exit status, from <ntstatus.h>."""


class RuntimeFailedError(RequantError):
    """A real runtime refused its job, aborted or hung. The message is its own account."""


class RuntimeCrashedError(RuntimeFailedError):
    """It aborted or hung, where it should at worst have refused."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """How long each call in the block may take, in a child that has no limit of its own."""
    token = _time_limit.set(seconds)
    try:
        yield
    finally:
        _time_limit.reset(token)


def time_allowed() -> float:
    return _time_limit.get()


class Child:
    """One thread uses it at a time, and closes it. It is killed if a call takes over `seconds`."""

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = seconds
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )

    def call(
        self,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Call a module's own function. Whatever goes wrong there raises `RuntimeFailedError`."""
        request = pickle.dumps((function, args, kwargs))
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        self._log.seek(0)  # the child shares this position
        self._log.truncate()
        seconds, started = self._seconds or time_allowed(), time.monotonic()
        watchdog = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._process.kill)
        watchdog.start()
        try:
            requests.write(request)
            requests.flush()
            complaint, result = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            ending = _describe_exit(self._process.wait())
            if time.monotonic() - started >= seconds:
                ending = f"It gave no answer in {seconds:.0f} s, and was stopped."
            raise RuntimeCrashedError(" ".join([ending, *self._last_words()])) from None
        finally:
            watchdog.cancel()
        if complaint is not None:
            raise RuntimeFailedError(" ".join([complaint, *self._last_words()]))
        return cast(Result, result)

    def _last_words(self) -> list[str]:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return [line.strip() for line in lines if line.strip()][-_LINES_QUOTED:]

    def close(self) -> None:
        self._process.kill()
        with self._log, suppress(OSError):
            self._process.communicate()


def _describe_exit(status: int) -> str:
    number = f"{status:#x}" if status > 255 else status  # as Windows lists its exceptions
    cause = _WINDOWS_EXCEPTIONS.get(status, f"exit status {number}")
    return f"Its process ended ({signal.strsignal(-status) if status < 0 else cause})."


def call_once_in_child(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """`Child.call`, in a child that then gives its memory back."""
    with closing(Child()) as child:
        return child.call(function, *args, **kwargs)


_idle: dict[tuple[int, str], list[Child]] = {}
"""By process too, since a fork inherits its parent's, and must not talk to them."""


def call_in_child(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """`Child.call`, in a child that stays for later calls into the same module, unless it fails."""
    idle = _idle.setdefault((os.getpid(), function.__module__), [])
    try:
        child = idle.pop()
    except IndexError:
        child = Child()
    try:
        result = child.call(function, *args, **kwargs)
    except BaseException:
        child.close()
        raise
    idle.append(child)
    return result


@atexit.register
def _close_all() -> None:
    for (owner, _), children in _idle.items():
        while children and owner == os.getpid():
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
