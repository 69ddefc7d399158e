"""Passing faults, odd prompts and changes in mid-run never turn into advice."""

import json
import signal
import time

import pytest

from mtptune.sweep.measure.pool import ServerPool
from tests.support.fake_server import launches
from tests.support.gguf_files import write_model
from tests.support.sweeps import QUICK, rows, start, wait_for, write_grid

pytestmark = pytest.mark.slow
FAST = ("-ub 128", {"speed": 1.5})
GRID = "ubatch: [128]"


def ids(outcome):
    return [finding["id"] for finding in outcome.json["findings"]]


@pytest.mark.parametrize(
    ("fault", "numbers"),
    [
        ("killed_at_load", [1]),  # the baseline's first
        ("killed_at_load", [1, 2]),  # nothing works at first
        ("crash_in_request", [2]),
        ("oom_at_load", [2, 3, 4]),  # it outlasts two controls
        ("crash_in_request", [3]),  # in the full-context test
        ("crash_in_request", [5]),  # while confirming
    ],
)
def test_a_passing_fault_is_held_against_nothing(sweep, fake, fault, numbers):
    outcome, samples = sweep(fake(FAST, ("", fault, *numbers)), grid=GRID)
    assert outcome.json["baseline"]["config"] == "baseline"
    assert outcome.json["best"]["gain"] == pytest.approx(1.5, rel=0.03)
    assert "failed" not in {row["status"] for row in samples}
    assert "passing-fault" in ids(outcome)


@pytest.mark.parametrize("launch", range(2, 6))
def test_one_slow_launch_does_not_lose_a_grid_its_winner(sweep, fake, launch):
    outcome, _ = sweep(
        fake(("-ub 128", {"speed": 1.3}), ("", {"speed": 0.7}, launch)), grid="ubatch: [64, 128]"
    )
    assert (outcome.json["best"]["settings"]["ubatch"], outcome.json["best"]["verdict"]) == (128, "faster")


def test_a_failure_counts_once_it_repeats_after_a_control(sweep, fake):
    _, samples = sweep(fake(("-ub 128", "crash_in_request")), grid=GRID)
    story = [(row["config"] == "baseline", row["status"], row["reason"]) for row in samples if row["reason"]]
    assert story == [(False, "void", "crash"), (True, "void", "control"), (False, "failed", "crash")]


@pytest.mark.parametrize(
    ("numbers", "said"), [(range(2, 7), "keeps failing"), (range(1, 4), "No configuration ran")]
)
def test_a_lasting_fault_stops_the_run_and_it_resumes_unharmed(sweep, fake, numbers, said):
    server = fake(FAST, ("", "killed_at_load", *numbers))
    assert said in sweep(server, grid=GRID, code=1)[0].err
    assert sweep(server, grid=GRID)[0].json["best"]["verdict"] == "faster"


def test_a_configuration_that_keeps_failing_now_and_then_cannot_win(sweep, fake):
    outcome, samples = sweep(fake(FAST, ("-ub 128", "crash_in_request", 3, 8, 13)), grid=GRID)
    assert outcome.json["best"]["config"] == "baseline"
    assert "unreliable" in {row["reason"] for row in samples}


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_sleep_is_no_hang_and_no_budget(fake, model, tmp_path):
    server, folder, nap_s = fake(("-ub 128", "hang_in_request", 2), FAST), tmp_path / "run", 5
    options = ("--engine", server, "-o", folder, "--grid", write_grid(tmp_path, GRID), "--timeout", "3s")
    began = time.monotonic()
    with start("sweep", model, *options, "--json", *QUICK) as process:
        wait_for(lambda: len(launches(server)) == 2)
        process.send_signal(signal.SIGSTOP)
        time.sleep(nap_s)
        process.send_signal(signal.SIGCONT)
        result = json.loads(process.communicate()[0])
    assert {row["reason"] for row in rows(folder)} == {None, "slept"}
    assert result["best"]["verdict"] == "faster"
    assert result["seconds"] < time.monotonic() - began - nap_s


@pytest.mark.parametrize("replaced", ["build", "model"])
def test_a_file_replaced_in_mid_run_stops_it(sweep, fake, model, monkeypatch, replaced):
    server, start_server = fake(FAST), ServerPool.start

    def replacing(self, start, launch, *rest):
        if launch == 3:
            fake() if replaced == "build" else write_model(model, layers=3)
        return start_server(self, start, launch, *rest)

    monkeypatch.setattr(ServerPool, "start", replacing)
    outcome, samples = sweep(server, grid=GRID, code=1)
    assert f"The {replaced} {server if replaced == 'build' else model} was replaced" in outcome.err
    assert len(launches(server)) == 2 and samples


@pytest.fixture
def own(cli, fake, model, tmp_path):
    def run(lines, *rules):
        (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
        options = ("--prompts", tmp_path / "p.jsonl", "--grid", write_grid(tmp_path, GRID), "--tokens", 24)
        return cli(
            "sweep",
            model,
            "--engine",
            fake(FAST, *rules),
            "-o",
            tmp_path / "run",
            "--json",
            *options,
            "--set",
            "ctx=1k",
        )

    return run


TWICE = {"messages": [{"role": "user", "content": "One."}, {"role": "user", "content": "Two."}]}
LONG = {"prompt": "word " * 1200}


def test_a_refused_prompt_is_set_aside_and_named_by_its_line(own, tmp_path):
    outcome = own([{"prompt": "Count."}, TWICE, *({"prompt": f"Name {n} towns."} for n in range(4)), LONG])
    assert outcome.json["best"]["gain"] == pytest.approx(1.5, rel=0.03)
    aside = [f["message"] for f in outcome.json["findings"] if f["id"] == "prompt-set-aside"]
    assert [("line 2" in text and "alternate" in text, "line 7" in text) for text in aside] == [
        (True, False),
        (False, True),
    ]
    assert [row["status"] for row in rows(tmp_path / "run") if row["config"] == "baseline"].count("void") == 2


def test_when_every_prompt_is_refused_the_run_fails_and_says_why(own):
    outcome = own([TWICE])
    assert outcome.code == 1
    assert "roles must alternate" in outcome.err


def test_surviving_the_long_prompt_is_not_a_timing(sweep, fake):
    assert "nothing-timed" in ids(sweep(fake(("", "false_timing")), grid=GRID, code=1)[0])


def test_a_larger_budget_carries_on_after_the_end(cli, sweep, fake, tmp_path):
    server = fake(("--spec-type", {"speed": 2}), ("", "slow_load", 1))
    short, before = sweep(server, "--budget", "2s")
    assert "speculation-untried" in ids(short)
    headline = " ".join(cli("report", tmp_path / "run").out.split("\n\n")[1].split())
    assert headline.startswith("The budget ended before speculation (ngram) was tried.")
    assert "keep the baseline" not in headline
    assert "budget ended" in cli("export", tmp_path / "run", "--force").out

    longer, after = sweep(server, "--budget", "10m")
    assert after[: len(before)] == before
    assert longer.json["best"]["gain"] == pytest.approx(2, rel=0.05)
    assert not {"speculation-untried", "budget-too-small"} & set(ids(longer))

    again, same = sweep(server, "--budget", "1h")
    assert (again.json["best"], same) == (longer.json["best"], after)
    assert "budget_s was" in sweep(server, "--budget", "1m", code=2)[0].err
