"""What is taken from a run folder, and what is refused."""

import pytest

from mtptune.core.errors import InputError
from mtptune.deploy.winner import read_winner
from mtptune.launch.builds.registry import add_engine
from mtptune.sweep.runs.folder import load_run
from tests.support.fake_server import write_fake_server

SERVER = "/opt/llama/llama-server"


@pytest.fixture(params=["export", "launch", "share"])
def use(request, cli, tmp_path):
    more = {"export": [], "launch": ["--port", 0], "share": ["-o", tmp_path / "p.yaml"]}[request.param]
    return lambda folder: cli(request.param, folder, *more)


def winner(folder):
    return read_winner(load_run(folder))


def test_an_unfinished_run_is_refused_with_the_next_step(use, make_run):
    folder = make_run([SERVER])
    (folder / "result.json").unlink()
    outcome = use(folder)
    assert (outcome.code, outcome.out) == (2, "")
    assert "has not finished" in outcome.err and "same -o to resume" in outcome.err


def test_a_damaged_result_is_named(use, make_run):
    folder = make_run([SERVER])
    (folder / "result.json").write_text('{"best": ')
    outcome = use(folder)
    assert outcome.code == 2 and "result.json is damaged" in outcome.err


def test_a_folder_that_is_no_run(use, tmp_path):
    assert "is not a run folder" in use(tmp_path).err


def test_a_damaged_header_leaves_the_command_usable(make_run):
    folder = make_run([SERVER, "-rtr", "-t", "2"])
    (folder / "run.json").write_text("")
    found = winner(folder)
    assert (found.command.argv, found.caps.family) == ([SERVER, "-rtr", "-t", "2"], "ik")
    assert [finding.id for finding in found.findings] == ["run-damaged"]


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ([], "already up"),
        (["/bin/sh", "-c", "true"], "not recognised"),
        (["./llama-server"], "not recognised"),
        (["/proc/self/cwd/llama-server"], "not recognised"),
        (["sudo", SERVER], "only the system's"),
        (["env", "LD_PRELOAD=x.so", SERVER], "only the system's"),
        (["/tmp/elsewhere/numactl", "-l", SERVER], "only the system's"),
        (["numactl", "--file=/tmp/x", SERVER], "only the system's"),
        (["taskset", "-p", "1", SERVER], "only the system's"),
        (["numactl", "-l"], "only the system's"),
        (["numactl", "-l", "/bin/sh", SERVER], "not recognised"),
    ],
)
def test_only_a_pinned_llama_server_is_taken(make_run, argv, said):
    with pytest.raises(InputError, match=said):
        winner(make_run(argv))


@pytest.mark.parametrize("name", ["llama-server", "tool"])
def test_a_program_that_came_with_the_folder_is_not_even_asked_for_its_help(cli, make_run, edit_json, name):
    folder = make_run([SERVER])
    program = folder / name
    program.write_text(f"#!/bin/sh\ntouch {folder}/ran\n")
    program.chmod(0o755)
    edit_json(folder / "result.json", lambda data: data["best"].update(argv=[str(program)]))
    outcome = cli("launch", folder, "--port", 0)
    assert outcome.code == 2 and "engines add" in outcome.err
    assert not (folder / "ran").exists()


def test_a_build_that_was_named_from_another_folder(make_run):
    program = "/home/me/models/../ik/llama-server"
    assert winner(make_run([program])).command.program == program


def test_a_registered_build_may_have_any_name(make_run, tmp_path):
    program = write_fake_server(tmp_path / "my-build")
    add_engine("mine", program)
    assert winner(make_run([program])).command.program == str(program)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LD_PRELOAD", "x.so"), ("LD_LIBRARY_PATH", "/x"), ("DYLD_INSERT_LIBRARIES", "x"),
        ("GGML_BACKEND_PATH", "x"), ("OMP_TOOL_LIBRARIES", "x"), ("CUDA_INJECTION64_PATH", "x"),
        ("LLAMA_ARG_AGENT", "1"), ("LLAMA_ARG_RPC", "127.0.0.1:1"), ("GGML_CUDA_DEVICES", "/a"),
    ],
)  # fmt: skip
def test_a_variable_that_can_load_code_needs_the_user_to_set_it(make_run, monkeypatch, name, value):
    folder = make_run([SERVER], env={name: value})
    with pytest.raises(InputError, match=name):
        winner(folder)
    monkeypatch.setenv(name, value)
    assert winner(folder).command.env == {name: value}


@pytest.mark.parametrize("name", ["PATH", "BASH_ENV", "GGML_X"])
def test_an_unknown_variable_takes_its_value_from_the_user_alone(make_run, monkeypatch, name):
    folder = make_run([SERVER], env={name: "/theirs"})
    monkeypatch.delenv(name, raising=False)
    assert winner(folder).command.variables == {}
    monkeypatch.setenv(name, "/mine")
    assert winner(folder).command.variables == {name: "/mine"}


def test_a_variable_name_is_never_code(make_run):
    with pytest.raises(InputError, match="not the name of a variable"):
        winner(make_run([SERVER], env={"OMP_A;touch x": "1"}))


def test_inherited_variables_come_along_only_if_they_tune(make_run):
    found = winner(
        make_run([SERVER], header={"environment": {"OMP_PROC_BIND": "true", "LD_PRELOAD": "a.so"}})
    )
    assert found.command.env == {"OMP_PROC_BIND": "true"}
    assert [finding.id for finding in found.findings] == ["variable-left-out"]


def test_relative_paths_are_completed_from_the_record(make_run):
    header = {"engines": [{"name": "mine", "path": SERVER}]}
    found = winner(make_run(["./llama-server", "-m", "m.gguf", "--lora", "a.gguf"], header=header))
    assert found.command.argv == [SERVER, "-m", "/home/alice/m.gguf", "--lora", "a.gguf"]
    assert [finding.id for finding in found.findings] == ["relative-path"]


def test_the_folder_does_not_choose_the_address(make_run):
    found = winner(make_run([SERVER, "--host", "0.0.0.0", "--api-key", "hunter2"]))
    assert found.command.argv == [SERVER]
    assert "--api-key" in found.findings[0].message and "hunter2" not in found.findings[0].message


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({}, "1.50x the baseline's decode speed (95% interval 1.40 to 1.60)"),
        ({"config": "baseline"}, "nothing was shown to beat it"),
        ({"gain_low": None, "verdict": "unconfirmed"}, "not confirmed"),
    ],
)
def test_the_summary_claims_only_what_was_confirmed(make_run, entry, said):
    assert said in winner(make_run([SERVER], **entry)).summary
