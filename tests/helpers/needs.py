"""What some tests need from outside. Without it they skip with a reason; in CI they fail."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest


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


def folder_from(variable, contents):
    path = os.environ.get(variable)
    if not path or not Path(path).is_dir():
        missing(f"set {variable} to the folder of {contents}")
    return Path(path)


def corpus(relative=""):
    """A path in the corpus of real models (`models/`) and samples (`samples/`)."""
    return folder_from("REQUANT_CORPUS", "real models and samples") / relative
