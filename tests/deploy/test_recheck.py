"""recheck, and the night that sweep --from spends on a file. A scripted engine stands for each upgrade."""

import json

import pytest

from tests.support.fake_server import launches, write_fake_server
from tests.support.gguf_files import write_model
from tests.support.simulation import recheck_alarm, space_for
from tests.support.sweeps import QUICK, rows, write_grid

pytestmark = pytest.mark.slow

DRAFTS = {"when": ["--spec-type"], "do": {"speed": 2}}


@pytest.fixture
def swept(cli, tmp_path):
    def sweep(*args, family="ik"):
        server = write_fake_server(tmp_path / "bin/llama-server", family=family, rules=[DRAFTS])
        model, grid = write_model(tmp_path / "m.gguf"), write_grid(tmp_path, "spec: [ngram]")
        outcome = cli(
            "sweep", model, "--engine", server, "--grid", grid, *args, "-o", tmp_path / "run", "--json"
        )
        assert outcome.json["best"]["verdict"] == "faster"
        return tmp_path / "run", server

    return sweep


def test_each_kind_of_upgrade_gets_its_verdict_and_nothing_is_overwritten(cli, swept):
    run, server = swept(*QUICK)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    upgrades = {
        "holds": [DRAFTS],
        "lost_gain": [],
        "slower": [{"when": [], "do": {"speed": 0.8}}, DRAFTS],
        "not_drafting": [DRAFTS, DRAFTS | {"do": "no_drafts"}],
        "not_starting": [DRAFTS | {"do": "oom_at_load"}],
    }
    for verdict, rules in upgrades.items():
        write_fake_server(server, rules=rules)
        outcome = cli("recheck", run, "--json")
        assert (outcome.json["verdict"], outcome.code) == (verdict, int(verdict != "holds"))
        assert outcome.json["changes"] == ["the build"] * (verdict != "holds")
    write_fake_server(server, rules=[{"when": [], "do": "oom_at_load"}])
    assert cli("recheck", run, "--json").json["verdict"] == "not_starting", "nor does the baseline"
    assert len(list(run.glob("rechecks/*/recheck.json"))) == len(upgrades) + 1
    assert all(path.read_bytes() == data for path, data in before.items())


def test_another_build_gets_its_own_spelling_and_its_new_settings_are_named(cli, swept, tmp_path):
    run, _ = swept(*QUICK, "--set", "repack=off", family="mainline")
    other = write_fake_server(tmp_path / "ik/llama-server", rules=[DRAFTS])
    found = cli("recheck", run, "--engine", other, "--json").json
    assert found["verdict"] == "holds" and "merge_up_gate" in found["new_settings"]
    assert found["now"]["argv"][0] == str(other) and "--no-repack" not in found["now"]["argv"]
    assert "command-translated" in [finding["id"] for finding in found["findings"]]


def test_own_prompts_are_read_again_and_must_be_the_same(cli, swept, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"Tell story {n}."}) + "\n" for n in range(24)))
    run, _ = swept("--prompts", prompts, "--tokens", 24)
    moved = prompts.rename(tmp_path / "moved.jsonl")
    assert "--prompts" in cli("recheck", run).err
    assert "No loss was found" in cli("recheck", run, "--prompts", moved).out
    moved.write_text('{"prompt": "Another."}')
    assert cli("recheck", run, "--prompts", moved).code == 2


def test_a_budget_that_runs_out_is_no_pass_and_no_failure(cli, swept):
    run, _ = swept(*QUICK)
    outcome = cli("recheck", run, "--budget", "0.001s")
    assert outcome.code == 3 and outcome.out.startswith("Could not tell") and "--budget" in outcome.out
    assert cli("recheck", run, "--budget", "soon").code == 2


@pytest.mark.parametrize(
    ("factors", "finding"),
    [((1.3,), "machine-slower"), ((0.6, 1.6), "loss-not-ruled-out"), ((None,), "unknown")],
)
def test_what_cannot_be_told_exits_with_3(cli, swept, factors, finding):
    """The stored speeds are scaled round by round, so that the build and the machine stay the same."""
    run, _ = swept(*QUICK)
    samples = rows(run)
    for sample in samples:
        factor = factors[sample["round"] % len(factors)]
        if sample.get("decode_tps"):
            sample["decode_tps"] = factor and sample["decode_tps"] * factor
    (run / "samples.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    outcome = cli("recheck", run, "--json")
    assert (outcome.code, outcome.json["verdict"]) == (3, "unknown")
    assert finding in [one["id"] for one in outcome.json["findings"]]


def test_a_dry_run_names_the_changes_and_launches_nothing(cli, swept):
    run, server = swept(*QUICK)
    write_fake_server(server, rules=[])
    started = len(launches(server))
    plan = cli("recheck", run, "--dry-run", "--budget", "5m", "--json").json
    assert (plan["changes"], plan["launches"], plan["budget_seconds"]) == (["the build"], 6, 300)
    assert "the build" in cli("recheck", run, "--dry-run").out
    assert len(launches(server)) == started and not (run / "rechecks").exists()


def test_on_a_noisy_machine_a_loss_seldom_passes(tmp_path):
    space = space_for(tmp_path)
    assert sum(recheck_alarm(space, seed, speed_kept=0.85, loudness=3)[1] for seed in range(60)) <= 3


@pytest.mark.parametrize(
    ("loss", "least", "most"), [({}, 0, 0.05), ({"gain_kept": 0.85}, 0.9, 1), ({"speed_kept": 0.85}, 0.9, 1)]
)
def test_alarms_are_rarely_false_and_a_loss_is_caught(tmp_path, loss, least, most):
    space = space_for(tmp_path)
    assert least <= sum(recheck_alarm(space, seed, **loss)[0] for seed in range(200)) / 200 <= most


def test_a_file_is_swept_entry_by_entry_and_written_back(cli, tmp_path):
    server = write_fake_server(tmp_path / "bin/llama-server", rules=[DRAFTS])
    model = write_model(tmp_path / "m.gguf")
    (config := tmp_path / "swap.yaml").write_text(
        f"""models:
  org/native: {{cmd: "{server} -m {model} -c 1024 --port ${{PORT}} --log-file {tmp_path}/live.log"}}
  boxed: {{cmd: "docker run -v {tmp_path}:/m ik-llama-cpp -m /m/m.gguf -c 1024 --api-key hunter2"}}
  gone: {{cmd: "{server} -m /absent.gguf"}}
"""
    )
    grid, runs = write_grid(tmp_path, "spec: [ngram]"), tmp_path / "runs"
    command = (
        "sweep",
        "--from",
        config,
        "--engine",
        server,
        "--grid",
        grid,
        *QUICK[:4],
        "--budget",
        "10m",
        "-o",
        runs,
    )
    native, boxed, gone = cli(*command, "--json").json["entries"]
    assert [entry["result"]["best"]["verdict"] for entry in (native, boxed)] == ["faster"] * 2 and gone[
        "error"
    ]
    assert "measured-elsewhere" in [finding["id"] for finding in boxed["result"]["findings"]]
    headers = [path.read_text() for path in runs.glob("*/run.json")]
    first, second = sorted(json.loads(header)["request"]["budget_s"] for header in headers)
    assert (
        first == 300 < second < 600
        and "hunter2" not in str(headers)
        and "live.log" not in str(launches(server))
    )
    started = len(launches(server))
    assert "export" in cli(*command).out and len(launches(server)) == started
    assert "org/native" in cli("report", runs).out
    assert cli("export", runs, "--into", config, "--yes", "--json").json["changed"] == ["org/native", "boxed"]
    assert config.read_text().count("--spec-type") == 2 and "hunter2" in config.read_text()
