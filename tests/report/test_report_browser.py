"""The page in a real browser: light and dark, wide and narrow."""

import html
import json
import os
import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest

from mtptune.report.page import render_page
from mtptune.sweep.runs.folder import load_run
from tests.support import runs

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
VIEWS = list(product(["light", "dark"], [360, 1280]))
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")]


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """What inspect_page.js saw of one page in each view. A frame takes its theme from its own element."""
    base = tmp_path_factory.mktemp("browser")
    awkward = "<img src=x onerror=alert(1)> " + "--a-very-long-flag=/with/a/long/path" * 6
    folders = [
        runs.search_run(base / "search"),
        runs.ablate_run(base / "ablate"),
        runs.drafter_run(base / "drafter"),
        runs.run_named(base / "awkward", awkward),
    ]
    page = html.escape(render_page([load_run(folder) for folder in folders]))
    frames = "".join(
        f'<iframe style="color-scheme: {theme}; border: 0" width="{width}" srcdoc="{page}"></iframe>'
        for theme, width in VIEWS
    )
    script = Path(__file__).with_name("inspect_page.js").read_text()
    harness = base / "harness.html"
    harness.write_text(f'<!DOCTYPE html><meta charset="utf-8">{frames}<script>{script}</script>', "utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *FLAGS.split(), *as_root, f"--user-data-dir={base / 'profile'}", harness.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    return dict(
        zip(VIEWS, json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1])), strict=True)
    )


@pytest.fixture(params=VIEWS, ids=lambda view: f"{view[0]}-{view[1]}")
def view(request, views):
    return views[request.param] | {"theme": request.param[0]}


def test_every_plot_is_drawn(view):
    expected = {"runs", "configurations", "draft-length", "acceptance", "flags", "vram", "ceiling"}
    assert set(view["plots"]) == expected


def test_the_page_needs_nothing_else(view):
    assert (view["outside"], view["brokenReferences"], view["repeatedIds"]) == ([], [], 0)


def test_nothing_spills_or_collides(view):
    assert (view["sidewaysScroll"], view["clipped"], view["overlapping"]) == (0, [], [])


def test_text_is_legible_in_the_theme(view):
    assert (view["paperLuminance"] < 0.1) == (view["theme"] == "dark")
    assert view["leastContrast"] >= 4.5
    assert view["smallestPlotTextPx"] >= 9
