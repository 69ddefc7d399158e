"""The profile, engines, recording, entries and recheck that a release wrote are still read."""

import json
import shlex

import pytest
import yaml

from mtptune.deploy.recheck import Rechecked
from tests.released.releases import each_offering, each_release, lost
from tests.released.workshop import SERVERS, key_paths, rows


@each_release
def test_a_profile_reads_as_it_did(release, run):
    assert lost(release.answers["profile"], run("profiles show profile.yaml --json").json) == []


@each_release
def test_sharing_into_a_profile_keeps_its_results_and_comments(release, run, root):
    before = (root / "profile.yaml").read_text()
    comments = [line[line.index("#") :] for line in before.splitlines() if "#" in line]
    assert run("share runs/search -o profile.yaml --json").json["added"] is False
    assert run("share runs/grid -o profile.yaml --json").json["added"] is True

    after = (root / "profile.yaml").read_text()
    assert [comment for comment in comments if comment not in after] == []
    shares, results = release.answers["shares"], run("profiles show profile.yaml --json").json["results"]
    assert lost([shares["search"], shares["grid"]], results) == []


@each_release
def test_registered_engines_are_found_and_survive_an_addition(release, run, root):
    assert run(f"engines add spare {SERVERS['ik']}").code == 0
    listed = {engine["name"]: engine["path"] for engine in run("engines --json").json["engines"]}
    assert lost({name: str(root / path) for name, path in SERVERS.items()}, listed) == []


@each_offering("record")
def test_a_recording_holds_the_same_requests_and_sessions(release, run):
    plan = run(f"{release.answers['runs']['sessions']} --dry-run --json").json
    assert lost(release.answers["recording"], plan["prompts"]) == []


@each_offering("entries")
@pytest.mark.slow
def test_repeating_a_sweep_of_entries_keeps_its_results_and_keys(release, run, root):
    folders = {name: root / "entries" / name for name in ("coder", "small")}
    before = {name: rows(folder) for name, folder in folders.items()}
    best = {
        name: json.loads((folder / "result.json").read_text())["best"] for name, folder in folders.items()
    }
    done = run(f"{release.answers['entries']['command']} -o entries --json")
    assert done.code == 0, done.err
    assert {name: rows(folder) for name, folder in folders.items()} == before
    assert lost(best, {entry["name"]: entry["result"]["best"] for entry in done.json["entries"]}) == []
    assert set(release.offered["entries"]) - key_paths(done.json) == set()


@each_offering("entries")
def test_the_winners_of_stored_entries_are_written_back(release, run, root):
    done = run("export entries --into swap.yaml --yes")
    assert done.code == 0, done.err
    for name, model in yaml.safe_load((root / "swap.yaml").read_text())["models"].items():
        argv = json.loads((root / "entries" / name / "result.json").read_text())["best"]["argv"]
        written = shlex.split(model["cmd"])
        assert written[written.index("--spec-type") + 1] == argv[argv.index("--spec-type") + 1]


@each_offering("recheck")
def test_a_stored_recheck_opens_as_a_verdict_and_as_a_run(release, run, root):
    stored = json.loads((root / "rechecked/recheck.json").read_text())
    assert lost(stored, Rechecked.model_validate(stored).model_dump()) == []
    (report,) = run("report rechecked --json").json["runs"]
    assert (report["damage"], report["samples"]) == ([], len(rows(root / "rechecked")))
