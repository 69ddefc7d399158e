"""Each format is read back by its real consumer, where that is installed."""

import configparser
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtptune.deploy.winner import read_winner
from mtptune.flags.commands.rendering import render
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.engine import inspect_engine
from mtptune.model.reader import read_model
from mtptune.probe.profile_files import load_profile
from mtptune.report.exports.export import export
from mtptune.sweep.runs.folder import load_run
from tests.deploy.serving import await_health, chat, needs, running
from tests.support.fake_server import write_fake_server

FORMATS = ["sh", "systemd", "llama-swap", "preset"]
SERVER = "/opt/llama/llama-server"
PLAIN = [SERVER, "-m", "/models/Big Model-00001-of-00003.gguf", "-t", "8"]
ADDRESS = ["--host", "127.0.0.1", "--port", "8080"]
AWKWARD = [
    "two words", "it's", 'say "hi"', "$HOME ${PORT} ${env.HOME} $(touch x) `id`", "100% %h %%", "a\\", ";",
    "one\n# two\\\nthree", "=1+1", "<b>[red]", r"blk\.(\d+)\.ffn$=CPU", "", "*", "~",
    "é\u2028\x85\x1b[2J\r\t",
]  # fmt: skip
AWKWARD_FLAGS = [word for value in AWKWARD for word in ("--chat-template", value)]
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
texts = st.text(st.sampled_from("'\"\\$%#;{}`\n\r\t a=é\x1b\u2028"), max_size=12)


def ids(outcome):
    return {finding["id"] for finding in outcome.json["findings"]}


def run_script(shell, text, *args, **options):
    done = subprocess.run([shell, "-c", text, "script", *args], capture_output=True, check=True, **options)
    return json.loads(done.stdout)


@pytest.mark.parametrize("shell", [pytest.param(name, marks=needs(name)) for name in ("dash", "bash")])
def test_script_passes_every_word_unchanged(cli, make_run, echo_server, tmp_path, shell):
    argv = [str(echo_server("a 'b' $c %d")), "-m", "/m/caf\udce9.gguf", *AWKWARD_FLAGS]
    folder = make_run(argv, env={"OMP_PLACES": "{0},{1} (2)"})
    env = os.environ | {"LLAMA_ARG_THREADS": "99", "LLAMA_ARG_API_KEY_FILE": "/keys"}
    text = cli("export", folder, "--format", "sh").out
    seen = run_script(shell, text, "--temp", "0 1", env=env, cwd=tmp_path)
    assert seen["argv"] == [*argv, *ADDRESS, "--temp", "0 1"]
    assert seen["env"]["OMP_PLACES"] == "{0},{1} (2)"
    assert "LLAMA_ARG_THREADS" not in seen["env"]
    assert seen["env"]["LLAMA_ARG_API_KEY_FILE"] == "/keys"
    assert "\x1b" not in text
    assert not (tmp_path / "x").exists()


@needs("sh")
@reusing_fixtures
@given(texts)
def test_script_keeps_any_text(make_run, echo_server, value):
    winner = read_winner(load_run(make_run([echo_server(), "--chat-template", value])))
    assert run_script("sh", export(winner, "sh").text)["argv"][2] == value


@needs("sh")
def test_script_raises_the_memlock_limit(cli, make_run, tmp_path):
    program = tmp_path / "llama-server"
    program.write_text('#!/bin/sh\necho "[\\"$(ulimit -l)\\", \\"$(ulimit -H -l)\\"]"\n')
    program.chmod(0o755)
    soft, hard = run_script("sh", "ulimit -S -l 0\n" + cli("export", make_run([program, "--mlock"])).out)
    assert soft == hard != "0"


@needs("shellcheck")
def test_script_passes_shellcheck(cli, make_run):
    text = cli("export", make_run([*PLAIN, "--mlock"], env={"OMP_NUM_THREADS": "1"})).out
    done = subprocess.run(["shellcheck", "-"], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout


@needs("sh")
def test_script_serves_a_chat(cli, measured, server_path, mtp_model, tmp_path, port):
    script = tmp_path / "serve.sh"
    folder = measured(server_path, mtp_model, "-t", "1", "-c", "512")
    assert cli("export", folder, "-o", script, "--port", port, "--name", "my model").code == 0
    with running([script], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=tmp_path) as process:
        await_health(process, url := f"http://127.0.0.1:{port}")
        chat(url)
        assert httpx2.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["id"] == "my model"


def verified(text, folder):
    """systemd's own account of the unit, once it has found nothing to complain of."""
    unit = folder / "exported.service"
    unit.write_text(text)
    argv = ["systemd-analyze", "verify", "--man=no", unit]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and "exported.service" not in done.stderr, done.stderr
    debug = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    return subprocess.run(argv, capture_output=True, env=debug).stdout.decode(errors="surrogateescape")


def started_words(account):
    """The dump quotes words as C does; `$$` becomes `$` only when the service starts."""
    line = re.search(r"Command Line: (.*)", account)[1]
    words = [a or b for a, b in re.findall(r'"((?:\\.|[^"\\])*)"|([^ ]+)', line)]
    raw = [os.fsencode(re.sub(r"\\(.)", lambda m: m[1] if m[1] in "$`" else m[0], word)) for word in words]
    words = [os.fsdecode(word.decode("unicode_escape").encode("latin-1")) for word in raw]
    assert all("$" not in word.replace("$$", "") for word in words)
    return [word.replace("$$", "$") for word in words]


@needs("systemd-analyze")
@pytest.mark.parametrize("place", ["with space 100%", "it's $here"])
def test_unit_passes_every_word_unchanged(cli, make_run, echo_server, tmp_path, place):
    argv = [str(echo_server(place)), "-m", "/m/caf\udce9.gguf", *AWKWARD_FLAGS]
    folder = make_run(argv, env={"OMP_PLACES": "{0} {1}"})
    account = verified(cli("export", folder, "--format", "systemd", "--name", '50% "x" $y\\').out, tmp_path)
    words = started_words(account)
    assert words[words[0] == "/usr/bin/env" :] == [*argv, "--alias", '50% "x" $y\\', *ADDRESS]
    assert "Environment: OMP_PLACES={0} {1}\n" in account
    assert 'Description: llama-server (50% "x" $y\\)' in account


@needs("systemd-analyze")
@pytest.mark.parametrize(
    ("prefix", "directives"),
    [
        ("numactl --cpunodebind=1 --membind=1", "NUMAPolicy=bind NUMAMask=1 CPUAffinity=numa"),
        ("numactl --interleave=all", "NUMAPolicy=interleave NUMAMask=all"),
        ("numactl -i all -N 1", "NUMAPolicy=interleave NUMAMask=all CPUAffinity=2-3"),
        ("numactl -l -C 0,2", "NUMAPolicy=local CPUAffinity=0,2"),
        ("taskset -c 0-3", "CPUAffinity=0-3"),
        ("taskset 0xf0", "CPUAffinity=4-7"),
        ("", ""),
    ],
)
def test_unit_pins_with_directives(cli, make_run, echo_server, tmp_path, prefix, directives):
    profile = {"numa": [{"id": 0, "cpus": [0, 1]}, {"id": 1, "cpus": [2, 3]}]}
    folder = make_run([*prefix.split(), echo_server()], header={"profile": profile})
    text = cli("export", folder, "--format", "systemd").out
    assert re.findall(r"(?m)^(?:NUMA|CPU).*", text) == directives.split()
    assert started_words(verified(text, tmp_path)) == [str(echo_server()), *ADDRESS]


@needs("systemd-analyze")
def test_unit_gives_ik_a_folder_for_its_trace(cli, make_run, echo_server, tmp_path):
    text = cli("export", make_run([echo_server()], dialect="ik"), "--format", "systemd").out
    assert "WorkingDirectory: /var/log/exported\n" in verified(text, tmp_path)


@pytest.mark.parametrize("prefix", ["numactl --preferred-many=0,1", "taskset -c 0-8:2", "numactl -N 7"])
def test_unit_keeps_a_prefix_that_directives_cannot_say(cli, make_run, prefix):
    text = cli("export", make_run([*prefix.split(), *PLAIN]), "--format", "systemd").out
    assert f"ExecStart={prefix} {SERVER} " in text
    assert "CPUAffinity" not in text


@pytest.mark.parametrize(
    ("dialect", "flags", "locks"),
    [
        ("ik", "--mlock", True),
        ("mainline", "--load-mode mmap+mlock", True),
        ("mainline", "--load-mode none", False),
    ],
)
def test_memlock_follows_the_command(cli, make_run, dialect, flags, locks):
    folder = make_run([*PLAIN, *flags.split()], dialect=dialect)
    assert ("\nLimitMEMLOCK=infinity\n" in cli("export", folder, "--format", "systemd").out) == locks
    assert ("export-lacks-memlock" in ids(cli("export", folder, "--format", "llama-swap", "--json"))) == locks


def swap_words(cmd):
    """As llama-swap reads `cmd`: macros, then comments and line ends, then POSIX quoting."""
    assert set(re.findall(r"\$\{[\w.-]+\}", cmd)) <= {"${PORT}"}
    lines = [line for line in cmd.replace("${PORT}", "5800").split("\n") if not line.strip().startswith("#")]
    return shlex.split("\n".join(line[:-1] + " " if line.strip().endswith("\\") else line for line in lines))


def test_llama_swap_entry(cli, make_run):
    argv = ["numactl", "--interleave=all", *PLAIN, *AWKWARD_FLAGS]
    folder = make_run(argv, env={"OMP_NUM_THREADS": "2"}, load_s=300)
    config = yaml.safe_load(cli("export", folder, "--format", "llama-swap").out)
    entry = config["models"]["Big-Model"]
    assert swap_words(entry["cmd"]) == [*argv, "--host", "127.0.0.1", "--port", "5800"]
    assert (entry["env"], entry["proxy"]) == (["OMP_NUM_THREADS=2"], "http://127.0.0.1:${PORT}")
    assert config["healthCheckTimeout"] > 900


def test_llama_swap_with_a_fixed_port_is_told_where_to_find_it(cli, make_run):
    args = ("--format", "llama-swap", "--host", "::1", "--port", 9000, "--name", "no: #1")
    entry = yaml.safe_load(cli("export", make_run(PLAIN), *args).out)["models"]["no: #1"]
    assert entry["proxy"] == "http://[::1]:9000"
    assert swap_words(entry["cmd"])[-4:] == ["--host", "::1", "--port", "9000"]


@reusing_fixtures
@given(texts)
def test_llama_swap_keeps_any_text(make_run, value):
    made = export(read_winner(load_run(make_run([SERVER, "--chat-template", value]))), "llama-swap")
    assert swap_words(yaml.safe_load(made.text)["models"]["model"]["cmd"])[2] == value


def test_preset_is_served_by_the_router(cli, measured, portable_path, mtp_model, tmp_path, port):
    model = tmp_path / "it's a 100% $model.gguf"
    model.symlink_to(mtp_model)
    chosen = Settings(threads=1, ctx=512, slots=1, mmap=False, repack=False, spec="mtp", draft_len=3)
    caps = inspect_engine(portable_path).caps
    args = render(chosen, caps, model=str(model), model_info=read_model(model)).command.args[2:]
    preset = tmp_path / "models.ini"
    folder = measured(portable_path, model, *args)
    assert (
        cli("export", folder, "--format", "preset", "--name", "tiny", "--port", port, "-o", preset).code == 0
    )
    start = shlex.split(re.search("# Start with: (.*)", preset.read_text())[1])
    env = os.environ | {"LLAMA_CACHE": str(tmp_path / "cache")}
    argv = [preset if word == "FILE" else word for word in start]
    with running(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env) as router:
        await_health(router, url := f"http://127.0.0.1:{port}")
        assert chat(url, "tiny")["timings"]["draft_n"] > 0
        (served,) = httpx2.get(f"{url}/models", trust_env=False).json()["data"]
    given = served["status"]["args"]
    assert {"--no-mmap", "--no-repack", str(model)} <= set(given)
    assert given[given.index("--ctx-size") + 1] == "512"


def test_preset_joins_lists_and_keeps_the_last_of_the_rest(cli, make_run):
    flags = "-t 2 -ot a=CPU --override-tensor b=CPU --mmap --no-mmap -ngl -1"
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(cli("export", make_run([*PLAIN, *flags.split()]), "--format", "preset").out)
    assert dict(parser["Big-Model"]) == {
        "model": PLAIN[2], "threads": "2", "override-tensor": "a=CPU,b=CPU", "no-mmap": "true",
        "gpu-layers": "-1",
    }  # fmt: skip


def test_preset_says_what_it_lacks_in_the_file_too(cli, make_run):
    argv = ["numactl", "--membind=0", *PLAIN, "--mlock", "-a", "old", "-ot", "x=CPU", "--cpu-moe"]
    folder = make_run(argv, env={"OMP_NUM_THREADS": "2"})
    outcome = cli("export", folder, "--format", "preset", "--port", 81, "--json")
    assert {f"export-lacks-{what}" for what in ("prefix", "memlock", "alias", "address", "order")} <= ids(
        outcome
    )
    assert f"# Start with: OMP_NUM_THREADS=2 numactl --membind=0 {SERVER} " in outcome.json["text"]
    assert "# warning: A preset cannot hold" in outcome.json["text"]


@pytest.mark.parametrize(
    ("form", "flags", "dialect", "name", "said"),
    [
        ("preset", [], "ik", "x", "ik_llama.cpp"),
        ("preset", ["-m", "/a#b.gguf"], "mainline", "x", "no quoting"),
        ("preset", ["-m", "/a\n[evil]"], "mainline", "x", "no quoting"),
        ("preset", ["--control-vector-layer-range", "1", "2"], "mainline", "x", "one value"),
        ("preset", ["-l", "1+1", "-l", "2+1"], "mainline", "x", "only once"),
        ("preset", [], "mainline", "a]b", "--name"),
        ("llama-swap", ["-m", "/caf\udce9"], "mainline", "x", "UTF-8"),
        ("llama-swap", [], "mainline", "${env.HOME}", "macro"),
        ("systemd", [], "mainline", "a\nExecStartPre=/bin/false", "--name"),
        ("sh", ["-m", "a\0b"], "mainline", "x", "no command line"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(cli, make_run, tmp_path, form, flags, dialect, name, said):
    target = tmp_path / "out"
    folder = make_run([*PLAIN, *flags], dialect=dialect)
    outcome = cli("export", folder, "--format", form, "--name", name, "-o", target)
    assert (outcome.code, target.exists()) == (2, False)
    assert said in outcome.err


@pytest.mark.parametrize("form", FORMATS)
def test_text_from_the_run_stays_in_its_comment(cli, make_run, form):
    text = "x\nINJECTED=1\u2028INJECTED=2\rINJECTED=3\\"
    header = {"profile": {"cpu": {"model": text}}, "engines": [{"name": "mine", "version": text}]}
    lines = cli("export", make_run(PLAIN, header=header), "--format", form).out.splitlines()
    assert {line[0] for line in lines if "INJECTED" in line} == {"#"}


def test_a_file_is_replaced_only_with_force(cli, make_run, tmp_path):
    folder, target, link = make_run(PLAIN), tmp_path / "mine", tmp_path / "link"
    target.write_text("precious")
    link.symlink_to(target)
    for path in (target, link):
        outcome = cli("export", folder, "-o", path)
        assert (outcome.code, target.read_text()) == (2, "precious")
        assert "--force" in outcome.err
    assert cli("export", folder, "-o", link, "--force").out == ""
    assert link.is_symlink()
    assert target.read_text() == cli("export", folder).out


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_only_a_plain_file_is_written(cli, make_run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    for target in (tmp_path, tmp_path / "pipe", tmp_path / "file" / "below"):
        outcome = cli("export", make_run(PLAIN), "-o", target, "--force")
        assert outcome.code and outcome.err.startswith("error:")
    assert (tmp_path / "pipe").is_fifo()


def test_workload_picks_its_own_winner(cli, make_run, edit_json):
    folder = make_run(PLAIN)
    prose = {"argv": [*PLAIN, "-ub", "64"], "gain": 1.45}
    edit_json(folder / "result.json", lambda data: data.update(by_workload={"prose": data["best"] | prose}))
    text = cli("export", folder, "--workload", "prose").out
    assert "-ub 64" in text and "1.45x" in text
    assert "-ub 64" not in cli("export", folder).out
    assert "Did you mean 'prose'?" in cli("export", folder, "--workload", "prse").err


@pytest.mark.parametrize("host", ["a b", "x\nExecStop=1", "-v", "", "localhost:80", "http://a"])
def test_a_host_is_one_word(cli, make_run, host):
    assert cli("export", make_run(PLAIN), f"--host={host}").code == 2


def test_an_open_address_and_far_reaching_flags_are_pointed_out(cli, make_run):
    outcome = cli("export", make_run([*PLAIN, "--tools", "all"]), "--host", "0.0.0.0", "--open", "--json")
    assert {"open-server", "flag-reaches-out", "file-missing"} <= ids(outcome)
    assert "open-server" not in ids(cli("export", make_run(PLAIN), "--host", "::1", "--json"))


def test_export_does_not_depend_on_this_machine(cli, make_run):
    profile = load_profile("xeon-e5-2680v4-dual")
    assert profile.cpu.model in " ".join(
        cli("export", make_run(PLAIN, header={"profile": profile})).out.split("\n# ")
    )


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys.txt").write_text("hunter2\n")
    return tmp_path / "keys.txt"


@pytest.mark.parametrize("format_", [*FORMATS, "compose"])
def test_beyond_loopback_an_export_needs_a_key_and_never_holds_it(cli, make_run, keys, monkeypatch, format_):
    monkeypatch.chdir(keys.parent)
    args = ("export", make_run(PLAIN), "--format", format_, "--host", "0.0.0.0")
    refused = cli(*args, "-o", "made")
    assert (refused.code, "--open" in refused.err, Path("made").exists()) == (2, True, False)
    keyed = cli(*args, "--api-key-file", keys.name, "--json")
    text = keyed.json["text"]
    assert "--api-key-file" in text and str(keys) in text and "hunter2" not in text
    assert "open-server" not in ids(keyed)


@pytest.mark.parametrize("text", ["", "\n# to do\n", None])
def test_a_key_file_without_a_key_is_refused(cli, make_run, tmp_path, text):
    if text is not None:
        (tmp_path / "keys").write_text(text)
    outcome = cli("export", make_run(PLAIN), "--api-key-file", tmp_path / "keys")
    assert (outcome.code, "No API key" in outcome.err) == (2, True)


@needs("sh")
def test_an_exported_key_file_locks_a_real_server(cli, measured, server_path, mtp_model, keys, port):
    folder = measured(server_path, mtp_model, "-t", "1", "-c", "512")
    script = keys.with_name("serve.sh")
    cli("export", folder, "--port", port, "--api-key-file", keys, "-o", script)
    with running([script], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=keys.parent) as process:
        await_health(process, url := f"http://127.0.0.1:{port}")
        assert httpx2.post(f"{url}/completion", json={"prompt": "a"}, trust_env=False).status_code == 401
        chat(url, headers={"Authorization": "Bearer hunter2"})


@pytest.mark.slow
def test_a_keyed_baseline_does_not_become_an_open_server(cli, mtp_model, keys, tmp_path):
    typed = f"{write_fake_server(tmp_path / 'llama-server')} -m {mtp_model} -c 1024 --api-key hunter2"
    made = cli("bench", typed, "-o", tmp_path / "run", "--tokens", 8, "--workload", "code")
    assert made.code == 0, made.err
    refused = cli("export", tmp_path / "run")
    assert (refused.code, "had an API key" in refused.err) == (2, True)
    assert cli("export", tmp_path / "run", "--api-key-file", keys).code == 0
    assert cli("export", tmp_path / "run", "--open").code == 0


def composed(cli, folder, *args):
    """The service's command, and the host's file behind each path that opens in its container."""
    (service,) = yaml.safe_load(cli("export", folder, "--format", "compose", *args).out)["services"].values()
    visible = {}
    for mount in service["volumes"]:
        assert mount["read_only"]
        source = Path(mount["source"])
        for file in [source, *source.rglob("*")]:
            if file.is_file() and not file.is_symlink():
                visible[str(mount["target"] / file.relative_to(source))] = file
    return service["command"], visible


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_compose_mounts_what_links_point_to_and_nothing_else(cli, make_run, tmp_path, keys):
    repo = tmp_path / "hub" / "models--o--m"
    snapshot, store = repo / "snapshots" / "rev", tmp_path / "hub" / "blobs" / "ab"
    for folder in (snapshot, repo / "blobs", store):
        folder.mkdir(parents=True)
    names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "draft.gguf", "mmproj.gguf"]
    for number, name in enumerate([*names, "unused.gguf"]):
        (store / f"hash{number}").write_text(name)
        (repo / "blobs" / f"etag{number}").symlink_to(f"../../blobs/ab/hash{number}")
        (snapshot / name).symlink_to(f"../../blobs/etag{number}")
    files = ["-m", snapshot / names[0], "-md", snapshot / names[2], "--mmproj", snapshot / names[3]]
    command, visible = composed(cli, make_run([SERVER, *files]), "--api-key-file", keys)
    model, draft, projector, key_file = command[1:8:2]
    opened = [model, model.replace("00001-of", "00002-of"), draft, projector, key_file]
    assert [visible.pop(path).read_text() for path in opened] == [*names, "hunter2\n"]
    assert visible == {}


def test_compose_never_mounts_a_whole_home(cli, make_run, tmp_path, keys, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    (tmp_path / "m.gguf").touch()
    command, visible = composed(cli, make_run([SERVER, "-m", tmp_path / "m.gguf"]))
    assert visible == {command[1]: tmp_path / "m.gguf"}
