"""A working folder that holds what a release left behind."""

import json
import os
import shutil
from pathlib import Path

import pytest

from mtptune import api
from tests.released.workshop import RECORDED_IN, furnish, relocate, words


@pytest.fixture(scope="session")
def this_machine():
    return api.probe(measure=False)


@pytest.fixture
def root(release, tmp_path, monkeypatch, this_machine):
    """The working folder, laid out as the release left it. Its runs are copies of the stored bytes."""
    furnish(tmp_path, release.folder)
    shutil.copytree(release.folder / "runs", tmp_path / "runs")
    for file in (tmp_path / "home/engines.json", *tmp_path.glob("swap.yaml")):
        file.write_text(file.read_text().replace(RECORDED_IN, str(tmp_path)))
    for header in tmp_path.glob("entries/*/run.json"):
        relocate(header.parent, tmp_path, this_machine)
    # A saved bandwidth, so that no test spends seconds on measuring one.
    saved = this_machine | {"memory": this_machine["memory"] | {"read_gbs": 40.0}}
    (tmp_path / "home/profile.yaml").write_text(json.dumps(saved))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MTPTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    for name in list(os.environ):  # a run notes these, and the stored ones had none
        if name.startswith(("GGML_", "OMP_", "GOMP_", "KMP_", "IK_")) or name.endswith("_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture
def run(cli, root):
    """Run a command as the release's records spell it."""
    return lambda command: cli(*words(command, root))


@pytest.fixture
def moved(root, this_machine):
    """The folder of a stored run, made resumable here."""

    def move(name):
        if name.startswith("search") and len(this_machine["numa"]) > 1:
            pytest.skip("with several NUMA nodes a search tries more than the stored one did")
        relocate(root / "runs" / name, root, this_machine)
        return root / "runs" / name

    return move
