"""`launch` as a process: real engines for serving, the scripted one for faults."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from mtptune.deploy.deployment import of_run
from mtptune.flags.capabilities import of_dialect
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.rendering import render
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.server.access import has_key
from mtptune.launch.server.launch_log import KEPT_LOGS, LaunchLog
from mtptune.launch.server.server import LOG_PART_BYTES
from mtptune.model.reader import read_model
from tests.deploy.serving import chat, needs, running, wait_for
from tests.support.fake_server import launches, write_fake_server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")]


def launching(*args):
    argv = [sys.executable, "-m", "mtptune", "launch", *args]
    return running(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@contextmanager
def launched(*args, port=0):
    with launching("--json", "--port", port, *args) as process:
        text = ""
        while not text.endswith("\n}\n"):
            line = process.stdout.readline()
            assert line, process.stderr.read()
            text += line
        yield process, json.loads(text)


@pytest.fixture
def fake(tmp_path):
    rules = [{"when": ["-b", "1"], "do": "oom_at_load"}, {"when": ["-b", "2"], "do": "hang_at_load"}]
    return write_fake_server(tmp_path / "llama-server", rules=rules)


def plan(folder, *args, engine=None):
    return of_run(folder, workload=None, engine=engine, args=args)


def ids(deployment):
    return [finding.id for finding in deployment.findings if finding.id != "jinja-missing"]


def test_the_winner_answers_a_chat_and_stops_cleanly(measured, server_path, mtp_model):
    settings = Settings(threads=1, ctx=512, slots=1, spec="mtp", draft_len=3)
    caps = inspect_engine(server_path).caps
    args = render(settings, caps, model=str(mtp_model), model_info=read_model(mtp_model)).command.args[2:]
    folder = measured(server_path, mtp_model, *args)
    with launched(folder, "--", "-c", "1024", "--api-key", "hunter2") as (process, ready):
        effects = {effect["setting"]: (effect["asked"], effect["in_effect"]) for effect in ready["effects"]}
        assert (effects["ctx"], effects["threads"], effects["spec"]) == (
            (1024, True),
            (1, True),
            ("mtp", True),
        )
        assert {finding["id"] for finding in ready["findings"]} <= {"jinja-missing"}
        listening = [
            each for each in psutil.Process(ready["pid"]).net_connections() if each.status == "LISTEN"
        ]
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
        chat(ready["url"], headers={"Authorization": "Bearer hunter2"})
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
        assert not psutil.pid_exists(ready["pid"])
        assert "hunter2" not in process.stderr.read() + json.dumps(ready)


def test_a_model_starts_with_its_proposal_and_a_setting_that_did_not_hold_is_named(
    portable_path, mtp_model, port
):
    chosen = [
        f"--set={each}" for each in ("threads=1", "batch_threads=1", "ctx=512", "batch=64", "ubatch=256")
    ]
    with launching(mtp_model, "--engine", portable_path, "--port", port, *chosen) as process:
        lines = []
        while not lines or not lines[-1].startswith("Ready"):
            lines.append(process.stdout.readline())
            assert lines[-1], process.stderr.read()
        chat(f"http://127.0.0.1:{port}")
    rows = [line.split()[:3] for line in lines]
    assert ["threads", "1", "yes"] in rows and ["ubatch", "256", "NO"] in rows


@needs("taskset")
def test_the_prefix_and_variables_reach_the_server(measured, fake, mtp_model):
    cpu = min(os.sched_getaffinity(0))
    folder = measured(fake, mtp_model, prefix=("taskset", "-c", cpu), env={"OMP_PROC_BIND": "close"})
    with launched(folder) as (_, ready):
        server = psutil.Process(ready["pid"])
        assert (server.cpu_affinity(), server.environ()["OMP_PROC_BIND"]) == ([cpu], "close")


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
def test_a_signal_reaches_the_server_and_its_end_is_our_exit_code(measured, fake, mtp_model, name):
    with launched(measured(fake, mtp_model)) as (process, _):
        process.send_signal(getattr(signal, name))
        assert process.wait(30) == 128 + getattr(signal, name)
        assert "error" not in process.stderr.read()


def test_a_server_that_dies_is_explained(measured, fake, mtp_model):
    with launched(measured(fake, mtp_model)) as (process, ready):
        os.kill(ready["pid"], signal.SIGKILL)
        assert process.wait(30) == 137
        assert "The server ended." in process.stderr.read()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_during_the_load_leaves_nothing_behind(measured, fake, mtp_model, name):
    with launching(measured(fake, mtp_model, "-b", 2), "--port", 0) as process:
        (start,) = wait_for(lambda: [each for each in launches(fake) if "-b" in each["args"]])
        process.send_signal(getattr(signal, name))
        assert process.wait(30) == 128 + getattr(signal, name)
        assert "Traceback" not in process.stderr.read()
    assert not psutil.pid_exists(start["pid"])


def test_a_failed_load_gives_its_cause_and_its_log(cli, measured, fake, mtp_model):
    outcome = cli("launch", measured(fake, mtp_model, "-b", 1), "--port", 0, "--json")
    assert (outcome.code, outcome.out) == (1, "")
    assert "cudaMalloc failed" in Path(outcome.err.split("The log is ")[1].strip()).read_text()


def test_a_busy_port(cli, measured, fake, mtp_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("launch", measured(fake, mtp_model), "--port", taken.getsockname()[1])
    assert outcome.code == 2 and "is in use" in outcome.err and "--port" in outcome.err


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--set", "ctx=512"], "are for a model"),
        (["draft.gguf"], "Unexpected argument"),
        (["--", "--host", "::1"], "Put --host before --"),
        (["--", "-m", "/no/such.gguf"], "If it has moved"),
        (["--workload", "code"], "no winner for the workload"),
    ],
)
def test_mistakes(cli, measured, fake, mtp_model, args, said):
    outcome = cli("launch", measured(fake, mtp_model), "--port", 0, *args)
    assert outcome.code == 2 and said in outcome.err


def test_each_change_since_the_measurement_is_a_warning(
    measured, fake, mtp_model, tmp_path, here, monkeypatch
):
    model = Path(shutil.copy(mtp_model, tmp_path))
    assert ids(plan(measured(fake, model))) == []
    other = here.model_copy(update={"cpu": here.cpu.model_copy(update={"threads": 999})})
    folder = measured(fake, model, header={"profile": other, "environment": {"OMP_NUM_THREADS": "2"}})
    fake.write_text(fake.read_text() + "# rebuilt\n")
    model.write_bytes(model.read_bytes() + bytes(32))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    now = plan(folder)
    assert ids(now) == ["variable-changed", "build-changed", "model-changed", "hardware-changed"]
    assert now.command.env == {"OMP_NUM_THREADS": "3"}


def test_a_moved_build_and_model_can_be_named(cli, measured, fake, mtp_model, tmp_path):
    model = Path(shutil.copy(mtp_model, tmp_path))
    folder = measured(fake, model)
    moved, _ = fake.rename(tmp_path / "moved"), model.unlink()
    assert "--engine" in cli("launch", folder, "--port", 0).err
    now = plan(folder, "-m", str(mtp_model), engine=str(moved))
    assert (now.command.program, now.command.args[-1]) == (str(moved), str(mtp_model))
    assert "model-changed" not in ids(now)


@pytest.mark.parametrize(
    "flag", [("--tools", "all"), ("--log_file", "/tmp/x"), ("--draft-params", "-t 1 --rpc 127.0.0.1:1")]
)
def test_a_flag_that_reaches_beyond_serving_is_the_users_to_give(measured, fake, mtp_model, flag):
    folder = measured(fake, mtp_model, *flag)
    assert (plan(folder).command.args[2:], ids(plan(folder))) == ((), ["flag-left-out"])
    assert (plan(folder, *flag).command.args[2:], ids(plan(folder, *flag))) == (flag, [])


def test_an_open_server_beyond_loopback_is_refused(cli, measured, fake, mtp_model, monkeypatch):
    monkeypatch.setattr("mtptune.launch.server.serve.check_address", lambda *_: None)
    monkeypatch.setattr("mtptune.launch.server.serve.serve", lambda *_: sys.exit(77))
    args = ("launch", measured(fake, mtp_model), "--host", "0.0.0.0")
    assert (cli(*args).code, "--open" in cli(*args).err) == (2, True)
    assert cli(*args, "--", "--api-key", "").code == 2
    assert cli(*args, "--open").code == cli(*args, "--", "--api-key", "k").code == 77


@pytest.mark.parametrize(("dialect", "counts"), [("mainline", True), ("mainline-9222", True), ("ik", False)])
def test_a_key_in_a_variable_counts_only_where_the_build_reads_it(monkeypatch, dialect, counts):
    monkeypatch.setenv("LLAMA_API_KEY", "hunter2")
    assert has_key(Command("llama-server", ()), of_dialect(dialect)) is counts


def test_a_crash_s_log_outlasts_a_restart_loop(cli, measured, fake, mtp_model, port):
    with launched(measured(fake, mtp_model), port=port) as (process, ready):
        assert Path(ready["log"]).stat().st_mode & 0o777 == 0o600
        os.kill(ready["pid"], signal.SIGKILL)
        process.wait(30)
        (kept,) = Path(ready["log"]).parent.glob(f"launch-{port}.crash-*")
        assert kept.name in "".join(process.stderr.read().split())
    text, failing = kept.read_text(), measured(fake, mtp_model, "-b", 1)
    for _ in range(KEPT_LOGS + 2):
        assert cli("launch", failing, "--port", port).code == 1
    assert text and kept.read_text() == text
    modes = [log.stat().st_mode & 0o777 for log in kept.parent.glob(f"launch-{port}.*")]
    assert modes == [0o600] * (1 + KEPT_LOGS)


@pytest.mark.parametrize("ended", [True, False])
def test_the_log_of_a_launch_that_never_ended_is_kept_and_cut_to_size(ended):
    log = LaunchLog("127.0.0.1", 8080, asked_port=8080)
    log.begin()
    log.path.write_bytes(b"first" + bytes(3 * LOG_PART_BYTES) + b"last")
    if ended:
        log.end()
    log.begin()
    kept = [path.read_bytes() for path in log.path.parent.glob("launch-8080.crash-*")]
    assert [(text[:5], text[-4:], len(text)) for text in kept] == (
        [] if ended else [(b"first", b"last", 2 * LOG_PART_BYTES)]
    )
