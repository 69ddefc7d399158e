"""export --into writes the run's difference and nothing else, and only where the run speaks for the entry."""

import os
import resource
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtptune.core.errors import MtptuneError
from mtptune.deploy import replace_file as replacing
from mtptune.deploy import write_back
from mtptune.deploy.write_back import rewrite
from mtptune.model.reader import read_model
from mtptune.probe.profile_files import load_profile
from mtptune.sweep.runs.entries import write_entries
from tests.support.blank_models import HYBRID_DENSE, write_blank
from tests.support.fake_server import launches, write_fake_server
from tests.support.gguf_files import write_model

SERVER = "llama-server -m /g/a.gguf"
OWN = {"request": {"baseline": "the user's command"}}


@pytest.fixture
def write(cli, make_run, tmp_path):
    """Gives the outcome and the file. Without a `baseline` the run is over the engine's defaults."""

    def write(text, winner, baseline=None, *, name="file", server=SERVER, header=None, options=(), **run):
        (path := tmp_path / name).write_text(text)
        facts = (OWN if baseline is not None else {}) | (header or {})
        theirs = f"{server} {'-c 8192' if baseline is None else baseline}".split()
        folder = make_run(f"{server} {winner}".split(), baseline=theirs, header=facts, **run)
        outcome = cli("export", folder, "--into", path, "--yes", *options)
        outcome.said = " ".join((outcome.out + outcome.err).split())
        return outcome, path.read_text()

    return write


@pytest.mark.parametrize(
    "front",
    [
        "taskset -c 0-7",
        "sudo -b ionice -c 2 nice -n 5",
        "docker run --rm -t -c 512 -b x -v /g:/g llama.cpp:server-own",
        "[Service]\nExecStart=ionice -c 2 taskset -c 0-7",
        "models:\n  a:\n    cmd: docker run -t --name ${MODEL_ID} -c 512 llama.cpp-own",
        "macros: {image: llama.cpp-own}\nmodels:\n  a:\n    cmd: docker run -t -c 512 ${image}",
        "services:\n  a:\n    image: own\n    command: taskset -c 0-7",
    ],
)
def test_a_wrappers_options_stay(write, front):
    line = f"{front}{'' if 'docker' in front else ' llama-server'} -m /g/a.gguf"
    asked = {"request": {"baseline": "own", "set": {"ctx": 2048}}}
    outcome, after = write(f"{line} -c 4096 -t 8 -b 64\n", "-c 2048 -t 1", "-c 4096 -t 8 -b 64", header=asked)
    assert (outcome.code, after) == (0, f"{line} -c 2048 -t 1\n"), outcome.said


def test_what_is_served_stays_though_the_winner_was_measured_with_less(write):
    served = "-c 32768 -np 4 --cache-ram 2048 --swa-full --temp 0.6 --prio 2"
    served += " --mmproj /g/p.gguf --no-mmproj-offload"
    outcome, after = write(f"{SERVER} {served} -ngl 99 -t 8\n", "-c 8192 -np 1 -t 1 --temp 0")
    assert (outcome.code, after) == (0, f"{SERVER} {served} -ngl 99 -t 1\n"), outcome.said


def test_a_run_without_a_gpu_removes_no_gpu_flag(write):
    theirs = "-ngl 99 -ts 3,1 -mg 0 -ot exps=CPU"
    outcome, after = write(f"{SERVER} {theirs} -t 2\n", "-t 1", f"{theirs} -t 2")
    assert (outcome.code, after) == (0, f"{SERVER} {theirs} -t 1\n"), outcome.said


@pytest.mark.parametrize("now", ["", " -ctk q4_0", " --temp 0.2 --top-k 20 -ctk q8_0 --prio 2"])
def test_edits_made_since_the_sweep_stay_and_are_named(write, now):
    then = "--temp 0.6 --top-k 20 -ctk q8_0"
    outcome, after = write(f"{SERVER} -t 2{now}\n", f"-t 1 {then}", f"-t 2 {then}")
    assert (outcome.code, after) == (0, f"{SERVER} -t 1{now}\n")
    assert "unlike the command that was timed" in outcome.said


def test_a_cache_type_is_written_only_if_the_sweep_was_asked_to_try_it(write):
    asked = {"request": {"baseline": "own", "cache_types": ["q8_0"]}}
    assert write(f"{SERVER}\n", "-ctk q8_0", "", header=asked)[1] == f"{SERVER} -ctk q8_0\n"
    assert write(f"{SERVER}\n", "-ctk q8_0", "")[1] == f"{SERVER}\n"


def test_a_drafter_replaces_all_of_the_old_speculation(write):
    old = "--spec-type ngram-simple --spec-ngram-simple-size-m 9"
    _, after = write(f"{SERVER} {old}\n", "-c 8192 --spec-type ngram-mod")
    assert after == f"{SERVER} --spec-type ngram-mod\n"


def test_flags_that_would_stop_the_entry_from_starting_are_refused(write):
    outcome, after = write(before := f"{SERVER} -np 4\n", "-c 8192 --spec-type ngram-mod", dialect="ik")
    assert (outcome.code, after) == (2, before)
    assert "will not start with 4" in outcome.said


@pytest.mark.parametrize(
    ("own", "refusal"),
    [
        ("-c 4096 -ngl 99 --n-cpu-moe 3", None),
        ("-c 131072", "more VRAM"),
        ("-c 8192 --mmproj /g/p.gguf", "more VRAM"),
        ("-c 8192 -ngl 0", "on the CPU, and the run used a GPU"),
        ("-c 8192 --device CUDA1", "another choice of cards"),
    ],
)
def test_a_placement_goes_only_where_it_was_shown_to_fit(write, tmp_path, own, refusal):
    model = write_blank(tmp_path / "big.gguf", **HYBRID_DENSE)
    header = {
        "profile": load_profile("ddr5-6000-24gb-gpu"),
        "engines": [{"name": "mine", "dialect": "mainline", "gpu": True}],
    }
    server = f"llama-server -m {model}"
    outcome, after = write(before := f"{server} {own}\n", "-c 8192 -ngl 50", server=server, header=header)
    if refusal:
        assert (outcome.code, after, refusal in outcome.said) == (2, before, True), outcome.said
    else:
        assert after == f"{server} -c 4096 -ngl 50\n", outcome.said


def test_a_model_is_known_by_its_content(write, tmp_path):
    timed = write_model(tmp_path / "a.gguf", layers=2)
    shutil.copy(timed, tmp_path / "renamed.gguf")
    (tmp_path / "other").mkdir()
    write_model(tmp_path / "other/a.gguf", layers=3)
    run = {
        "server": f"llama-server -m {timed}",
        "header": {"models": [{"role": "model", "path": str(timed)} | read_model(timed).identity()]},
    }
    for model, code in (("-m renamed.gguf", 0), ("-m other/a.gguf", 2), ("-hf org/a-GGUF", 2)):
        outcome, after = write(before := f"llama-server {model}\n", "-c 8192 -t 1", **run)
        assert (outcome.code, after != before) == (code, code == 0), model


BRANCHES = [
    'case "$1" in\n  big) T=16 ;;\n  small) T=8 ;;\nesac\n{} -t "$T"\n',
    'T=8\nif [ "$1" = big ]; then T=16; fi\n{} -t $T\n',
    'T=8\n[ "$1" = big ] && T=16\nARGS="-t $T"\n{} $ARGS\n',
    'ARGS=(-t 8)\nif true\nthen\nARGS+=(--mlock)\nfi\n{} "${{ARGS[@]}}"\n',
    '@echo off\nset T=8\nif "%1"=="big" set T=16\n{} -t %T%\n',
    "@echo off\ngoto %1\n:big\nset T=16\ngoto run\n:small\nset T=8\n:run\n{} -t %T%\n",
    "$env:A = 1\n$t = 8\nif ($big) {{\n  $t = 16\n}}\n{} -t $t\n",
]


@pytest.mark.parametrize("script", BRANCHES)
def test_a_command_that_branches_share_is_refused(write, script):
    outcome, after = write(before := script.format(SERVER), "-c 8192 -t 1")
    assert (outcome.code, after, "Several branches" in outcome.said) == (2, before, True), outcome.said


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# {0} -t 8 --mlock\n{0} -t 8\n", "# {0} -t 8 --mlock\n{0} -t 1\n"),
        ('echo "{0} -t 8"\n{0} -t 8\n', 'echo "{0} -t 8"\n{0} -t 1\n'),
        ("@echo off\nrem {0} -t 8\n{0} -t 8\n", "@echo off\nrem {0} -t 8\n{0} -t 1\n"),
        ("{0} -t $(nproc --all) -c 512\n", "{0} -t 1 -c 512\n"),
        ("{0} -t $(( $(nproc) * 2 )) -tb `nproc`\n", "{0} -t 1 -tb `nproc`\n"),
        ("{0} -t $(grep -c ^cpu /proc/stat)\n", "{0} -t 1\n"),
        (
            "T=8\nif [ ! -f x ]; then\n  exit\nfi\n{0} -t $T\n",
            "T=8\nif [ ! -f x ]; then\n  exit\nfi\n{0} -t 1\n",
        ),
        ("[ -z $P ] && P=80\n{0} --port $P -t 8\n", "[ -z $P ] && P=80\n{0} --port $P -t 1\n"),
        (
            "x: &c {0} -t 8\nmodels:\n  a:\n    cmd: *c\n",
            'x: &c {0} -t 8\nmodels:\n  a:\n    cmd: "{0} -t 1"\n',
        ),
        ("models:\n  a:\n    cmd: sh -c '{0} -t 8'\n", "models:\n  a:\n    cmd: sh -c '{0} -t 1'\n"),
        (
            "[Service]\nEnvironment=LD_LIBRARY_PATH=/opt/lib\nExecStart={0} -t 8\n",
            "[Service]\nEnvironment=LD_LIBRARY_PATH=/opt/lib\nExecStart={0} -t 1\n",
        ),
    ],
)
def test_ordinary_files_work(write, before, after):
    outcome, text = write(before.format(SERVER), "-c 8192 -t 1", env={"LD_LIBRARY_PATH": "/opt/lib"})
    assert (outcome.code, text) == (0, after.format(SERVER)), outcome.said


def test_the_change_is_shown_without_the_files_secrets(write):
    line = f"SMTP_PASS='marker 1' OMP_NUM_THREADS=2 {SERVER} --api-key marker-2 -mu https://me:marker3@host/x"
    outcome, after = write(f"export OTHER=marker-4\n{line} -t 8\n", "-c 8192 -t 1", options=["--json"])
    assert after == f"export OTHER=marker-4\n{line} -t 1\n"
    assert "marker" not in outcome.said and "OMP_NUM_THREADS=2" in outcome.json["diff"]


def test_an_anchor_that_another_entry_merges_is_refused_by_that_name(write):
    before = f"models:\n  a: &a\n    cmd: {SERVER} -t 8\n  b:\n    <<: *a\n"
    outcome, after = write(before, "-c 8192 -t 1", options=("--entry", "a"))
    assert (outcome.code, after, "a shares its text with b" in outcome.said) == (2, before, True)


# Each: what stands before the server's flags, between two flags, inside one, and after them.
LAYOUTS = {
    "#!/bin/sh\n# llama-server -t 16\ntaskset -c 0-3 llama-server": (
        [" ", "  ", " \\\n  "],
        " ",
        " > log # -t 4\n",
    ),
    "#!/bin/sh\ndocker run -t -c 2 -b 1 llama.cpp-own": ([" ", " \\\n\t"], " ", ' "$@"\n'),
    "@echo off\nrem -t 16\nllama-server.exe": ([" ", " ^\n  "], " ", "\npause\n"),
    "[Service]\nExecStart=ionice -c 2 llama-server": ([" ", " \\\n  ", " \\\n# -t 2\n  "], " ", "\nNice=1\n"),
    "models:\n  a:\n    cmd: |\n      llama-server": (
        [" ", "\n      ", "\n      # --mlock\n      "],
        " ",
        "\n",
    ),
    "models:\n  a:\n    cmd: llama-server": ([" ", "\n      "], " ", "  # --mlock\n  z: {ttl: 1}\n"),
    "services:\n  a:\n    image: own\n    command:\n      - llama-server": (
        ["\n      - ", "  # -t\n      - ", "\n      # --mlock\n      - "],
        "\n      # a note\n      - ",
        "\n    restart: always\n",
    ),
    "services:\n  a:\n    image: own\n    command: [llama-server": ([", ", ",\n      "], ", ", "]  # -t\n"),
}
KEPT = ["-m /g/a.gguf", "-c 4096", "-np 2", "--temp 0.6", "--api-key k", "--alias x", "--cache-reuse 256"]
TUNED = {"-t 16": "-t 6", "--mlock": "", "--prio 2": ""}


@given(st.data())
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_outside_the_changed_flags_every_byte_is_the_same(make_run, tmp_path, data):
    head = data.draw(st.sampled_from(list(LAYOUTS)))
    gaps, inside, tail = LAYOUTS[head]
    flags = data.draw(st.permutations([*KEPT, *TUNED]))
    pieces = [(data.draw(st.sampled_from(gaps)), flag) for flag in flags]
    before = head + "".join(gap + flag.replace(" ", inside) for gap, flag in pieces) + tail
    (path := tmp_path / "file").write_text(before)
    winner = " ".join(["llama-server", *KEPT, *TUNED.values(), "-ub 1024"])
    run = make_run(winner.split(), baseline=" ".join(["llama-server", *flags]).split(), header=OWN)

    after = rewrite(run, path, names=[]).after
    assert after.startswith(head) and after.endswith(tail)
    assert [line[line.index("#") :] for line in after.splitlines() if "#" in line] == [
        line[line.index("#") :] for line in before.splitlines() if "#" in line
    ]
    # Two kept flags in a row keep the very bytes between them; the rest is read back by the product's reader.
    for (_, one), (gap, other) in pairwise(pieces):
        if one in KEPT and other in KEPT:
            assert one.replace(" ", inside) + gap + other.replace(" ", inside) in after
    expected = [word for flag in flags for word in TUNED.get(flag, flag).split()]
    (entry,) = write_back.read_setups(after, path).entries
    assert list(entry.pasted.command.args) == [*expected, "-ub", "1024"]


def test_the_file_is_read_no_more_often_for_many_entries(make_run, tmp_path, monkeypatch):
    run = make_run(f"{SERVER} -t 1".split(), baseline=f"{SERVER} -t 8 --mlock".split(), header=OWN)
    read, counts = write_back.read_setups, []
    monkeypatch.setattr(write_back, "read_setups", lambda *a, **k: counts.append(1) or read(*a, **k))
    reads = []
    for count in (3, 30):
        names, top = [f"m{n}" for n in range(count)], tmp_path / str(count)
        write_entries(top, {name: shutil.copytree(run, top / name) for name in names})
        models = "".join(f"  {name}:\n    cmd: {SERVER} ${{usual}}\n" for name in names)
        (path := tmp_path / "swap.yaml").write_text(f"macros: {{usual: -t 8 --mlock}}\nmodels:\n{models}")
        counts.clear()
        assert rewrite(top, path, names=[]).changed == names
        reads.append(len(counts))
    assert reads[0] == reads[1]


def test_links_owner_and_mode_are_kept(tmp_path):
    (real := tmp_path / "real").write_bytes(b"old")
    real.chmod(0o750)
    owner = (1234, 1234) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(real, *owner)
    (link := tmp_path / "link").symlink_to(real)
    with real.open("rb") as reader:
        backup = replacing.replace_file(link, b"old", b"new")
        assert reader.read() == b"old"  # whoever was reading sees one whole version
    assert link.is_symlink() and (real.read_bytes(), backup.read_bytes()) == (b"new", b"old")
    assert {(p.stat().st_uid, p.stat().st_gid, p.stat().st_mode) for p in (real, backup)} == {
        (*owner, 0o100750)
    }

    (hard := tmp_path / "hard").hardlink_to(real)
    replacing.replace_file(real, b"new", b"newer")
    assert hard.read_bytes() == b"newer"
    assert not list(tmp_path.glob(".*"))


def test_a_read_only_file_is_refused_before_any_backup(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(MtptuneError, match="read-only"):
        replacing.replace_file(path, b"old", b"new")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize("has_hard_link", [False, True])
def test_a_write_that_fails_leaves_the_file_whole(make_run, tmp_path, has_hard_link):
    (path := tmp_path / "run.sh").write_text(before := f"#!/bin/sh\n{SERVER}\n#{'x' * 400}\n")
    if has_hard_link:
        (tmp_path / "hard").hardlink_to(path)
    files = set(tmp_path.iterdir())
    run = make_run(f"{SERVER} -t 1".split(), baseline=SERVER.split())
    done = subprocess.run(
        [sys.executable, "-B", "-m", "mtptune", "export", run, "--into", path, "--yes"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before), len(before))),
    )
    assert (done.returncode, "It is unchanged" in done.stderr) == (1, True), done.stderr
    assert (path.read_text(), set(tmp_path.iterdir())) == (before, files)


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """The scripted server on PATH, on which one thread is fastest."""
    rules = [{"when": ["-t", "1"], "do": {"speed": 1.3}}]
    path = write_fake_server(tmp_path / "bin/llama-server", family="mainline", rules=rules)
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "a.gguf", layers=2)
    return path


@pytest.mark.slow
def test_a_sweep_times_and_writes_back_what_the_user_serves(cli, engine, tmp_path):
    served = "-m a.gguf -c 1024 --mmproj p.gguf -ub 1024 --cache-ram 2048 --temp 0.6"
    (path := tmp_path / "run.sh").write_text(f"#!/bin/sh\nllama-server {served} -t $(( $(nproc) * 0 + 2 ))\n")
    (tmp_path / "p.gguf").touch()
    (grid := tmp_path / "grid.yaml").write_text("threads: [1, 2]\n")
    swept = cli("sweep", "--from", path, "-o", "out", "--grid", grid, "--tokens", 24, "--workload", "code")
    assert swept.code == 0, swept.err
    for launch in launches(engine):
        line = " ".join(launch["args"])
        assert "-np" not in line and all(own in line for own in ("-c 1024", "-ub 1024", "--cache-ram 2048"))
    assert cli("export", "out", "--into", path, "--yes").code == 0
    assert f"llama-server {served} -t 1" in path.read_text() and "-np" not in path.read_text()


def test_a_gpu_container_is_not_swept_on_a_build_without_one(cli, engine, tmp_path):
    (path := tmp_path / "compose.yaml").write_text(
        "services:\n  llm:\n    image: ghcr.io/ggml-org/llama.cpp:server-cuda\n"
        "    volumes: ['.:/models']\n    command: -m /models/a.gguf -ngl 99\n"
    )
    outcome = cli("sweep", "--from", path, "-o", "out")
    assert (outcome.code, "uses a GPU" in outcome.err, launches(engine)) == (2, True, [])
