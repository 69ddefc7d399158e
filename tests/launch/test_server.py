import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from mtptune.core.errors import InputError, MtptuneError
from mtptune.flags.capabilities import of_dialect
from mtptune.flags.commands.command import Command
from mtptune.launch.logs.failure import ServerError
from mtptune.launch.process import watchdog
from mtptune.launch.server import address
from mtptune.launch.server.client import Client
from mtptune.launch.server.server import Server
from tests.support.fake_server import launches

pytestmark = pytest.mark.slow

# Starts a server from a thread that then ends, and waits to be killed.
OWNER = """
import sys, threading, time
from pathlib import Path
from mtptune.flags.capabilities import of_dialect
from mtptune.flags.commands.command import Command
from mtptune.launch.server.server import Server
server = Server(Command(sys.argv[2], tuple(sys.argv[3:])), of_dialect("ik"), Path(sys.argv[1]))
thread = threading.Thread(target=server.__enter__)
thread.start()
thread.join()
print(server.client.is_healthy(), flush=True)
time.sleep(600)
"""


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def wrapped(command, tmp_path, before=""):
    script = tmp_path / "wrapper.sh"
    script.write_text(f'#!/bin/sh\n{before} {shlex.quote(command.program)} "$@"\nexit $?\n')
    script.chmod(0o755)
    return replace(command, program=str(script))


@pytest.fixture
def owner(tmp_path):
    started = []

    def start(command):
        argv = [sys.executable, "-c", OWNER, tmp_path / "server.log", *command.argv]
        started.append(subprocess.Popen(argv, stdout=subprocess.PIPE, process_group=0))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def assert_nothing_survives(process, number):
    children = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    assert len(children) >= 2
    os.killpg(process.pid, number)
    assert eventually(lambda: not any(map(running, children)))


def test_a_real_server_answers_and_is_gone_afterwards(real, ask, tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    with real("--host", "0.0.0.0", "--port", "1", "--api-key", "secret") as server:
        assert ask(server).tokens == 32
        assert Client(server.url).context_size() == 1024
        sockets = psutil.Process(server.pid).net_connections("tcp")
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        assert os.getpgid(server.pid) != os.getpgrp()
        assert server.load_s > 0
    assert not psutil.pid_exists(server.pid)
    assert not list((tmp_path / "cwd").iterdir())


def test_inherited_llama_variables_do_not_reach_the_server(real, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "512")
    monkeypatch.setenv("LLAMA_API_KEY", "secret")
    with real(env={"LLAMA_ARG_UBATCH": "128", "LLAMA_ARG_PORT": "1"}) as server:
        assert Client(server.url).context_size() == 1024
        assert server.facts()["n_ubatch"] == 128


def test_an_exception_ends_the_server(serve, fake):
    with pytest.raises(KeyboardInterrupt), serve(fake()) as server:
        raise KeyboardInterrupt
    assert not running(server.pid)


def test_kill_9_leaves_no_real_server(owner, server_path, mtp_model):
    process = owner(Command(str(server_path), ("-m", str(mtp_model), "-t", "1", "-c", "256")))
    assert process.stdout.readline() == b"True\n"
    assert_nothing_survives(process, signal.SIGKILL)


@pytest.mark.parametrize(
    ("number", "before"),
    [
        (signal.SIGTERM, ""),
        (signal.SIGHUP, "taskset -c 0-1023"),
        (signal.SIGKILL, "timeout 600"),  # which moves to a process group of its own
        (signal.SIGKILL, "setsid"),
    ],
)
def test_no_server_outlives_us_behind_a_wrapper(owner, fake, tmp_path, number, before):
    if before and not shutil.which(before.split()[0]):
        pytest.skip(f"{before} is not installed")
    process = owner(wrapped(fake(), tmp_path, before))
    assert process.stdout.readline() == b"True\n"
    assert_nothing_survives(process, number)


def test_kill_9_during_a_load_ends_a_stopped_server_that_ignores_sigterm(owner, fake):
    command = fake("hang_at_load", "ignore_sigterm")
    process = owner(command)
    assert eventually(lambda: launches(command.program))
    os.kill(launches(command.program)[0]["pid"], signal.SIGSTOP)
    assert_nothing_survives(process, signal.SIGKILL)


def test_pid_is_the_server_and_not_its_wrapper(serve, fake, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE_S", 0.1)
    command = fake("ignore_sigterm")
    with serve(wrapped(command, tmp_path)) as server:
        assert server.pid == launches(command.program)[0]["pid"]
    assert not running(server.pid)


def test_a_server_that_a_wrapper_left_behind_is_ended(serve, fake, tmp_path):
    command = fake("hang_at_load")
    script = tmp_path / "detach.sh"
    record = shlex.quote(f"{command.program}.launches")
    script.write_text(f"#!/bin/sh\n{command} &\nuntil [ -s {record} ]; do sleep 0.05; done\n")
    script.chmod(0o755)
    with pytest.raises(ServerError, match="wrapper waits"), serve(Command(str(script))):
        pass
    assert not running(launches(command.program)[0]["pid"])


def test_a_stopped_real_server_is_a_hang_and_is_still_ended(real):
    with real() as server:
        os.kill(server.pid, signal.SIGSTOP)
        with pytest.raises(ServerError) as caught:
            server.client.complete([5, 6], max_tokens=8, sampling={}, stall_s=0.3)
        assert server.explain(caught.value).kind == "request_hang"
    assert not running(server.pid)


def test_a_real_server_killed_from_outside_reads_as_out_of_memory(real, ask):
    with real() as server:
        os.kill(server.pid, signal.SIGKILL)
        with pytest.raises(ServerError) as caught:
            ask(server)
        failure = server.explain(caught.value)
    assert failure.kind == "out_of_memory"
    assert "SIGKILL" in failure.cause


@pytest.mark.parametrize(
    ("action", "kind"),
    [("oom_at_load", "out_of_memory"), ("killed_at_load", "out_of_memory"), ("hang_at_load", "load_hang")],
)
def test_a_failed_load_is_named_and_leaves_nothing(serve, fake, action, kind):
    before = set(psutil.Process().children(recursive=True))
    with (
        pytest.raises(ServerError) as caught,
        serve(fake(action), load_timeout_s=1 if "hang" in action else 60),
    ):
        pass
    assert caught.value.failure.kind == kind
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.skipif(sys.platform == "darwin", reason="no I/O counters")
def test_a_load_that_keeps_reading_is_not_a_hang(serve, fake):
    with serve(fake("slow_load"), load_timeout_s=1.5) as server:
        assert server.load_s > 1.5


def test_a_crash_in_a_request_is_explained_by_the_log(serve, fake, ask):
    with serve(fake("crash_in_request")) as server:
        with pytest.raises(ServerError) as caught:
            ask(server)
        assert "GGML_ASSERT(scripted)" in server.explain(caught.value).cause


def test_stop_from_another_thread_ends_a_request_in_flight(serve, fake, ask):
    with serve(fake("hang_in_request")) as server, ThreadPoolExecutor() as pool:
        request = pool.submit(ask, server)
        server.stop()
        assert isinstance(request.exception(30), ServerError)


def test_a_missing_program_is_a_bad_binary(serve):
    with pytest.raises(ServerError) as caught, serve(Command("llama-server", prefix=("no-such-numactl",))):
        pass
    assert caught.value.failure.kind == "bad_binary"
    assert "no-such-numactl" in caught.value.cause


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_does_not_wedge_a_real_server(real, ask, tmp_path):
    (tmp_path / "server.log").symlink_to("/dev/full")
    with real() as server:
        assert ask(server).tokens == 32
        assert server.facts()["kv_mib"] is None


def test_a_log_that_cannot_be_made_is_not_blamed_on_the_settings(fake, tmp_path):
    (tmp_path / "file").touch()
    server = Server(fake(), of_dialect("ik"), tmp_path / "file" / "server.log")
    with pytest.raises(MtptuneError, match="Cannot write") as caught, server:
        pass
    assert not isinstance(caught.value, ServerError)


def test_losing_the_race_for_a_port_to_a_healthy_server_tries_another(real, fake, tmp_path, monkeypatch):
    with Server(fake(), of_dialect("ik"), tmp_path / "rival.log") as rival:
        ports = [address.free_port(), rival.port]
        monkeypatch.setattr(address, "free_port", lambda host: ports.pop())
        with real() as server:
            assert server.port != rival.port
            assert server.client.context_size() == 1024


def test_a_lost_port_is_noticed_even_when_the_server_says_nothing(serve, fake, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [address.free_port(), taken.getsockname()[1]]
        monkeypatch.setattr(address, "free_port", lambda host: ports.pop())
        with serve(wrapped(fake(), tmp_path, "2>/dev/null")) as server:
            assert server.client.is_healthy()
    assert ports == []


def test_draft_time_is_per_call_and_adds_up_to_the_log(real, ask, mtp_flags):
    with real(*mtp_flags) as server:
        times = []
        for text in ("one", "two"):
            ask(server, text)
            times.append(server.draft_ms())
        last = [line for line in server.log_text().splitlines() if "dur(b,g,a)" in line][-1]
    assert min(times) > 0
    assert sum(times) == pytest.approx(float(last.split("dur(b,g,a) =")[1].split(",")[1]))


def test_draft_time_is_unknown_without_a_drafter(serve, fake, ask):
    with serve(fake()) as server:
        ask(server)
        assert server.draft_ms() is None


def test_a_server_for_use_keeps_its_port_and_key_and_takes_signals(real, ask):
    port = address.free_port()
    with real("--api-key", "secret", "--port", "1", port=port) as server:
        assert server.url == f"http://127.0.0.1:{port}"
        assert ask(server).tokens == 32
        with pytest.raises(ServerError, match="asks for an API key"):
            Client(server.url).complete([5], max_tokens=1, sampling={})
        server.send_signal(signal.SIGTERM)
        assert server.wait() == 0


def test_a_server_for_use_keeps_a_key_from_the_environment(serve, fake, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "secret")
    with serve(fake(), host="127.0.0.1") as server:
        assert server.client.props()
        with pytest.raises(ServerError, match="API key"):
            Client(server.url).props()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_server_for_use_keeps_tls(serve, fake, tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run(
        ["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    command = fake(args=("--ssl-key-file", key, "--ssl-cert-file", certificate))
    with serve(command, host="127.0.0.1") as server:
        assert server.url.startswith("https://")
        with pytest.raises(ServerError, match=r"(?i)certificate"):
            Client(server.url).props()
    with serve(command) as server:
        assert server.url.startswith("http://")


def test_a_taken_port_is_refused_before_the_launch(serve, fake):
    command = fake()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        serve(command, port=taken.getsockname()[1]).__enter__()
    assert launches(command.program) == []
