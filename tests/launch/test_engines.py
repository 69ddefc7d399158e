import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtptune.core.errors import InputError
from mtptune.flags.capabilities import of_dialect
from mtptune.launch.builds import inspection
from mtptune.launch.builds.engine import engine_findings, inspect_engine
from mtptune.launch.builds.registry import add_engine, find_capabilities, find_engine, remove_engine
from mtptune.probe.profile_files import load_profile
from tests.support.fake_server import write_fake_server

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_server_on_path(monkeypatch):
    folders = [folder for folder in os.get_exec_path() if not shutil.which("llama-server", path=folder)]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))


def test_a_real_build_is_known_without_a_model(engine, portable_path):
    assert engine.caps.family == ("mainline" if engine.path == portable_path else "ik")
    assert engine.version[0].isdigit()
    assert engine.caps.isa is not None
    assert engine.caps.gpu == bool(engine.devices)
    assert "mtp" in engine.caps.spec_types


def test_a_build_is_asked_again_only_when_it_or_its_libraries_change(portable_path, tmp_path, monkeypatch):
    binary = tmp_path / "bin" / "llama-server"
    binary.parent.mkdir()
    shutil.copy(portable_path, binary)
    (tmp_path / "lib").symlink_to(portable_path.parents[1] / "lib")
    first = inspect_engine(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(inspection, "Child", None)
        assert inspect_engine(binary) == first
    binary.touch()
    assert inspect_engine(binary).fingerprint == first.fingerprint
    (binary.parent / "libmtmd-extra.so").write_bytes(b"rebuilt")
    assert inspect_engine(binary).fingerprint != first.fingerprint


def test_another_of_iks_programs_is_refused(ik_path):
    if not ik_path.with_name("llama-cli").exists():
        pytest.skip("llama-cli was not built")
    with pytest.raises(InputError, match="llama-server beside it"):
        inspect_engine(ik_path.with_name("llama-cli"))


def test_a_real_binary_without_its_libraries_names_one(portable_path, tmp_path):
    with pytest.raises(InputError, match=r"libllama|libmtmd"):
        inspect_engine(shutil.copy(portable_path, tmp_path))


@pytest.mark.parametrize("family", ["ik", "mainline"])
def test_devices_and_instruction_sets(tmp_path, family):
    engine = inspect_engine(write_fake_server(tmp_path / "s", family=family, isa=["AVX"], gpus=["RTX (A)"]))
    assert (engine.devices, engine.back_ends) == (("CUDA0: RTX (A)",), ("CUDA",))
    assert (engine.caps.gpu, engine.caps.devices[0].name, engine.caps.isa) == (True, "CUDA0", ("avx",))


def test_what_a_build_does_not_say_is_unknown(tmp_path):
    path = write_fake_server(tmp_path / "s")
    path.write_text(path.read_text().replace("        self.introduce()", "        sys.exit(1)"))
    engine = inspect_engine(path)
    assert (engine.devices, engine.caps.gpu, engine.caps.isa) == (None, None, None)
    assert engine_findings(engine, load_profile("ddr5-6000-24gb-gpu")) == []


def test_a_build_is_judged_against_the_machine(tmp_path):
    engine = inspect_engine(write_fake_server(tmp_path / "s"))

    def found(name):
        return {finding.id: finding.message for finding in engine_findings(engine, load_profile(name))}

    assert found("xeon-e5-2680v4") == {}
    assert "avx512" in found("epyc-9554")["engine-lacks-instructions"]
    assert "avx2" in found("xeon-e5-2670-ddr3")["engine-needs-instructions"]
    assert "engine-sees-no-gpu" in found("ddr5-6000-24gb-gpu")


@pytest.mark.parametrize(
    ("content", "mode", "said"),
    [
        (None, 0, "No such file"),
        ("#!/bin/sh\n", 0o644, "chmod"),
        ("GGUF", 0o755, "not a program for this system"),
        ("#!/bin/sh\necho usage; exit 2", 0o755, "is not llama-server"),
    ],
)
def test_adding_something_else_is_one_message(cli, tmp_path, home, content, mode, said):
    path = tmp_path / "thing"
    if content:
        path.write_text(content)
        path.chmod(mode)
    result = cli("engines", "add", "mine", path)
    assert (result.code, result.out) == (2, "")
    assert said in result.err
    assert not (home / "engines.json").exists()


def test_a_binary_that_hangs_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "ANSWER_S", 0.1)
    (tmp_path / "s").write_text("#!/bin/sh\nsleep 600\n")
    (tmp_path / "s").chmod(0o755)
    with pytest.raises(InputError, match="did not answer"):
        inspect_engine(tmp_path / "s")


def test_add_list_and_remove_keep_the_users_files(cli, tmp_path):
    path = write_fake_server(tmp_path / "my [build]" / "build" / "bin" / "llama-server")
    assert cli("engines", "add", "ik", tmp_path / "my [build]", "--json").json["path"] == str(path)
    listed = cli("engines", "--json").json
    assert (listed["default"], [each["dialect"] for each in listed["engines"]]) == ("ik", ["ik"])
    assert str(path) in cli("engines", "list").out
    assert cli("engines", "--json", "remove", "ik").json == {"name": "ik", "deleted": None}
    assert path.exists()
    assert "mtptune engines install" in cli("engines").out
    assert cli("engines", "remove", "ik").code == 2


def test_only_an_installed_build_is_deleted(home):
    for name, deleted in (("portable", True), ("mine", False)):
        path = write_fake_server(home / "engines" / name / "bin" / "llama-server")
        add_engine(name, path)
        assert bool(remove_engine(name)) == deleted != path.exists()


@pytest.mark.parametrize("name", ["../up", "", "portable", "path", "mainline"])
def test_names_that_would_mislead_are_refused(tmp_path, name):
    with pytest.raises(InputError, match="name"):
        add_engine(name, write_fake_server(tmp_path / "s"))


def test_the_best_build_is_ik_and_then_the_one_for_this_cpu(tmp_path, monkeypatch):
    plain = write_fake_server(tmp_path / "a" / "llama-server", family="mainline", isa=[])
    monkeypatch.setenv("PATH", f"{plain.parent}{os.pathsep}{plain.parent}{os.pathsep}{os.environ['PATH']}")
    assert find_engine(None).name == "path"
    with pytest.raises(InputError, match="Build ik_llama"):
        find_engine("ik")
    add_engine("tuned", write_fake_server(tmp_path / "b", family="mainline"))
    add_engine("fork", write_fake_server(tmp_path / "c", isa=[]))
    assert [find_engine(spec).name for spec in (None, "mainline", str(tmp_path / "b"))] == [
        "fork",
        "tuned",
        "tuned",
    ]
    with pytest.raises(InputError, match="Did you mean 'tuned'"):
        find_engine("tunde")


def test_a_dialect_needs_no_binary():
    assert find_capabilities("mainline") == (of_dialect("mainline"), "llama-server")
    with pytest.raises(InputError, match="mtptune engines install"):
        find_engine(None)


def test_a_build_that_has_gone_is_reported_and_can_be_removed(cli, tmp_path):
    add_engine("old", write_fake_server(tmp_path / "s"))
    (tmp_path / "s").unlink()
    assert [finding["id"] for finding in cli("engines", "--json").json["findings"]] == ["engine-broken"]
    assert cli("engines", "remove", "old").code == 0


def test_adds_at_the_same_time_lose_nothing(tmp_path, home):
    path = write_fake_server(tmp_path / "s")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: add_engine(name, path), "abc"))
    assert set(json.loads((home / "engines.json").read_text())["engines"]) == set("abc")


@pytest.mark.parametrize("text", ["", "[]", '{"format": "mtptune-engines/1", "engines": {"a": 1}}'])
def test_a_damaged_list_is_named_and_left_alone(cli, home, text):
    (home / "engines.json").write_text(text)
    result = cli("engines", "remove", "a")
    assert result.code == 2
    assert "engines.json is damaged" in result.err
    assert (home / "engines.json").read_text() == text
