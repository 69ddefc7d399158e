"""Answers are drawn as they will be in use."""

import json

import pytest

from tests.support.sweeps import GREEDY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("flags", "options", "own", "sent", "said"),
    [
        ("", (), {}, "None", "sampled as the server does by default"),
        ("--temp 0.2", (), {}, "0.2", "sampled at temperature 0.2"),
        ("--temp 0.2", GREEDY, {}, "0.0", "greedy"),
        ("--temp 0.2", (), {"temperature": 0.6}, "0.6", "sampled at temperature 0.6"),
    ],
)
def test_the_request_decides_then_the_command(cli, fake, model, tmp_path, flags, options, own, sent, said):
    (prompts := tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "Count to ninety."} | own))
    command = f"{fake(('', 'logs_sampling'))} -m {model} {flags}"
    more = ("--prompts", prompts, "--rounds", 2, "--tokens", 24, *options)
    outcome = cli("bench", command, "-o", tmp_path / "run", *more)
    assert f"Answers were {said}." in " ".join(outcome.out.split())
    log = (tmp_path / "run/logs/002.log").read_text().splitlines()
    assert [line for line in log if line.endswith(" 24")] == [f"sampling: {sent} 1 24"]
