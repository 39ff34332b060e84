"""Set up a clone and work in it, with nothing installed but Python 3.11 or later.

    python dev.py example          quantize the bundled example, and compare it with the original
    python dev.py test [OPTIONS]   lint, check types and imports, and run pytest with OPTIONS
    python dev.py pin [--upgrade]  bring constraints.txt up to date with pyproject.toml

Packages go into .venv, beside this file.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PINS = "constraints.txt"


def call(program, *arguments):
    print("$", program, *arguments, flush=True)
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    variables = os.environ | {"PATH": path, "VIRTUAL_ENV": str(ENVIRONMENT)}
    variables["PYTHONUTF8"] = "1"  # the files that the tests read are UTF-8 on Windows too
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # the tests start many processes
    if status := subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT, env=variables):
        sys.exit(status)


def uv(*arguments):
    if not any(PROGRAMS.glob("uv*")):
        # A copy of Python may not find its library, on macOS above all.
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
        call("python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv")
    call("uv", "--quiet", "pip", *arguments)


def example():
    uv("install", "--constraints", PINS, "--editable", ".")
    (ROOT / "build").mkdir(exist_ok=True)
    model, result = "examples/digits/model.tflite", "build/digits_int8.tflite"
    call("requant", "quantize", model, "--samples", "examples/digits/calibration.npz", "-o", result)
    call("requant", "compare", model, result, "--samples", "examples/digits/test.npz")


def test(*options):
    uv("install", "--constraints", PINS, "--editable", ".[all]", "--group", "dev")
    call("ruff", "check")
    call("ruff", "format", "--check")
    if sys.version_info < (3, 14):  # later ones pin a NumPy whose annotations differ
        call("mypy")
    call("lint-imports")
    call("pytest", "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "loadgroup", *options)


def pin(*options):
    everything = ("pyproject.toml", "--all-extras", "--group", "dev", "--universal")
    bare = ("--no-header", "--no-annotate")
    uv("compile", *everything, *bare, "--python-version", "3.11", *options, "-o", PINS)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is how an older Python finds out)
        sys.exit("requant needs Python 3.11 or later.")
    match sys.argv[1:]:
        case ["example"]:
            example()
        case ["test", *options]:
            test(*options)
        case ["pin", *options]:
            pin(*options)
        case _:
            sys.exit(__doc__)
