"""However a run ends, its samples stay, its server goes, and the same command carries on."""

import json
import os
import pty
import resource
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.fake_server import launches
from tests.support.gguf_files import write_model
from tests.support.sweeps import QUICK, is_gone, rows, servers_of, start, wait_for, write_grid

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def real_args(server_path, mtp_model, tmp_path, run):
    grid = write_grid(tmp_path, "spec: [mtp]")
    return ("sweep", mtp_model, "--engine", server_path, "-o", run, "--grid", grid, "--json", *QUICK)


@pytest.fixture
def fake_args(fake, model, tmp_path, run):
    grid = write_grid(tmp_path, "ubatch: [128]")
    return ("sweep", model, "--engine", fake(), "-o", run, "--grid", grid, "--json", *QUICK)


def under_way(process, run):
    wait_for(lambda: len(rows(run)) > 5)
    return wait_for(lambda: servers_of(process))


def assert_resumes(cli, args, run):
    kept = rows(run)
    assert kept
    outcome = cli(*args)
    assert outcome.code == 0, outcome.err
    samples = rows(run)
    assert samples[: len(kept)] == kept
    counted = [row for row in samples if row["reason"] != "disturbed"]
    asked = [(row["trial"], row["prompt"]) for row in counted]
    assert len(set(asked)) == len(asked) and len(samples) > len(kept)
    assert {row["status"] for row in counted} == {"ok"}
    assert outcome.json["comparisons"][0]["rounds"] >= 3


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_signal(cli, real_args, run, number, code):
    with start(*real_args, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        servers = under_way(process, run)
        process.send_signal(number)
        _, said = process.communicate(timeout=60)
    assert process.returncode == code
    assert "Traceback" not in said
    wait_for(lambda: all(map(is_gone, servers)), 20)
    assert_resumes(cli, real_args, run)


def test_a_closed_terminal(cli, real_args, run):
    ours, theirs = pty.openpty()

    def take_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.login_tty(os.dup(0))

    with start(*real_args, stdin=theirs, stdout=theirs, stderr=theirs, preexec_fn=take_terminal) as process:
        os.close(theirs)
        os.set_blocking(ours, False)
        servers = under_way(process, run)
        os.close(ours)
        assert process.wait(60) == 130
    wait_for(lambda: all(map(is_gone, servers)), 20)
    assert_resumes(cli, real_args, run)


def test_a_real_server_that_freezes_becomes_a_row(real_args, run):
    with start(*real_args, "--timeout", "4s") as process:
        frozen = set()

        def freeze_rivals():
            """The baseline goes on working, or the fault would be the machine's."""
            for server in servers_of(process):
                with suppress(psutil.Error):
                    if "--spec-type" in server.cmdline():
                        server.suspend()
                        frozen.add(server)
            return process.poll() is not None or any(row["status"] == "failed" for row in rows(run))

        wait_for(freeze_rivals)
        wait_for(lambda: all(map(is_gone, frozen)))
        process.communicate(timeout=120)
    assert process.returncode == 0
    assert {row["reason"] for row in rows(run) if row["status"] == "failed"} <= {"load_hang", "request_hang"}
    assert any(row["status"] == "failed" for row in rows(run))


def test_a_full_disk(cli, fake_args, run, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    assert cli(*fake_args, "--dry-run").code == 0  # the engine's description is cached while there is room
    with start(*fake_args, preexec_fn=small_disk) as process:
        _, said = process.communicate(timeout=120)
    assert process.returncode == 1
    assert "Cannot write" in said.splitlines()[-1]
    assert not any(os.path.exists(f"/proc/{one['pid']}") for one in launches(fake_args[3]))  # noqa: PTH110
    assert_resumes(cli, fake_args, run)


def test_a_torn_last_line(cli, fake_args, run):
    assert cli(*fake_args).code == 0
    lines = (run / "samples.jsonl").read_text().splitlines(keepends=True)
    (run / "samples.jsonl").write_text("".join(lines[:10]) + lines[10][:70])
    assert_resumes(cli, fake_args, run)


def test_a_finished_run_is_not_repeated(cli, fake_args):
    first = cli(*fake_args).json
    count = len(launches(fake_args[3]))
    assert cli(*fake_args).json == first
    assert len(launches(fake_args[3])) == count


def test_a_change_is_refused_by_name(cli, fake, fake_args, model, run):
    def refusal(*more):
        outcome = cli(*(more[0] if more and word == 24 else word for word in fake_args))
        assert outcome.code == 2
        return outcome.err

    assert cli(*fake_args).code == 0
    before = (run / "samples.jsonl").read_bytes()
    assert "tokens was 24 and is now 32" in refusal(32)
    fake(("-m", {"speed": 2}))
    assert f"the build {fake_args[3]} has changed" in refusal()
    write_model(model, layers=5)
    assert f"the model {model} has changed" in refusal()
    assert (run / "samples.jsonl").read_bytes() == before


def test_two_runs_cannot_share_a_folder(cli, fake_args, run):
    with start(*fake_args, "--pause", "30s") as process:
        wait_for((run / "run.json").exists)
        outcome = cli(*fake_args)
        process.terminate()
    assert outcome.code == 2
    assert "Another mtptune" in outcome.err


def test_someone_elses_files_are_not_overwritten(cli, fake_args, run):
    run.mkdir()
    (run / "result.json").write_text(json.dumps("mine"))
    assert cli(*fake_args).code == 2
    assert json.loads((run / "result.json").read_text()) == "mine"
