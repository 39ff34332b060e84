"""The page, as headless Chromium sees it."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import requant
from requant.analysis.diagnosis import Finding
from requant.analysis.report import render_report
from tests.helpers.example import CALIBRATION, MODEL, TEST, quantized
from tests.helpers.needs import missing

HOSTILE = "</title></script><img src=x onerror=\"document.title='owned'\">&amp;"
QUIET = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""
PROBE = """<script>
const column = (index) => [...document.querySelector("#layers tbody").rows].map(
  (row) => row.cells[index].textContent.trim());
const sortBy = (index) => document.querySelectorAll("#layers th button")[index].click();
const seen = {title: document.title, pictures: document.images.length, first: column(1)[0]};
sortBy(2); seen.ascending = column(2);
sortBy(2); seen.descending = column(2);
seen.overflows = document.documentElement.scrollWidth > window.innerWidth;
seen.paper = getComputedStyle(document.body).backgroundColor;
seen.requests = performance.getEntriesByType("resource").length;
document.body.innerHTML = "<output></output>";
document.querySelector("output").textContent = JSON.stringify(seen);
</script>"""


def browse(page, folder, *flags):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if browser is None:
        missing("Chromium is not installed")
    path = folder / "page.html"
    path.write_text(page.replace("</body>", f"{PROBE}</body>"), encoding="utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    settings = [f"--user-data-dir={folder / 'profile'}", "--window-size=1280,900", *as_root, *flags]
    command = [browser, *QUIET.split(), *settings, "--dump-dom", path.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output>", shown)[1]))


@pytest.fixture(scope="module")
def long_page():
    comparison = requant.compare(MODEL, quantized(), TEST)
    layers = [
        replace(
            layer, name=f"{HOSTILE}{'x' * 200}{i}", own_sqnr_db=None if i == 3 else i * 37 % 101
        )
        for i, layer in enumerate(comparison.layers * 100)
    ]
    findings = (Finding(layers[0].name, HOSTILE, HOSTILE, HOSTILE),)
    spoiled = replace(
        comparison, layers=tuple(layers), findings=findings, headline=HOSTILE, warnings=(HOSTILE,)
    )
    return render_report(spoiled, HOSTILE)


def test_five_hundred_layers_fit_sort_and_stay_text(long_page, tmp_path):
    seen = browse(long_page, tmp_path)
    assert (seen["title"], seen["pictures"]) == (f"{HOSTILE}: requant report", 0)
    assert seen["first"].startswith(HOSTILE)
    assert (seen["requests"], seen["overflows"], seen["paper"]) == (0, False, "rgb(255, 255, 255)")
    figures = sorted(i * 37 % 101 for i in range(500) if i != 3)
    assert seen["ascending"] == [*(f"{each:.1f}" for each in figures), "-"]
    assert seen["descending"] == [*(f"{each:.1f}" for each in reversed(figures)), "-"]


def test_dark_mode(long_page, tmp_path):
    seen = browse(long_page, tmp_path, "--blink-settings=preferredColorScheme=0")
    assert seen["paper"] == "rgb(15, 19, 25)"


def test_quantize_writes_the_page_with_a_plot_for_each_layer(tmp_path):
    requant.quantize(MODEL, CALIBRATION, effort="minmax", report=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<strong>Good.</strong>" in page
    assert (page.count("<rect"), page.count("<path")) == (5, 5 + 3)
    assert "http" not in page
