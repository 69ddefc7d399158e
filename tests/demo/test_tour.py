import json
from dataclasses import replace

from mtptune.demo import tour
from mtptune.sweep.measure.session import Limits


def test_it_says_what_it_will_download(monkeypatch):
    monkeypatch.setenv("PATH", "")
    said = "\n".join(tour.downloads(None))
    assert all(
        name in said for name in ("conda-forge", "SmolLM2-360M-Instruct", "SmolLM2-135M-Instruct", "MiB")
    )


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
    assert "Predicted" in outcome.out and "mtptune estimate" in outcome.out
