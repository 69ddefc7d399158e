"""A marker in a variable, a key or a prompt is in no output, and in no file that others can read."""

import json
import os
import shlex
import stat
import subprocess
from pathlib import Path

import pytest

from mtptune.deploy.deployment import of_run
from mtptune.flags.commands.privacy import steers
from mtptune.launch.server.echoes import without_echo
from mtptune.report.markdown import render_markdown
from mtptune.report.page import render_page
from mtptune.sweep.runs.folder import load_run
from tests.support.fake_server import launches, write_fake_server
from tests.support.gguf_files import write_model

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and a shell")

SECRET, PROMPT = "quokka", "wombat"
QUICK = ("--tokens", "24", "--workload", "code")


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.fixture
def model(tmp_path):
    write_model(path := tmp_path / "m.gguf")
    return path


@pytest.fixture
def server(tmp_path):
    path = write_fake_server(tmp_path / "bin/llama-server", family="mainline")
    path.write_text(path.read_text().replace("--metrics", "--metrics --grammar=TEXT --hf-token=KEY", 1))
    return path


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077]


def holding(marker, folder):
    return [path for path in folder.rglob("*") if path.is_file() and marker.encode() in path.read_bytes()]


def test_markers_reach_the_server_and_nothing_else(cli, tmp_path, home, server, model, monkeypatch):
    (tmp_path / "private.env").write_text(
        f"MODEL={model}\nOMP_NUM_THREADS=2\nSMTP_PASS={SECRET}1\nLLAMA_DB_URL=pg://app:{SECRET}2@db/app\n"
        f"GGML_MY_PASSWORD={SECRET}3\nDOOR={SECRET}4\nLLAMA_API_KEY={SECRET}5\n"
    )
    unit = tmp_path / "chat.service"
    unit.write_text(
        f"[Service]\nEnvironmentFile=private.env\nExecStart={server} -m ${{MODEL}} -c 2048 -t 2 "
        f"--api-key ${{DOOR}} --hf-token {SECRET}6\n"
    )
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"Write of {PROMPT} {n}."}) + "\n" for n in range(4)))
    monkeypatch.setenv("GGML_INHERITED_PASSWORD", f"{SECRET}7")
    top, posted = tmp_path / "runs", tmp_path / "posted"
    run = top / "chat"
    sweep = ("sweep", "--from", unit, "-o", top, "--prompts", prompts, "--tokens", "24", "--no-draft")

    def shown(*args):
        outcome = cli(*args)
        text = outcome.out + outcome.err
        assert outcome.code == 0, text
        assert SECRET not in text and PROMPT not in text, args
        return text

    shown(*sweep, "--dry-run")
    shown(*sweep, "--details")
    assert {launch["env"]["LLAMA_DB_URL"] for launch in launches(server)} == {f"pg://app:{SECRET}2@db/app"}
    assert len({tuple(launch["args"][:-4]) for launch in launches(server)}) > 1  # rivals too

    for extra in (["--details"], ["--json"], ["--run", "--engine", server]):
        assert "SMTP_PASS" in shown("check", "--file", unit, *extra)
    for extra in (["--details"], ["--json"], ["--markdown"]):
        text = shown("report", run, *extra)
        assert "SMTP_PASS" in text and "OMP_NUM_THREADS" in text
    for name in ("page.html", "post.md"):
        shown("report", run, "-o", posted / name)
    shown("share", run, "-o", posted / "profile.yaml")
    for format_ in ("sh", "systemd", "llama-swap"):
        assert "SMTP_PASS" in shown("export", run, "--format", format_, "--open")

    monkeypatch.setenv("LLAMA_DB_URL", f"{SECRET}8")
    assert "SMTP_PASS" in shown("recheck", run)
    assert launches(server)[-1]["env"]["LLAMA_DB_URL"] == f"{SECRET}8"
    launch = of_run(run, workload=None, engine=None, args=())
    assert launch.command.private_env["LLAMA_DB_URL"] == f"{SECRET}8"
    assert "SMTP_PASS" in str(launch.findings) and SECRET not in repr(launch)

    assert open_to_others(top) == open_to_others(home / "logs") == []
    assert holding(SECRET, top) == holding(SECRET, home) == holding(SECRET, posted) == []
    assert holding(PROMPT, posted) == []


def test_a_corrected_command_takes_its_keys_from_the_shell(cli, tmp_path):
    program = tmp_path / "llama-server"
    program.write_text('#!/bin/sh\necho "$MINE $*"\n')
    program.chmod(0o755)
    text = f"MINE={SECRET} {program} -mu 'https://me:{SECRET}@models.example/$m' --api-key {SECRET}*key"
    outcome = cli("check", text, "--json")
    assert SECRET not in outcome.out

    def run(**env):
        return subprocess.run(outcome.json["command"], shell=True, env=env, capture_output=True, text=True)

    given = {"MINE": "a", "URL_LOGIN": "b:c"}
    assert run(**given, LLAMA_API_KEY="d e").stdout == "a -mu https://b:c@models.example/$m --api-key d e\n"
    assert run(**given).returncode != 0  # rather than serve without a key


def test_an_unknown_part_of_a_private_value_is_named_by_its_variable(cli, tmp_path, server, model):
    text = f"DB=pg:{SECRET}:$NOWHERE {server} -m {model}"
    refused = cli("bench", text, "-o", tmp_path / "run")
    assert "The value of DB is not known" in refused.err
    assert SECRET not in refused.err + cli("check", text, "--json").out


@pytest.mark.parametrize(
    ("name", "value", "is_known"),
    [
        ("LD_LIBRARY_PATH", "/opt/lib", True),
        ("GGML_CUDA_GRAPH_OPT", "1", True),
        ("LLAMA_ARG_CTX_SIZE", "4096", True),
        ("LLAMA_ARG_CHAT_TEMPLATE", "chatml", True),
        ("LLAMA_ARG_CHAT_TEMPLATE", "You are {{ x }}", False),
        ("LLAMA_ARG_API_KEY", "abc", False),
        ("LLAMA_ARG_MODEL_URL", "https://me:abc@models.example/m", False),
        ("LLAMA_ARG_MY_PIN", "1234", False),
        ("AMD_LICENSE", "abc", False),
    ],
)
def test_only_a_known_variable_steers(name, value, is_known):
    assert steers(name, value) is is_known


def test_a_folder_with_other_things_keeps_its_mode(cli, tmp_path, server, model):
    (folder := tmp_path / "mine").mkdir()
    (notes := folder / "notes.txt").touch()
    for _ in ("start", "resume"):
        assert cli("bench", f"{server} -m {model}", "-o", folder, *QUICK).code == 0
        assert open_to_others(folder) == [folder, notes]


def test_a_run_that_stored_secrets_shows_none_and_resumes_in_private(cli, tmp_path, server, model):
    folder = tmp_path / "run"
    bench = ("bench", f"SMTP_PASS={SECRET} {server} -m {model}", "-o", folder, *QUICK)
    assert cli(*bench).code == 0
    launched = len(launches(server))

    def as_stored_before(record):
        del record["private_env"]
        record["env"] = {"SMTP_PASS": SECRET}
        record["argv"] += ["--hf-token", SECRET]
        return record

    header, result = (json.loads((folder / name).read_text()) for name in ("run.json", "result.json"))
    header["request"]["commands"] = [f"SMTP_PASS={SECRET} {header['request']['commands'][0]}"]
    header["environment"]["GGML_MY_PASSWORD"] = SECRET
    result |= {key: as_stored_before(result[key]) for key in ("baseline", "best")}
    samples = map(json.loads, (folder / "samples.jsonl").read_text().splitlines())
    (folder / "samples.jsonl").write_text("".join(json.dumps(as_stored_before(s)) + "\n" for s in samples))
    (folder / "run.json").write_text(json.dumps(header))
    (folder / "result.json").write_text(json.dumps(result))
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)

    for command, *extra in (["report", "--details"], ["report", "--json"], ["export", "--format", "sh"]):
        outcome = cli(command, folder, *extra)
        assert outcome.code == 0 and "SMTP_PASS" in outcome.out
        assert SECRET not in outcome.out + outcome.err
    assert SECRET not in (folder / "report.html").read_text()
    assert cli(*bench).code == 0
    assert len(launches(server)) == launched
    assert open_to_others(folder) == []


def test_a_page_holds_no_own_text_quotation_or_home(cli, tmp_path, server, model, monkeypatch):
    grammar = shlex.quote(f"root ::= 'the {PROMPT}' " + "| 'and more' " * 9)
    plain, folder = f"{server} -m {model}", tmp_path / "run"
    assert (
        cli(
            "bench", f"{plain} --grammar {grammar}x", f"{plain} --grammar {grammar}", "-o", folder, *QUICK
        ).code
        == 0
    )
    run = load_run(folder)
    causes = (
        f"The answer is not text: '{PROMPT}'.",
        f"3 of 4 greedy answers differ from those of 'a' at their start: '{PROMPT}' for 'b'.",
        f"The server refused the request (HTTP 500): cannot parse {PROMPT}. Check the address.",
        f"The server exited with code 1 after: {PROMPT}.",
        f"The server was not ready, and had read nothing for 9 s. Its last line: {PROMPT}",
    )
    for number, cause in enumerate(causes):
        failed = {"config": f"c{number}", "status": "failed", "cause": cause}
        run.samples.append(run.samples[0].model_copy(update=failed))
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    for text in (render_page([run]), render_markdown([run])):
        assert PROMPT not in text and str(tmp_path) not in text
        assert "~/bin/llama-server -m ~/m.gguf --grammar " in text
        assert "The server refused the request (HTTP 500)." in text


def test_a_refusal_does_not_repeat_the_request():
    request = json.dumps({"messages": [{"role": "user", "content": f"Tell me of\nthe {PROMPT}, at length."}]})
    said = f"cannot parse 'me of the {PROMPT}, at len' for the user"
    assert without_echo(said, request.encode()) == "cannot parse '[prompt]' for the user"
