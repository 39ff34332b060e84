"""What some tests need from outside. Without it they skip with a reason; in CI they fail."""

import os
import shutil
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's signals or processes")
needs_full_device = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")


def missing(reason):
    if os.environ.get("REQUANT_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def need_package(name):
    if find_spec(name) is None:
        missing(f"the package {name} is not installed")


def imported(name):
    need_package(name)
    return import_module(name)


def need_programs(*names):
    """The tests call compilers and emulators as Linux has them, with its flags and sanitizers."""
    if sys.platform != "linux":
        pytest.skip(f"{names[0]} is driven only on Linux")
    for name in names:
        if not shutil.which(name):
            missing(f"{name} is not installed; .ci/install-tools installs it")


def make_link(link, target):
    """Windows lets only some users make symbolic links, and Wine only pretends to."""
    with suppress(OSError):
        link.symlink_to(target)
    if not link.is_symlink():
        missing("symbolic links cannot be made here")


def folder_from(variable, contents):
    path = os.environ.get(variable)
    if not path or not Path(path).is_dir():
        missing(f"set {variable} to the folder of {contents}")
    return Path(path)


def corpus(relative=""):
    """A path in the corpus of real models (`models/`) and samples (`samples/`)."""
    return folder_from("REQUANT_CORPUS", "real models and samples") / relative
