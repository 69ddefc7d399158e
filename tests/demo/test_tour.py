import json
import re
from dataclasses import replace

import pytest

from mtptune.core.progress import silent
from mtptune.demo import tour
from mtptune.launch.builds.registry import add_engine
from mtptune.sweep.measure.budget import Limits
from tests.support.fake_server import write_fake_server
from tests.support.gguf_files import write_model


def test_it_says_what_it_will_download(monkeypatch):
    monkeypatch.setenv("PATH", "")
    said = "\n".join(tour.downloads(None))
    assert all(
        name in said for name in ("conda-forge", "SmolLM2-360M-Instruct", "SmolLM2-135M-Instruct", "MiB")
    )


def test_it_gets_a_better_engine_than_the_portable_one_but_keeps_the_users_own(home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(tour, "install_best", lambda _: "installed")
    add_engine(
        "portable", write_fake_server(home / "engines/portable/bin/llama-server", family="mainline", isa=[])
    )
    assert tour.install_engine(None, silent) == "installed"
    assert tour.install_engine("portable", silent) is None
    add_engine("mine", write_fake_server(tmp_path / "llama-server"))
    assert tour.install_engine(None, silent) is None


@pytest.mark.slow
def test_it_shows_the_gain_on_each_kind_of_work(cli, tmp_path, monkeypatch):
    rules = [{"when": ["--spec-type"], "do": {"speed": 1.5}}]
    server = write_fake_server(tmp_path / "llama-server", family="mainline", rules=rules)
    models = {name: write_model(tmp_path / f"{name}.gguf", layers=4) for name in (tour.MODEL, tour.DRAFTER)}
    monkeypatch.setattr(tour, "sample_model", lambda name, _: models[name])
    outcome = cli("demo", "--engine", server, "-o", tmp_path / "run")
    gains = json.loads((tmp_path / "run/result.json").read_text())["best"]["gain_by_workload"]
    assert list(gains) == ["edit", "code", "prose"]
    for name, own in gains.items():
        assert own["gain"] == pytest.approx(1.5, rel=0.1)
        assert re.search(rf"(?m)^{name} +{own['gain']:.2f}x", outcome.out)


def test_it_reuses_what_it_has_and_runs_a_real_sweep(
    cli, server_path, small_model, medium_model, home, tmp_path, monkeypatch
):
    (home / "models").mkdir()
    for model in (small_model, medium_model):
        (home / "models" / model.name).symlink_to(model)
    monkeypatch.setattr(tour, "REQUEST", replace(tour.REQUEST, limits=Limits(budget_s=25), tokens=16))
    outcome = cli("demo", "--engine", server_path, "-o", tmp_path / "run")
    assert outcome.code == 0, outcome.err
    assert "already here" in outcome.err
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert result["baseline"]["decode_tps"] > 0
    assert " ".join(result["best"]["argv"]) in outcome.out
    assert "editing code (edit), writing code (code) and writing prose (prose)" in outcome.out
    assert "Predicted" in outcome.out and "mtptune estimate" in outcome.out
