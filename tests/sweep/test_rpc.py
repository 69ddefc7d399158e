"""A model spread over machines by the engine itself."""

import socket
import subprocess

import pytest

from mtptune.flags.capabilities import of_dialect
from mtptune.flags.propose.proposal import propose
from mtptune.flags.setup import Setup
from mtptune.flags.tables.settings import Settings
from mtptune.launch.server.address import free_port
from mtptune.model.reader import read_model
from mtptune.probe.profile_files import load_profile
from tests.support.gguf_files import write_model
from tests.support.sweeps import QUICK, rows, wait_for

REMOTE = Settings(extra=("--rpc", "10.0.0.2:50052,10.0.0.3:50052", "-ts", "1,2"))


def has(argv, *words):
    return any(tuple(argv[at : at + len(words)]) == words for at in range(len(argv)))


@pytest.fixture
def backend(ik_path):
    program = ik_path.with_name("rpc-server")
    if not program.exists():
        pytest.skip("this ik_llama.cpp was built without -DGGML_RPC=ON")
    port = free_port()

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    argv = [program, "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(listens)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def test_flags_check_and_sweep_keep_a_real_back_end_in_use(cli, ik_path, mtp_model, backend, tmp_path):
    given = ("--engine", ik_path, "--json")
    argv = cli("flags", mtp_model, *given, "--set", f"extra=--rpc {backend}").json["argv"]
    assert has(argv, "--rpc", backend)
    typed = f"{ik_path} -m {mtp_model} -c 1024 -t 1 --rpc {backend} -ngl 2"
    assert cli("check", typed, *given).json["argv"] == typed.split()
    outcome = cli("sweep", "--baseline", typed, "-o", tmp_path / "run", *given, *QUICK, "--set", "spec=none")
    assert outcome.code == 0, outcome.err
    assert all(
        has(row["argv"], "--rpc", backend) and has(row["argv"], "-ngl", "2") for row in rows(tmp_path / "run")
    )
    answered = {row["launch"] for row in rows(tmp_path / "run") if row["status"] == "ok"}
    logs = [(tmp_path / "run" / "logs" / f"{n:03}.log").read_text(errors="replace") for n in answered]
    assert len(logs) > 3
    assert all(f"[{backend}] buffer size" in log for log in logs)


@pytest.mark.parametrize("dialect", ["ik", "mainline"])
def test_only_what_this_machine_has_no_room_for_goes_to_the_others(tmp_path, dialect):
    model = read_model(write_model(tmp_path / "m.gguf", layers=16))
    roomy = load_profile("xeon-e5-2680v4")
    caps, fixed = of_dialect(dialect), REMOTE.replace(ctx=512)
    alone = propose(Setup(caps, model, roomy), Settings(ctx=512, repack=False))
    short_gib = (alone.memory.ram_mib - alone.memory.weights_mib / 2) / 0.9 / 1024
    small = roomy.model_copy(update={"memory": roomy.memory.model_copy(update={"limit_gib": short_gib})})
    whole, split = (propose(Setup(caps, model, profile), fixed) for profile in (roomy, small))
    assert 0 < split.settings.gpu_layers < whole.settings.gpu_layers == 17
    assert has(split.command.argv, *REMOTE.extra)
    assert (split.speed.decode_tps, split.memory.fits_ram, split.memory.fits) == (None, True, None)
    assert not {"ram-short", "vram-short", "setting-inert"} & {finding.id for finding in split.findings}


@pytest.mark.parametrize("dialect", ["ik", "mainline"])
def test_check_keeps_the_placement_on_a_machine_without_a_gpu(cli, dialect):
    typed = (
        "llama-server -m m.gguf -c 4096 --rpc 10.0.0.2:50052 --rpc 10.0.0.3:50052 -ngl 40 -ts 1,2 -ncmoe 3"
    )
    review = cli("check", typed, "--engine", dialect, "--profile", "xeon-e5-2680v4", "--json").json
    assert review["argv"] == typed.split()
    assert {flag["verdict"] for flag in review["flags"]} == {"active"}
