"""Run folders that a release wrote open, report, export, share and resume."""

import io
import json
import shlex
import warnings
from pathlib import Path

import pandas as pd
import pytest
import yaml

from mtptune import api
from tests.released.releases import each, each_release, lost
from tests.released.workshop import SERVERS, key_paths, rows
from tests.support.fake_server import launches

pytestmark = pytest.mark.slow


def stored_result(folder):
    return json.loads((folder / "result.json").read_text())


def launch_count(root):
    return sum(len(launches(root / path)) for path in SERVERS.values())


def question(row):
    return row["trial"], row["prompt"]


def is_rival(row):
    return row["stage"].startswith("confirm") and row["config"] != "baseline"


@each("name", lambda release: release.runs)
def test_a_run_opens_with_every_sample_and_its_summary(release, name):
    folder = release.folder / "runs" / name
    with warnings.catch_warnings(action="error", category=UserWarning):
        samples, summary = api.load_run(folder), api.load_run(folder, summary=True)

    columns = release.offered["samples.csv"]
    given = [row | row["settings"] for row in rows(folder)]
    flat = [{key: row[key] for key in columns if row.get(key) not in (None, [])} for row in given]
    assert lost(flat, samples[columns].to_dict("records")) == []
    stored = pd.read_csv(folder / "summary.csv")
    today = pd.read_csv(io.StringIO(summary.to_csv(index=False)))
    pd.testing.assert_frame_equal(today[stored.columns], stored, check_dtype=False, rtol=1e-3)


@each_release
def test_the_json_report_keeps_its_keys_and_each_stored_result(release, run, root):
    done = run(f"report {' '.join(f'runs/{name}' for name in release.runs)} --json")
    assert done.code == 0, done.err
    for name, report in zip(release.runs, done.json["runs"], strict=True):
        folder = root / "runs" / name
        assert (report["damage"], report["samples"]) == ([], len(rows(folder))), name
        assert lost(json.loads((folder / "run.json").read_text()), report["run"]) == [], name
        assert lost(stored_result(folder) if name in release.finished else None, report["result"]) == [], name
    assert set(release.offered["report"]) - key_paths([done.json]) == set()


@each("name", lambda release: release.runs)
def test_the_terminal_and_markdown_reports_name_what_was_measured(release, name, run, root, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    done = run(f"report runs/{name} -o report.md --details")
    assert done.code == 0, done.err
    folder = root / "runs" / name
    label = stored_result(folder)["best"]["label"] if name in release.finished else rows(folder)[0]["label"]
    assert label in " ".join(done.out.split())
    assert label in (root / "report.md").read_text().replace("\\", "")


@each_release
def test_an_unfinished_run_is_drawn_as_a_page(release, run, root):
    folder = root / "runs" / release.interrupted[0]
    assert run(f"report {folder} -o page.html").code == 0
    page = (root / "page.html").read_text()
    assert "<svg" in page
    assert rows(folder)[0]["label"] in page


@each_release
def test_every_export_says_what_the_release_said_apart_from_comments(release, cli, monkeypatch):
    monkeypatch.setenv("LOGNAME", "user")
    monkeypatch.setenv("HOME", "/home/user")

    def lines(text):
        return [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]

    for command, text in release.answers["exports"].items():
        _, folder, *options = shlex.split(command)
        done = cli("export", release.folder / folder, *options)
        assert (done.code, lines(done.out)) == (0, lines(text)), command


@each("name", lambda release: release.answers["shares"])
def test_a_sweep_shares_the_same_result(release, name, run):
    done = run(f"share runs/{name} -o new.yaml --json")
    assert lost(release.answers["shares"][name], done.json["result"]) == []
    assert yaml.safe_load(Path("new.yaml").read_text())["results"] == [done.json["result"]]


@each("name", lambda release: release.interrupted)
def test_an_interrupted_run_goes_on_from_its_samples(release, name, run, root, moved):
    folder = moved(name)
    before, stored = (folder / "samples.jsonl").read_bytes(), rows(folder)
    done = run(f"{release.answers['runs'][name]} -o {folder} --json")
    assert done.code == 0, done.err

    assert (folder / "samples.jsonl").read_bytes().startswith(before)
    added = rows(folder)[len(stored) :]
    assert added
    assert {question(row) for row in added if row["tokens"]} & {
        question(row) for row in stored if row["tokens"]
    } == set()
    assert launch_count(root) == done.json["launches"] - max(row["launch"] or 0 for row in stored)
    if done.json["kind"] == "search":  # it was stopped while confirming, so its leader comes first
        then, now = (next(filter(is_rival, own))["settings"] for own in (stored, added))
        assert now | {"slots": 1, "jinja": True} == then | {"slots": 1, "jinja": True}
    assert "default" not in done.json["sampling"]  # it stays greedy, unless it was asked to sample
    assert done.json["best"]["verdict"] == "faster"
    assert set(release.offered["samples.jsonl"]) - key_paths(added) == set()


@each("name", lambda release: release.finished)
def test_repeating_a_finished_run_launches_nothing_and_keeps_its_answer(release, name, run, root, moved):
    folder = moved(name)
    before, stored = (folder / "samples.jsonl").read_bytes(), stored_result(folder)
    done = run(f"{release.answers['runs'][name]} -o {folder} --json")
    assert done.code == 0, done.err

    assert launch_count(root) == 0
    assert (folder / "samples.jsonl").read_bytes() == before
    del stored["findings"]  # some are about the machine
    assert done.json == stored_result(folder)
    assert lost(stored, done.json) == []
    assert set(release.offered["samples.csv"]) <= set(pd.read_csv(folder / "samples.csv").columns)
    assert "<svg" in (folder / "report.html").read_text()


@each_release
@pytest.mark.parametrize("changed", ["draft.gguf", SERVERS["ik"], "prompts.jsonl"])
def test_a_run_is_not_resumed_with_other_files(release, changed, run, root, moved):
    folder = moved("grid-interrupted")
    edits = {"draft.gguf": (b"t63", b"u63"), "prompts.jsonl": (b"towns", b"lakes")}
    old, new = edits.get(changed, (b"-IS\n", b"-IS\n# rebuilt\n"))
    (root / changed).write_bytes((root / changed).read_bytes().replace(old, new, 1))
    done = run(f"{release.answers['runs']['grid-interrupted']} -o {folder}")
    assert (done.code, launch_count(root)) == (2, 0)
