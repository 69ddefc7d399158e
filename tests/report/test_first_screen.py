"""The answer fits one screen, hides no error, and can be watched while it is sought."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from mtptune.cli import output
from tests.support.blank_models import HYBRID_MOE, write_blank
from tests.support.fake_server import write_fake_server
from tests.support.gguf_files import write_model
from tests.support.runs import search_run
from tests.support.screens import screen_lines
from tests.support.sweeps import QUICK, start, wait_for

PLAN = ("--profile", "ddr5-6000-8gb-gpu", "--engine", "mainline")
BLOG = (
    "llama-server -m moe.gguf -c 32768 -ngl 99 -ncmoe 36 -t 8 -fa on -fmoe -mla 3 -amb 512 --jinja --temp 0.6"
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(output.out, "_width", 100)
    (tmp_path / "quants").mkdir()
    for quant in ("Q2_K", "Q3_K", "Q4_K", "Q6_K", "Q8_0"):
        write_blank(tmp_path / f"quants/m-{quant}.gguf", **HYBRID_MOE | {"quant": quant})
    (tmp_path / "moe.gguf").symlink_to("quants/m-Q4_K.gguf")
    search_run(tmp_path / "run")
    return tmp_path


@pytest.mark.parametrize(
    "words",
    [
        ("flags", "moe.gguf", *PLAN),
        ("check", BLOG, *PLAN),
        ("probe", "--no-measure"),
        ("choose", "quants", *PLAN),
        ("report", "run"),
    ],
    ids=lambda words: words[0],
)
def test_the_first_screen_is_short_and_keeps_every_warning(cli, folder, words):
    short, long = (cli(*words, *more).out for more in ((), ("--details",)))
    assert screen_lines(short) <= 24 and screen_lines(long) > screen_lines(short)
    assert all(short.count(f"\n{kind}: ") == long.count(f"\n{kind}: ") for kind in ("error", "warning"))


@pytest.mark.slow
@pytest.mark.parametrize("columns", [80, 160])
def test_a_running_sweep_is_seen_on_its_terminal_and_from_another(cli, tmp_path, columns):
    rules = [{"when": [], "do": "hang_at_load", "launches": [4]}]
    server, run = write_fake_server(tmp_path / "llama-server", rules=rules), tmp_path / "run"
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    env, drawn = os.environ | {"COLUMNS": str(columns), "TERM": "xterm"}, bytearray()
    command = ("sweep", write_model(tmp_path / "m.gguf"), "--engine", server, *QUICK, "-o", run)

    def shows(text):
        with suppress(BlockingIOError):
            drawn.extend(os.read(screen, 1 << 16))
        return text in drawn

    with start(*command, stderr=terminal, stdout=subprocess.DEVNULL, env=env) as sweep:
        try:
            wait_for(lambda: shows(b"(launch 4)") and shows(b"unconfirmed"))
            seen = cli("report", run).out
            status = json.loads((run / "status.json").read_text())
        finally:
            sweep.kill()
    assert all(
        word in seen for word in (status["stage"], "(launch 4)", "used", "Why", "unconfirmed", "1.00x")
    )
    assert "has not finished" in cli("report", run).out, "a killed run is not shown as running"
    for descriptor in (screen, terminal):
        os.close(descriptor)
