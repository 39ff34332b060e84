"""The command line: it parses options, calls the public function, and prints the result."""

import errno
import os
import signal
import sys
import warnings
from contextlib import nullcontext
from io import TextIOWrapper

from requant.cli.commands import app
from requant.cli.terminal import complain, progress_bar, show_warning
from requant.support.diagnostics import RequantWarning, show_progress
from requant.support.errors import RequantError, UsageError

_REFUSED, _WRONG_CALL = 1, 2
_STDERR = 2
_ENDINGS = ("SIGHUP", "SIGQUIT", "SIGTERM")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main() -> None:
    # As an exception, termination too removes a half-written output.
    for ending in signal.Signals:
        if ending.name in _ENDINGS and signal.getsignal(ending) != signal.SIG_IGN:  # as by nohup
            signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    is_debugging = bool(os.environ.get("REQUANT_DEBUG"))
    if not is_debugging:
        warnings.showwarning = show_warning
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", RequantWarning)
    try:
        with show_progress(progress_bar) if os.isatty(_STDERR) else nullcontext():
            app(prog_name="requant", windows_expand_args=False)  # a * stands for layers, not files
    except Exception as error:
        if is_debugging:
            raise
        complain("error", _message(error))
        sys.exit(_WRONG_CALL if isinstance(error, UsageError) else _REFUSED)


def _message(error: Exception) -> str:
    if isinstance(error, RequantError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Use a smaller --input-shape, or fewer --threads."
    if isinstance(error, OSError) and (error.errno in _NO_ROOM or "temporary dir" in str(error)):
        return f"Cannot write a temporary file ({error.strerror}). Free some space, or set TMPDIR."
    return (
        f"requant itself failed ({type(error).__name__}: {error}).\n"
        "Please report this, with the details that REQUANT_DEBUG=1 prints."
    )
