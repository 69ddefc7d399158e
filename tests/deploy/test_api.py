import re
from pathlib import Path

import pytest

from mtptune import api
from mtptune.sweep.runs.folder import to_json
from mtptune.sweep.samples.sample import Sample


@pytest.fixture
def folder(make_run):
    folder = make_run(["llama-server"])
    common = {"config": "a", "label": "=a", "engine": "e", "workload": "prose", "status": "ok"}
    samples = [Sample(**common, launch=n, decode_tps=n * n, settings={"threads": 2}) for n in (2, 3)]
    (folder / "samples.jsonl").write_text("".join(f"{to_json(sample)}\n" for sample in samples))
    return folder


def test_the_public_names_stay():
    assert set(api.__all__) >= {"probe", "propose", "load_run", "InputError", "MtptuneError"}
    manual = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    assert [name for name in api.__all__ if not hasattr(api, name) or name not in manual] == []


def test_a_proposal_is_what_the_command_prints(cli, mtp_model):
    proposal = api.propose(str(mtp_model), engine="ik", profile="epyc-7543", settings={"ctx": 1024})
    args = ("--engine", "ik", "--profile", "epyc-7543", "--set", "ctx=1024", "--json")
    assert proposal == cli("flags", mtp_model, *args).json
    assert api.Proposal.__required_keys__ <= proposal.keys()


def test_a_probed_profile_can_be_edited_and_planned_for(mtp_model):
    profile = api.probe(measure=False)
    assert api.Profile.__required_keys__ <= profile.keys()
    profile["cpu"], profile["numa"] = {"cores": 6, "threads": 12}, []
    assert api.propose(mtp_model, engine="mainline", profile=profile)["settings"]["threads"] == 6


def test_a_run_as_a_table(folder):
    samples = api.load_run(str(folder))
    assert samples[["label", "decode_tps", "threads"]].values.tolist() == [["=a", 4, 2], ["=a", 9, 2]]
    assert api.load_run(folder, summary=True)["decode_tps"].tolist() == pytest.approx([6])


def test_damage_is_a_warning(folder):
    with (folder / "samples.jsonl").open("a") as file:
        file.write("{torn")
    with pytest.warns(UserWarning, match="line 3"):
        assert len(api.load_run(folder)) == 2


def test_bad_input_is_an_input_error(mtp_model, tmp_path):
    for call in (
        lambda: api.load_run(tmp_path),
        lambda: api.propose(tmp_path / "none.gguf"),
        lambda: api.propose(mtp_model, settings={"thread": 2}),
        lambda: api.propose(mtp_model, engine="ik", profile={"cpu": {"cores": "many"}}),
    ):
        with pytest.raises(api.InputError) as caught:
            call()
        assert caught.value.cause and caught.value.fix


def test_the_manuals_example_runs(folder, mtp_model, tmp_path, monkeypatch, capsys):
    (tmp_path / "model.gguf").symlink_to(mtp_model)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "first").symlink_to(folder)
    manual = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    printed = capsys.readouterr().out
    assert "-c 16384" in printed and "prose" in printed
