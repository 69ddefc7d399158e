"""Adding a sweep to a profile, and the settings that another machine takes from it."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mtptune.deploy.profile_edit import append_result
from mtptune.flags.tables.settings import CHANGES_OUTPUT
from mtptune.model.info import ModelInfo
from mtptune.probe.profile import Profile, SharedResult
from mtptune.probe.profile_files import bundled_profiles, load_profile, profile_text, read_profile
from mtptune.sweep.steps.seeds import seeds

ARGV = ["/home/alice/llama-server", "-m", "/home/alice/m.gguf"]
MODEL = ModelInfo(Path("/m.gguf"), 4 << 30, "f00d", (), {"general.architecture": "llama"})
START = "format: mtptune-profile/1  # mine\n"
OLD = "{model: {arch: old}, engine: {}}"


@pytest.fixture
def sweep(make_run):
    def make(**more):
        machine = {"name": "alice-desktop", "cpu": {"model": "Xeon", "cores": 4, "threads": 8}}
        return make_run(
            ARGV, **{"settings": {"threads": 4, "numa": "off"}, "header": {"profile": machine}} | more
        )

    return make


def test_a_new_profile_holds_the_result_and_nothing_private(cli, sweep, tmp_path):
    path = tmp_path / "p.yaml"
    outcome = cli("share", sweep(settings={"threads": 4, "extra": ["--lora", "/home/alice/l"]}), "-o", path)
    assert outcome.code == 0 and "only named settings" in outcome.out
    (result,) = read_profile(path).results
    assert (result.settings, result.gain_low, result.baseline_decode_tps) == ({"threads": 4}, 1.4, 10)
    assert (result.model.fingerprint, result.engine.version) == ("f00d", "9222 (abc)")
    assert "alice" not in path.read_text().lower()
    assert seeds(read_profile(path), read_profile(path), MODEL)[0][0].given() == {"threads": 4}


def test_sharing_twice_changes_nothing_and_another_result_is_added(cli, sweep, tmp_path):
    path = tmp_path / "p.yaml"
    assert cli("share", sweep(), "-o", path, "--json").json["created"]
    before = path.read_bytes()
    assert not cli("share", sweep(), "-o", path, "--json").json["added"]
    assert path.read_bytes() == before
    assert cli("share", sweep(gain=1.55), "-o", path, "--json").json["added"]
    assert [result.gain for result in read_profile(path).results] == [1.5, 1.55]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        START + "name: café  # mine",
        START + "results: []  # mine\nname: café\n",
        START + "results:\n# mine\nname: café\n",
        START + "name: café\nresults: null # mine\n",
        START + f"results:\n    # mine\n    - {OLD}  # mine\n\n# mine\nname: café\n",
        START + "results:\n- model:\n\t\tarch: old # mine\n  engine: {}\nname: café\n",
        START + f"name: café\nresults: [\n\t{OLD}  # mine\n]\n",
        START + "name: café\nresults:\n- # mine\n  model: {arch: a}\n  engine: {}\n-\n  " + OLD,
        "```yaml\n" + START + "name: café\n```\n",
        "# mine\n---\n" + START + "name: café\n...\n# mine\n",
        json.dumps({"format": "mtptune-profile/1", "name": "café"}, indent="\t"),
        json.dumps({"format": "mtptune-profile/1", "results": [], "name": "café"}),
    ],
)
def test_an_edited_profile_loses_nothing(cli, sweep, tmp_path, text, newline, encoding):
    path = tmp_path / "p.yaml"
    path.write_text(text, encoding, newline=newline)
    path.chmod(0o600)
    before = read_profile(path)
    outcome = cli("share", sweep(), "-o", path)
    assert outcome.code == 0, outcome.err
    after = read_profile(path)
    assert (after.name, after.results[:-1]) == ("café", before.results)
    assert after.results[-1].settings == {"threads": 4, "numa": "off"}
    assert path.read_text("utf-8").count("# mine") == text.count("# mine")
    assert (b"\r\n" in path.read_bytes()) == (newline == "\r\n" and "\n" in text)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (START + "cpu: {model: EPYC}\n", "another machine"),
        ("models: {}\n", "not a profile"),
        (START + "cpu: [\n", "not valid YAML"),
        (START + "gpus: &none []\nresults: *none\n", "unchanged"),
        (START + f"results: [\n  {OLD},  # would be lost\n]\n", "move comments"),
    ],
)
def test_a_file_that_cannot_take_it_is_left_alone(cli, sweep, tmp_path, text, said):
    path = tmp_path / "p.yaml"
    path.write_text(text)
    outcome = cli("share", sweep(), "-o", path)
    assert (outcome.code, path.read_text()) == (2, text)
    assert said in outcome.err


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"verdict": "unconfirmed", "gain_low": None}, "without a confirmed"),
        ({"config": "baseline", "verdict": "baseline", "result": {"comparisons": []}}, "without a confirmed"),
        ({"result": {"kind": "bench"}}, "only a sweep"),
        ({"settings": {"spec": "--rpc x"}}, "spec cannot be"),
    ],
)
def test_only_a_confirmed_sweep_is_shared(cli, sweep, tmp_path, more, said):
    outcome = cli("share", sweep(**more), "-o", tmp_path / "p.yaml")
    assert outcome.code == 2 and said in outcome.err
    assert not (tmp_path / "p.yaml").exists()


def result(settings, gain=1.2, **model):
    identity = {"arch": "llama", "size_bytes": 4 << 30, "fingerprint": "f00d"} | model
    return {"model": identity, "engine": {}, "settings": settings, "gain_low": gain}


@pytest.mark.parametrize(
    "text",
    [path.read_text() for path in sorted(Path(__file__).parents[2].glob("profiles/*.yaml"))]
    + [profile_text(load_profile("ddr5-6000-8gb-gpu")).replace("results: []\n", "")]
    + [START + "cpu:\n    model: 'Xeon'\ngpus:\n    - name: null\n"],
    ids=lambda text: "",
)
def test_the_lines_above_a_new_result_stay_as_they_were(tmp_path, text):
    path = tmp_path / "p.yaml"
    path.write_text(text)
    append_result(path, SharedResult.model_validate(result({"threads": 4})))
    assert path.read_text().startswith(text + "results:\n")


@pytest.mark.parametrize("more", [{"gpus": [{"name": "a"}]}, {"results": []}, {"results": [result({})]}])
def test_a_json_profile_stays_json(tmp_path, more):
    path = tmp_path / "p.json"
    path.write_text(json.dumps({"format": "mtptune-profile/1", "name": None} | more, indent=2))
    append_result(path, SharedResult.model_validate(result({"numa": "off"})))
    assert json.loads(path.read_text())["results"][-1]["settings"] == {"numa": "off"}


def machine(cores=8, nodes=1, vram=None, results=(), **cpu):
    each = cores // nodes
    return Profile.model_validate(
        {
            "cpu": {"cores": cores, "threads": cores} | cpu,
            "numa": [{"id": n, "cores": each, "cpus": range(n * each, (n + 1) * each)} for n in range(nodes)],
            "gpus": [{"vram_mib": vram}] if vram else [],
            "results": results,
        }
    )


def tried(shared, here):
    found, findings = seeds(shared, here, MODEL)
    return [each.given() for each in found], [finding.id for finding in findings]


def test_the_same_model_comes_first_then_the_nearest_size():
    results = [
        result({"batch": 1}, 9, arch="gemma", fingerprint="a"),
        result({"batch": 2}, 9, fingerprint="b", size_bytes=40 << 30),
        result({"batch": 3}, 8, fingerprint="c", size_bytes=5 << 30),
        result({"batch": 4}, 1.1),
        result({"batch": 5}, 1.3),
        result({"batch": 5, "ctx": 512}, 1.2),
    ]
    assert tried(machine(results=results), machine()) == ([{"batch": 5}, {"batch": 4}, {"batch": 3}], [])


@pytest.mark.parametrize(
    ("theirs", "ours", "settings", "expected"),
    [
        ({}, {"cores": 12}, {"threads": 8, "drafter_threads": 2}, {"threads": 12, "drafter_threads": 3}),
        ({"threads": 16}, {}, {"threads": 16}, {"threads": 8}),
        ({"nodes": 2}, {}, {"threads": 4, "numa_node": 1, "numa": "numactl"}, {"threads": 8}),
        ({"nodes": 4}, {"nodes": 2}, {"threads": 2, "numa_node": 3}, {"threads": 4, "numa_node": 0}),
        ({"nodes": 2}, {"nodes": 2}, {"threads": 4, "numa_node": 1}, {"threads": 4, "numa_node": 1}),
        ({"vram": 8000}, {"vram": 8000}, {"gpu_layers": 20}, {"gpu_layers": 20}),
        ({"vram": 12000}, {"vram": 8000}, {"gpu_layers": 20, "drafter_on": "cpu"}, {"drafter_on": "cpu"}),
        ({}, {}, {"kv_type": "q4_0", "ctx": 64, "slots": 9, "gpu_layers": 9, "spec": "mtp"}, {"spec": "mtp"}),
    ],
)
def test_settings_are_made_to_fit(theirs, ours, settings, expected):
    assert tried(machine(**theirs, results=[result(settings)]), machine(**ours))[0] == [expected]


def test_findings():
    two = [result({"batch": 1}), result({"batch": 2})]
    assert tried(machine(vram=24000, results=two), machine()) == ([{"batch": 1}], ["shared-machine-differs"])
    for results in ([], [result({"batch": 1}, arch="gemma", fingerprint="a")], [result({"ctx": 512})]):
        assert tried(machine(results=results), machine()) == ([], ["shared-nothing-applies"])
    invalid = [result({"threads": -4}), *two[:1]]
    assert tried(machine(results=invalid), machine()) == ([{"batch": 1}], ["shared-result-invalid"])


@pytest.mark.parametrize("settings", [{"extra": "x"}, {"spec": "--rpc"}, {"spec": "mtp --tools all"}])
def test_a_profile_cannot_carry_raw_flags(cli, sweep, tmp_path, settings):
    path = tmp_path / "p.yaml"
    path.write_text(START + yaml.safe_dump({"results": [result(settings)]}))
    assert cli("share", sweep(), "-o", path).code == 2


NAMES = st.sampled_from([profile.name for profile in bundled_profiles()])
KEYS = st.sampled_from(["threads", "batch_threads", "numa_node", "numa", "ctx", "kv_type", "spec", "mlock"])
VALUES = st.integers(-1, 300) | st.booleans() | st.sampled_from(["interleave", "q8_0", "ngram", "x"])


@given(NAMES, NAMES, st.lists(st.dictionaries(KEYS, VALUES, max_size=3), max_size=5))
def test_any_seed_can_run_here(theirs, ours, settings):
    here = load_profile(ours)
    shared = Profile.model_validate(load_profile(theirs).to_json() | {"results": list(map(result, settings))})
    found, findings = seeds(shared, here, MODEL)
    assert len(found) <= 3 and (found or findings)
    for seed in found:
        assert not CHANGES_OUTPUT & seed.given().keys()
        assert (seed.threads or 1) <= here.cpu.usable_threads
        assert seed.numa_node in (None, *(node.id for node in here.numa))
