"""Depth and sessions, on real engines."""

import json

import pytest

from tests.support.sweeps import rows

SHORT = ("--tokens", 16, "--rounds", 1, "--json")


@pytest.fixture
def bench(cli, server_path, tmp_path):
    def run(model, *args, flags=("",), code=0):
        commands = [f"{server_path} -m {model} -t 1 -c 4096 {more}" for more in flags]
        outcome = cli("bench", *commands, "-o", tmp_path / "run", *SHORT, *args)
        assert outcome.code == code, outcome.err
        return outcome, [row for row in rows(tmp_path / "run") if row["tokens"]]

    return run


def write_session(path, system):
    """Three turns. `system` gives each one's system prompt."""
    history, lines = [], []
    for turn in range(3):
        rows_ = " ".join(f"Crate {turn}-{n} holds {n * 7} pears." for n in range(20))
        history = [*history, {"role": "user", "content": f"{rows_} Tell a long story about them."}]
        lines.append(json.dumps({"messages": [{"role": "system", "content": system(turn)}, *history]}))
        history.append({"role": "assistant", "content": f"Story {turn}."})
    path.write_text("\n".join(lines))
    return path


def test_each_depth_is_reached_and_only_the_new_text_is_read(bench, mtp_model, tmp_path):
    outcome, answers = bench(mtp_model, "--depth", "512,2k", "--workload", "prose")
    assert {row["at_depth"] for row in answers} == {512, 2048}
    for row in answers:
        assert row["at_depth"] <= row["depth"] < row["at_depth"] + 600
    firsts = {(row["launch"], row["at_depth"]): row for row in reversed(answers)}
    assert all(row["cached_tokens"] > 0.85 * row["at_depth"] for row in firsts.values())
    assert [entry["depth"] for entry in outcome.json["by_depth"]] == [512, 2048]
    assert "Depth" in (tmp_path / "run" / "report.html").read_text()


def test_an_agents_turns_reuse_the_cache_and_every_rival_sees_the_same(bench, small_model):
    args = ("--workload", "agent", "--depth", 512, "--objective", "turn")
    outcome, answers = bench(small_model, *args, flags=("", "-ub 256"))
    assert {row["turn"] for row in answers} == {1, 2, 3}
    assert all(row["cached_tokens"] > 0.8 * row["earlier_tokens"] for row in answers if row["turn"] == 2)
    assert all(row["turn_ms"] > row["ttft_ms"] for row in answers)
    assert len({(row["prompt"], row["depth"]) for row in answers}) == len({row["prompt"] for row in answers})
    assert outcome.json["baseline"]["turn_ms"] > 0


def test_a_server_that_reads_every_turn_again_is_the_headline(cli, portable_path, mtp_model, tmp_path):
    command = f"{portable_path} -m {mtp_model} -t 1 -c 4096 --no-cache-prompt"
    prompts = write_session(tmp_path / "session.jsonl", lambda _: "Be kind.")
    outcome = cli(
        "bench", command, "--prompts", prompts, "--tokens", 16, "--rounds", 2, "-o", tmp_path / "run"
    )
    assert outcome.code == 0, outcome.err
    opening = " ".join(outcome.out.split())[:500]
    assert "read the whole prompt again" in opening
    assert "--no-cache-prompt" in opening


def test_a_clock_in_the_system_prompt_is_named_as_the_cause(bench, small_model, tmp_path):
    prompts = write_session(tmp_path / "session.jsonl", lambda turn: f"It is 10:0{turn}. Be kind.")
    outcome, _ = bench(small_model, "--prompts", prompts)
    messages = {finding["id"]: finding["message"] for finding in outcome.json["findings"]}
    assert "no cache can help" in messages["prompt-reread"]


def test_a_depth_beyond_the_context_is_refused_with_the_sizes_before_any_launch(fake, sweep):
    outcome, samples = sweep(fake(), "--depth", "8k", code=2)
    assert ("8,192" in outcome.err, "1,024" in outcome.err, samples) == (True, True, [])


@pytest.mark.parametrize("depth", ["deep", "-1", "8k,,x", "1e99"])
def test_a_depth_that_is_no_size_gets_one_message(fake, sweep, depth):
    outcome, _ = sweep(fake(), "--depth", depth, code=2)
    assert f"{depth!r} is not a list" in outcome.err


def test_with_no_depth_the_winner_is_still_timed_deep(cli, server_path, mtp_model, tmp_path):
    (tmp_path / "grid.yaml").write_text("spec: [mtp]\ndraft_len: [2]")
    fixed = ("--set", "threads=1", "--set", "ctx=2048", "--workload", "prose", "--tokens", 24)
    args = ("--engine", server_path, "--grid", tmp_path / "grid.yaml", "-o", tmp_path / "run", *fixed)
    outcome = cli("sweep", mtp_model, *args, "--json")
    assert outcome.code == 0, outcome.err
    assert [entry["depth"] for entry in outcome.json["baseline_by_depth"]] == [0, 1024]
    assert "1,024" in cli("report", tmp_path / "run").out
