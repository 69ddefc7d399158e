"""A real search, and what its folder can say afterwards without a launch."""

import json
import stat

import pytest

from tests.support.sweeps import rows

SECRET = "quokka"
WORDS = ["red", "green", "blue", "grey", "pink", "teal"]


@pytest.fixture
def prompts(tmp_path):
    lines = [
        f"Repeat this list five times: {word} {SECRET}, {word} fox, {word} owl, {word} cat." for word in WORDS
    ]
    (tmp_path / "prompts.txt").write_text("\n".join(lines))
    return tmp_path / "prompts.txt"


def test_a_run_answers_for_settings_that_it_never_launched(cli, server_path, small_model, prompts, tmp_path):
    run, fixed = tmp_path / "run", ("threads=1", "batch_threads=1", "ctx=256", "flash_attn=on", "ubatch=128")
    args = ("--engine", server_path, "--prompts", prompts, "--tokens", 32, "--budget", "40s")
    outcome = cli("sweep", small_model, *args, *(f"--set={one}" for one in fixed), "-o", run, "--json")
    assert outcome.code == 0, outcome.err
    assert any(point["measured_gain"] is None for point in outcome.json["surface"])
    before = rows(run)

    def estimate(*settings, code=0):
        answer = cli("estimate", run, *(f"--set={one}" for one in settings), "--json")
        assert answer.code == code, answer.err
        return answer.err if code else answer.json

    eager, wary = (estimate("spec=ngram", f"ngram_match={match}", "draft_len=5") for match in (3, 200))
    assert (eager["accepted"] > 0, wary["drafted"]) == (True, 0)
    assert estimate("spec=ngram-simple", "ngram_match=3")["settings"]["ngram_match"] == 3
    assert "threads" in estimate("threads=2", code=2)
    assert "--draft" in estimate("spec=draft", code=2)
    assert "not a measurement" in cli("estimate", run, "--set", "spec=ngram").out
    assert rows(run) == before

    recordings = run / "recordings.jsonl"
    assert stat.S_IMODE(recordings.stat().st_mode) == 0o600
    assert all(row["trace"] is None for row in before if "trace" in row)
    shown = [(run / "report.html").read_text(), cli("report", run, "--json").out, json.dumps(outcome.json)]
    assert not any(SECRET in text for text in shown)


def test_a_run_without_recordings_says_how_to_get_them(cli, fake, sweep, tmp_path):
    sweep(fake(), grid="flash_attn: [off]")
    outcome = cli("estimate", tmp_path / "run", "--set", "spec=ngram")
    assert (outcome.code, "no recordings" in outcome.err) == (2, True)
