"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from requant.support.extras import is_installed
from tests.helpers.example import ROOT
from tests.helpers.needs import need_package, need_programs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNERS = {"sh": ["bash", "-euc"], "python": [sys.executable, "-c"]}
EXTRAS = {
    "streaming.md": ["tflite_micro"],
    "tflite.md": ["tflite_micro"],
    "tosa.md": ["tosa_tools"],
    "ethos-u.md": ["ethosu"],
    "qnn.md": ["onnx"],
    "onnx.md": ["onnx"],
}
PROGRAMS = {"c.md": ["cc", "arm-none-eabi-gcc", "qemu-system-arm"]}


def examples(page):
    """Those that set the project up would run these tests again, and are left to CI itself.

    Those that need PyTorch run where it is installed.
    """
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    left_out = r"dev\.py|pip install" + ("" if is_installed("torch") else r"|torch|\.pt2")
    return [(kind, code) for kind, code in blocks if not re.search(left_out, code)]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_in_order(page, tmp_path):
    for package in EXTRAS.get(page.name, ()):
        need_package(package)
    if page.name in PROGRAMS:
        need_programs(*PROGRAMS[page.name])
    if os.name != "posix" and "sh" in dict(examples(page)):
        pytest.skip("its examples are for a POSIX shell")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path}
    for kind, code in examples(page):
        command = [*RUNNERS[kind], code]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stderr}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
